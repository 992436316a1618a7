"""The report's page, in headless Chromium."""

import math

import pytest
from PIL import Image
from playwright.sync_api import expect

from adageo_client import Client
from tests.support import report_browser
from tests.support.report_browser import EPISODE_ROWS
from tests.support.report_runs import (
    GREY_LEVELS,
    create_log_record,
    create_row,
    create_unscored_row,
    write_log,
    write_recording,
    write_run,
)
from tests.support.serving import create_recording_directory, encode_test_image, start_test_server

browser, open_report = report_browser.browser, report_browser.open_report

# Returns the grey level of a video or canvas at a fraction of its width.
READ_GREY_LEVEL = """(source, fraction) => {
  const context = new OffscreenCanvas(100, 10).getContext("2d");
  context.drawImage(source, 0, 0, 100, 10);
  return context.getImageData(100 * fraction, 5, 1, 1).data[1];
}"""
WAIT_FOR_SEEK = (
    "video => video.seeking || video.readyState < 2 ? new Promise(r => video.onseeked = r) : 0"
)


def test_served_episode_shows_video_path_and_operator_action(open_report, tmp_path):
    with start_test_server(
        recordings=create_recording_directory(tmp_path / "recordings")
    ) as server:
        episode = Client(server.url).open("<b>Go.</b>")
        for grey_level in 40, 200:
            episode.step(encode_test_image(Image.new("L", (64, 48), grey_level)))
        episode.operator_took("TURN_LEFT")
    page = open_report(tmp_path / "recordings")
    expect(page.locator("#summary")).to_contain_text("served (no goals, so not scored)")
    expect(page.locator("#episode blockquote")).to_have_text("<b>Go.</b>")
    expect(page.locator("#episode output")).to_have_text("Step 1 of 1: left (by the operator)")
    expect(page.locator("#path")).to_be_visible()
    page.locator("video").evaluate(WAIT_FOR_SEEK)
    assert page.locator("video").evaluate(READ_GREY_LEVEL, 0.5) == pytest.approx(200, abs=6)


