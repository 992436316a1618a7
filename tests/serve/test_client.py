"""Tests of the robot client and its `drive` loop."""

import contextlib
import http.server
import json
import threading
import time

import numpy as np
import pytest
from PIL import Image

from adageo_client import Client, Episode, ServeError, drive
from adageo_jax.policy import replica
from adageo_jax.settings import Settings
from tests.support.generated import SPLIT, build_eval_arguments, get_house_dataset, read_result_rows
from tests.support.serving import (
    SETTINGS,
    HashingPolicy,
    compute_direct_logprobs,
    create_random_image,
    encode_test_image,
    run_robot_episodes,
    start_test_server,
)

UPLOAD = create_random_image(0)


class FakeRobot:
    def __init__(self):
        self.calls = []

    def capture_frame(self):
        return UPLOAD

    def move(self, forward_m, turn_left_deg):
        self.calls.append("move")

    def stop(self):
        self.calls.append("stop")

    def run_episode(self, client, **options):
        return drive(client, "Go.", self.capture_frame, self.move, self.stop, **options)


@contextlib.contextmanager
def start_fake_server(write_response):
    """Yields the URL of a server that calls `write_response` for each POST."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            with contextlib.suppress(OSError):
                write_response(self.wfile)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_python_3_8_client_reproduces_evaluation_trajectories(
    cli, tmp_path, monkeypatch, tiny_checkpoint, robot_python
):
    policy = HashingPolicy(can_stop=True)
    monkeypatch.setattr(replica, "load_replicas", policy.load_replicas)
    flags = "--checkpoint", tiny_checkpoint, "--config.max_steps=25", "--limit=8"
    dataset = get_house_dataset()
    settings = Settings(**cli.json(*build_eval_arguments(dataset, tmp_path, *flags))["settings"])
    with start_test_server(policy, settings) as server:
        trajectories = list(
            run_robot_episodes(robot_python, server.url, settings, dataset, SPLIT, 8)
        )
    rows = read_result_rows(tmp_path)
    assert trajectories == [{key: row[key] for key in trajectories[0]} for row in rows]
    assert {row["forced_stop"] for row in rows} == {False, True}


def test_retry_after_lost_response_is_idempotent(monkeypatch):
    send_request, responses = Client._send_request, []

    def drop_alternate_responses(client, *request):
        responses.append(response := send_request(client, *request))
        if len(responses) % 2:
            raise ConnectionResetError
        return response

    monkeypatch.setattr(Client, "_send_request", drop_alternate_responses)
    with start_test_server(episodes=1) as server, Client(server.url).open("Go.") as episode:
        logprobs = [episode.step(UPLOAD).logprobs for _ in range(3)]
    assert logprobs == compute_direct_logprobs(server.policy, "Go.", [UPLOAD] * 3)
    assert len(responses) == 10
    assert server.service.get_totals() == {"episodes": 1, "steps": 3}


def test_full_error_is_not_retried(monkeypatch):
    with start_test_server(episodes=1) as server:
        Client(server.url).open("Go.")
        monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("the client retried"))
        with pytest.raises(ServeError, match="full"):
            (robot := FakeRobot()).run_episode(Client(server.url))
        monkeypatch.undo()
    assert robot.calls == ["stop"]


def test_timeout_applies_to_slow_response():
    attempts = []

    def write_slow_response(stream):
        attempts.append(stream.write(b"HTTP/1.1 200 OK\r\nServer: "))
        while stream.write(b"x"):
            time.sleep(0.02)

    with (
        start_fake_server(write_slow_response) as url,
        pytest.raises(ServeError, match=r"timed out after 0\.3 s"),
    ):
        Client(url, timeout=0.3, retries=1).open("Go.")
    assert len(attempts) == 2


VALID_RESPONSE = {
    **{"episode_id": "expected-id", "step": 0, "action": "MOVE_FORWARD", "forced_stop": False},
    **{"probabilities": {}, "logprobs": [], "coverage": 1, "timings": {}},
    "motion": {"forward_m": 0.25, "turn_left_deg": 0},
}


def step_with_response(status, body, missing_byte_count=0):
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(content) + missing_byte_count}\r\n\r\n"
    with start_fake_server(lambda stream: stream.write(head.encode() + content)) as url:
        return Episode(Client(url, retries=0), "expected-id", None).step(UPLOAD)


def test_step_rejects_invalid_or_mismatched_response():
    assert step_with_response(200, VALID_RESPONSE).forward_m == 0.25
    for response in [
        (200, VALID_RESPONSE | {"episode_id": "other-id"}),
        (200, VALID_RESPONSE | {"step": 1}),
        (200, VALID_RESPONSE | {"action": "JUMP"}),
        (200, VALID_RESPONSE | {"motion": {"forward_m": float("nan"), "turn_left_deg": 0}}),
        (200, VALID_RESPONSE | {"motion": None}),
        (200, VALID_RESPONSE, 1),
        (200, "<html>Log in to the Wi-Fi</html>"),
        (200, [1]),
        (302, VALID_RESPONSE),
        (500, VALID_RESPONSE),
    ]:
        with pytest.raises(ServeError):
            step_with_response(*response)


def test_drive_stops_robot_and_closes_episode():
    with start_test_server(settings=SETTINGS.override({"max_steps": 4})) as server:
        last_step = (robot := FakeRobot()).run_episode(Client(server.url))
        assert not server.policy.episodes
    assert robot.calls == ["move"] * 3 + ["stop"] and last_step.forced_stop


@pytest.mark.parametrize(
    "failure_source", ["camera", "motor", "frame", "policy", "network", "keyboard"]
)
def test_drive_stops_robot_before_closing_on_failure(failure_source, monkeypatch):
    def raise_error(*_):
        raise KeyboardInterrupt if failure_source == "keyboard" else OSError("injected failure")

    def move(*motion):
        robot.calls.append("move")
        frames.append({"frame": UPLOAD[:-99], "camera": None}.get(failure_source, UPLOAD))
        if failure_source == "policy":
            server.policy.before_step = raise_error
        elif failure_source == "network":
            client._send_request = raise_error
        elif failure_source in ("motor", "keyboard"):
            raise_error()

    robot, frames = FakeRobot(), [UPLOAD]
    robot.capture_frame, robot.move = lambda: frames.pop() or raise_error(), move
    monkeypatch.setattr(Episode, "close", lambda episode: robot.calls.append("close"))
    with start_test_server() as server, pytest.raises((OSError, ServeError, KeyboardInterrupt)):
        robot.run_episode(client := Client(server.url, retries=1))
    assert robot.calls == ["move", "stop", "close"]


def run_with_frames(frames, move_result=None, **options):
    """Returns the error's code, or None, and the number of moves before the stop."""
    robot, error_code = FakeRobot(), None
    robot.capture_frame = iter(frames).__next__
    robot.move = lambda *motion: robot.calls.append("move") or move_result
    with start_test_server(settings=SETTINGS.override({"max_steps": len(frames)})) as server:
        try:
            robot.run_episode(Client(server.url), **options)
        except ServeError as error:
            error_code = error.code
    *moves, last_call = robot.calls
    assert last_call == "stop"
    return error_code, len(moves)


