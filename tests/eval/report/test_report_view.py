"""The page's view state in its URL, its keyboard control and its layout, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import report_browser
from tests.support.report_browser import EPISODE_ROWS
from tests.support.report_runs import create_row, write_recording, write_run

browser, open_report = report_browser.browser, report_browser.open_report

LONG_EPISODE = {"actions": [1, 2] * 60 + [0], "positions": [[0, 0, 0]] * 121, "logprobs": None}


def get_ids(page):
    return page.locator(f"{EPISODE_ROWS} .link").all_text_contents()


def get_view(page):
    values = page.locator("#episodes :is(select, input)").evaluate_all("es => es.map(e => e.value)")
    texts = "#episodes [aria-sort], .pager span, #episode h2, output, [aria-pressed=true]"
    return values, get_ids(page), page.locator(texts).all_text_contents()


def write_two_runs(directory):
    rows = [create_row(index, index % 2, ne=index, **LONG_EPISODE) for index in range(60)]
    return write_run(directory / "a", rows), write_run(directory / "b & c", rows[::-1][:50])


def select_view(page):
    page.locator("#breakdowns").get_by_role("button", name="Scene").click()
    page.get_by_label("Run", exact=True).select_option("a")
    page.get_by_label("Search").press_sequentially("to door")
    page.get_by_label("Show").select_option(label="Failures")
    page.locator("#episodes").get_by_role("button", name="NE (m)").dblclick()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("button", name="30", exact=True).click()
    expect(page.locator("#episode h2")).to_contain_text("Episode 30")
    page.get_by_label("Step", exact=True).fill("40")


def test_url_restores_view(open_report, tmp_path):
    page = open_report(*write_two_runs(tmp_path))
    default_view = get_view(page)
    select_view(page)
    page.locator("nav").get_by_text("Summary").click()
    page.go_back()
    expected, url = get_view(page), page.url
    assert expected[1][:3] == ["34", "32", "30"] and "Step 40 of 120: forward" in expected[2]

    page.reload()
    expect(page.locator("output")).to_be_in_viewport()
    assert get_view(page) == expected
    for _ in range(8):  # one history entry for each choice, and none for a keystroke or a step
        page.go_back()
    expect(page.locator("#episode h2")).to_contain_text("Episode 59")
    assert get_view(page) == default_view

    for previous_url in (page.url, "about:blank"):
        page.goto(previous_url)
        page.goto(url)
        expect(page.locator("#episode h2")).to_contain_text("Episode 30")
        expect(page.locator("output")).to_be_in_viewport()
        assert get_view(page) == expected


def test_url_ignores_invalid_values_and_stores_last_step(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "run", [create_row(1, **LONG_EPISODE)]))
    page.goto(
        f"{page.url}#run=x&filter=constructor&sort=run&page=9&episode=%E0&step=-1&breakdown=x"
    )
    expect(page.locator("#episode")).to_contain_text("run has no episode")
    assert get_ids(page) == ["1"]
    page.evaluate("for (let i = 0; i < 300; i++) updateView({ step: i % 101 })")
    expect(page).to_have_url(re.compile("step=97&"))


def test_changing_the_run_keeps_the_view(open_report, tmp_path):
    page = open_report(*write_two_runs(tmp_path))
    select_view(page)
    values, ids, texts = get_view(page)
    page.get_by_label("Run", exact=True).select_option("b & c")
    expect(page.locator("#path figcaption")).to_contain_text("b & c")
    texts[2] = "13 to 24 of 25"
    assert get_view(page) == (["b & c", *values[1:]], ids, texts)


def test_search_matches_every_word_and_lists_the_exact_id_first(open_report, tmp_path):
    rows = [create_row(index) for index in (17, 70, 7)] + [
        create_row(1, instruction="Pass the stove in the Kitchen.")
    ]
    page = open_report(
        write_run(tmp_path / "run", [*rows, create_row(2, instruction="Enter the kitchen.")])
    )
    for query, expected in {"7": ["7", "17", "70"], " kitchen  stove": ["1"]}.items():
        page.get_by_label("Search").fill(query)
        assert get_ids(page) == expected


def test_keyboard_navigation_preserves_focus(open_report, tmp_path):
    stem = write_recording(tmp_path / "run", "25")
    page = open_report(
        write_run(tmp_path / "run", [create_row(index, recording=stem) for index in range(26)])
    )
    next_button = page.get_by_role("button", name="Next")
    next_button.focus()
    for expected in ("12", "24", "24"):
        page.keyboard.press("Enter")
        assert get_ids(page)[0] == expected
    expect(next_button).to_be_focused()

    page.get_by_role("button", name="25", exact=True).press("Enter")
    expect(page.locator("#episode")).to_be_focused()
    for key, expected in (("ArrowLeft", 2), ("ArrowLeft", 1), ("ArrowRight", 2)):
        page.keyboard.press(key)
        expect(page.locator("output")).to_contain_text(f"Step {expected} ")
    thumbnail = page.get_by_title("Go to step 0")
    thumbnail.focus()
    for _ in range(2):
        page.keyboard.press("Enter")
        expect(thumbnail).to_be_focused()
    expect(page.locator("output")).to_contain_text("Step 0 ")


def test_marker_shows_the_heading_and_a_forced_stop_is_labeled(open_report, tmp_path):
    # Five left turns of 30 degrees end facing +x, which is 90 degrees clockwise on the map.
    episode = {"actions": [2] * 5 + [1, 0], "positions": [[0, 0, 0]] * 6 + [[0.25, 0, 0]]}
    rows = [create_row(1, forced_stop=True, **episode)]
    page = open_report(write_run(tmp_path / "run", rows, settings={"motion": {"turn": 30}}))
    expect(page.locator("output")).to_have_text("Step 6 of 6: stop (forced by the step limit)")
    angles = []
    for step_index in range(6):
        page.get_by_label("Step", exact=True).fill(str(step_index))
        transform = page.locator(".heading").get_attribute("transform")
        angles.append(float(re.search(r"rotate\((.+)\)", transform)[1]))
    assert angles == [240, 210, 180, 150, 120, 90]


def test_numbers_are_rounded_once_and_few_routes_omit_significance(open_report, tmp_path):
    page = open_report(
        write_run(tmp_path / "a", [create_row(1, spl=0.86749, ndtw=0.5)]),
        write_run(tmp_path / "b", [create_row(1, 0, spl=0.86749, ndtw=0.4999)]),
    )
    for selector in (EPISODE_ROWS, "#episode h2", "#summary"):
        expect(page.locator(selector)).to_contain_text("86.7")
    text = page.locator("main").inner_text()
    assert "too few routes to tell" in page.locator("#comparison tbody tr").first.inner_text()
    assert "1 route\n" in text.replace("\t", "\n") and "1 shared episode." in text
    assert not re.search(r"no clear change|1 routes|[-\N{MINUS SIGN}]0\.0\b|86\.8", text)


@pytest.mark.parametrize("width", [940, 1300])
def test_layout_is_stable_and_fits_the_window(open_report, tmp_path, width):
    names = [f"r2r_val_unseen_stream_budget_900000_lora_rank_64_seed_00{index}" for index in (1, 2)]
    rows = [
        create_row(1, recording=write_recording(tmp_path / name, "1"), ndtw=0.5, sdtw=0.5)
        for name in names
    ]
    rows[1] |= LONG_EPISODE | {
        "logprobs": [[0, -9, -9, -9], [-9, 0, -9, -9]] * 60,
        "forced_stop": True,
    }
    page = open_report(
        *(write_run(tmp_path / name, [row]) for name, row in zip(names, rows, strict=True))
    )
    page.set_viewport_size({"width": width, "height": 600})
    overflows = "es => es.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)"
    assert page.locator("html, .scroll, output").evaluate_all(overflows) == []

    page.locator(EPISODE_ROWS).first.click()
    expect(page.locator("#episode")).to_be_focused()
    slider, boxes = page.get_by_label("Step", exact=True), []
    for step_index in (0, 1, 3, 100, 120):
        slider.fill(str(step_index))
        parts = page.locator(".stepper > *, video, #retained")
        boxes.append(parts.evaluate_all("es => es.map(e => e.getBoundingClientRect().toJSON())"))
    assert all(box == boxes[0] for box in boxes)
    for element in (slider, page.locator("video")):
        expect(element).to_be_in_viewport(ratio=0.99)