def test_markup_in_data_is_rendered_as_text(open_report, tmp_path):
    markup = '</script><!--<script><img src=x onerror="document.title=1"> {data} &amp;'
    instructions = {"hi-IN": "दरवाज़े तक जाइए", "te-IN": "తలుపు దగ్గరకు వెళ్ళండి"}
    rows = [create_row(markup, instruction=markup, scene_id=markup, language=markup)]
    rows += [
        create_row(code, instruction=text, language=code) for code, text in instructions.items()
    ]
    name = "<img src=x><!--"
    page = open_report(write_run(tmp_path / name, rows, departures=[markup], split=markup))

    assert page.locator("img").count() == 0
    assert page.locator("#summary .run").text_content() == name
    assert page.locator(f"{EPISODE_ROWS} .instruction").all_text_contents() == [
        markup,
        *instructions.values(),
    ]
    for selector in (f"{EPISODE_ROWS} .link", f"{EPISODE_ROWS} .scene", "#paper li", "blockquote"):
        assert page.locator(selector).first.text_content() == markup
    policy = page.locator("[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_paper_table_includes_only_complete_benchmark_runs(open_report, tmp_path):
    r2r = {"benchmark": "r2r", "departures": []}
    page = open_report(
        write_run(
            tmp_path / "complete",
            [create_row(1), create_row(2, 0, ne=None)],
            action_share=0.2,
            **r2r,
        ),
        write_run(tmp_path / "half", [create_row(1)], False, chosen_episodes=2, benchmark="rxr"),
        write_run(tmp_path / "forced", [create_unscored_row(1, predicted=[1, 2, 1, 0])]),
        write_log(tmp_path / "external.json", [create_log_record(1)]),
    )
    assert page.locator("#paper h3").all_text_contents() == ["Table I: R2R-CE val_unseen"]
    assert page.locator("#paper .report-run .run").all_text_contents() == ["complete"]
    paper = page.locator("#paper").inner_text()
    assert "AdaGeoVLN\tSingle RGB\t5.27\t60.7\t55.7\t51.4" in paper
    assert all(
        reason in paper for reason in ("not complete", "houses are generated", "Another project")
    )
    summary = page.locator("#summary").inner_text()
    for expected_text in ("partial (1 of 2)", "Unreachable goals: 1", "only 20.0%", "not measured"):
        assert expected_text in summary
    assert "not scored" in summary and "forced\t75.0\t100.0\t100.0" in summary

    page.get_by_label("Run", exact=True).select_option(label="forced")
    expect(page.locator("output")).to_have_text("Step 1 of 3: left (truth: right)")
    page.get_by_label("Run", exact=True).select_option(label="external.json")
    expect(page.locator("#episode")).to_contain_text("no path or actions")


def test_episode_table_paginates_sorts_filters_and_groups(open_report, tmp_path):
    rows = [
        create_row(n, int(n < 200), ne=n / 10, shortest=4 if n < 100 else 12) for n in range(250)
    ]
    rows[0] |= {"ne": None, "success": 0, "language": "hi-IN", "scene_id": "mp3d/attic/attic.glb"}
    rows[249] |= {"actions": [2, 2, 2, 2, 2, 0]}
    page = open_report(write_run(tmp_path / "run", rows))
    get_ids = page.locator(f"{EPISODE_ROWS} .link").all_text_contents

    assert get_ids() == [str(index) for index in range(12)]
    page.get_by_role("button", name="Next").click()
    assert get_ids()[0] == "12"
    for expected_first_id in ("1", "249"):
        page.locator("#episodes").get_by_role("button", name="NE (m)").click()
        assert get_ids()[0] == expected_first_id
    page.locator(EPISODE_ROWS).first.click()
    expect(page.locator("output")).to_have_text("Step 5 of 5: stop")

    page.get_by_label("Search").fill("DOOR 20")
    assert len(get_ids()) == 12
    page.get_by_label("Show").select_option(label="Successes")
    assert get_ids() == ["20", "120"]
    page.get_by_label("scene").select_option("attic")
    assert not get_ids() and "No episode matches" in page.locator(".pager").inner_text()

    for tab, groups in {
        "Route length": [("0 to 5 m", "100", "99.0"), ("10 to 15 m", "150", "66.7")],
        "Scene": [("attic", "1", "0.0"), ("hall", "249", "79.9")],
        "Language": [("en-US", "249", "79.9"), ("hi-IN", "1", "0.0")],
    }.items():
        page.locator("#breakdowns").get_by_role("button", name=tab).click()
        lines = [
            line.split("\t") for line in page.locator("#breakdowns tbody tr").all_inner_texts()
        ]
        assert [(line[0], *line[3:5]) for line in lines] == groups


def test_step_slider_updates_every_plot(open_report, tmp_path):
    stem = write_recording(tmp_path / "run", "2")
    page = open_report(write_run(tmp_path / "run", [create_row(1), create_row(2, recording=stem)]))
    video, positions = page.locator("video"), []
    for step, action in enumerate(["forward", "right", "forward", "stop"]):
        page.get_by_label("Step", exact=True).fill(str(step))
        video.evaluate(WAIT_FOR_SEEK)
        assert video.evaluate(READ_GREY_LEVEL, 0.5) == pytest.approx(GREY_LEVELS[step], abs=6)
        assert page.locator("output").inner_text() == f"Step {step} of 3: {action}"
        assert page.locator("#actions rect").get_attribute("x") == str(step)
        assert page.locator("#retained b").all_text_contents() == sorted({"0", str(step)})
        positions.append([float(page.locator(".agent").get_attribute(key)) for key in ("cx", "cy")])
    assert (
        positions[1][1] < positions[0][1] and positions[3][0] > positions[2][0]
    )  # the marker moves up, then to the right
    assert "forward 40.0%" in page.locator("#actions").inner_text()

    oldest_canvas, latest_canvas = page.locator("#retained canvas").all()
    assert latest_canvas.evaluate(READ_GREY_LEVEL, 0.75) == pytest.approx(GREY_LEVELS[3], abs=6)
    assert oldest_canvas.evaluate(READ_GREY_LEVEL, 0.25) == pytest.approx(GREY_LEVELS[0], abs=6)
    assert oldest_canvas.evaluate(READ_GREY_LEVEL, 0.75) < GREY_LEVELS[0] / 2
    oldest_canvas.click()
    assert page.locator("output").inner_text() == "Step 0 of 3: forward"
    page.get_by_role("button", name="Play").click()
    expect(page.locator("output")).to_have_text("Step 3 of 3: stop")


def test_comparison_shows_first_differing_step(open_report, tmp_path):
    logprobs = [[math.log(probability) for probability in (0.1, 0.3, 0.55, 0.05)]] * 4
    overrides = {"actions": [1, 3, 2, 0], "logprobs": logprobs, "cache_mib": 20.0}
    page = open_report(
        write_run(tmp_path / "a", [create_row(n) for n in range(8)], peak_device_mib=900),
        write_run(
            tmp_path / "b", [create_row(0), *(create_row(n, 0, **overrides) for n in range(1, 8))]
        ),
    )
    assert "worse" in page.locator("#comparison tbody tr").first.inner_text()
    cache_chart, peak_chart = page.locator("#memory-charts svg").all()
    assert cache_chart.locator("title").all_text_contents() == [
        "a: SR 100.0 at 10 MiB",
        "b: SR 12.5 at 18.75 MiB",
    ]
    assert peak_chart.locator("circle").count() == 1
    assert page.locator(f"{EPISODE_ROWS} td:last-child").all_text_contents()[:2] == [
        "same",
        "2 forward → left",
    ]
    page.locator(EPISODE_ROWS).nth(1).click()
    for expected_text in ("First differing step: 2", "forward 40.0%", "left 55.0%"):
        expect(page.locator("#difference")).to_contain_text(expected_text)