def test_drive_raises_on_frozen_camera():
    image = Image.new("RGB", (64, 48), "grey")
    frames = [encode_test_image(image, "JPEG", comment=f"time {index}") for index in range(12)]
    assert run_with_frames(frames) == ("frozen_camera", 9)
    assert run_with_frames([UPLOAD] * 12, max_unchanged_frames=None) == (None, 11)


def test_drive_allows_unchanged_frames_up_to_limit():
    assert run_with_frames([UPLOAD] * 9 + [create_random_image(1)] * 9) == (None, 17)


def test_drive_raises_on_black_camera_but_not_in_a_dark_room():
    rgb = np.random.default_rng(0).normal(16, 4, (48, 64, 3)).clip(0).astype(np.uint8)
    assert run_with_frames([UPLOAD, encode_test_image(Image.fromarray(rgb))]) == ("black_camera", 1)
    rgb[8:16, 8:16] = 60
    assert run_with_frames([UPLOAD, encode_test_image(Image.fromarray(rgb))]) == (None, 1)


@pytest.mark.parametrize(
    "move_result, expected",
    [(False, ("move_failed", 1)), (np.False_, ("move_failed", 1)), (0, (None, 2))],
)
def test_drive_raises_only_if_move_returns_false(move_result, expected):
    assert run_with_frames([UPLOAD] * 3, move_result) == expected


def test_operator_action_without_recording_raises():
    with start_test_server() as server:
        with pytest.raises(ServeError, match="not_recording"):
            (robot := FakeRobot()).run_episode(Client(server.url), operator=lambda step: None)
        with pytest.raises(ServeError, match="not_recording"):
            (episode := Client(server.url).open("Go.")).step(UPLOAD)
            episode.operator_took("STOP")
    assert robot.calls == ["stop"]


@pytest.mark.parametrize(
    "options",
    [{"url": "localhost:8000"}, {"token": "se\ncret"}, {"timeout": 0}, {"cafile": "ca.pem"}],
)
def test_invalid_client_argument_raises_without_leaking_token(options):
    with pytest.raises(ValueError) as exc_info:
        Client(**options)
    assert "cret" not in str(exc_info.value)
