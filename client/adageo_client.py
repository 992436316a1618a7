"""A robot's client for `adageo serve`. It needs only Python 3.8, so this file can be copied.

client = Client("https://gpu.example:8000")
client.wait_until_ready()
drive(client, "Go past the sofa and stop.", camera, move, stop, hfov=69)
"""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import re
import selectors
import socket
import ssl
import threading
import time
import uuid
from typing import Any, Callable, Dict, NamedTuple, Union
from urllib.parse import urlsplit

ACTIONS = ("STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT")
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)  # transient errors
_MAX_RESPONSE_BYTES = 2**20
_Body = Union[Dict[str, Any], bytes, None]  # JSON, or an image file


class ServeError(Exception):
    """`code` is the server's error code, or `unreachable`, `untrusted` or `bad_reply`.

    `drive` also raises it with `black_camera`, `frozen_camera` and `move_failed`.
    """

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(code, message)
        self.code, self.status = code, status

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


class Step(NamedTuple):
    number: int  # the step index
    action: str  # one of ACTIONS
    forward_m: float
    turn_left_deg: float  # negative for a turn to the right
    forced_stop: bool  # the episode has reached max_steps, so the action is STOP
    probabilities: dict[str, float]
    logprobs: list[float]
    coverage: float  # the fraction of the policy's view that the frame filled
    timings: dict[str, float]
    cropped_fraction: float = 0.0  # the fraction of the frame outside the policy's view
    frame_is_black: bool = False
    frame_is_unchanged: bool = False  # the frame's pixels equal the previous step's


class Client:
    """One connection to the server. Instances are not thread-safe.

    A request is retried up to `retries` times, and each attempt times out after `timeout` seconds.
    `token` defaults to $ADAGEO_TOKEN. `cafile` is a certificate to trust instead of the system's.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        token: str | None = None,
        timeout: float = 5.0,
        retries: int = 3,
        cafile: str | None = None,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("the URL must be like http://HOST:PORT or https://HOST:PORT")
        if cafile and parts.scheme != "https":
            raise ValueError("`cafile` needs an https:// URL")
        if not (0 < timeout < math.inf and retries >= 0):
            raise ValueError(f"expected timeout > 0 and retries >= 0, got {timeout} and {retries}")
        token = (token or os.environ.get("ADAGEO_TOKEN", "")).strip("\ufeff \t\r\n")
        if not re.fullmatch("[!-~]*", token):  # http.client's error would leak the token
            raise ValueError("the token must be ASCII, with no space")
        self.url, self.timeout, self.retries = url, timeout, retries
        self._path_prefix = parts.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        host = parts.netloc
        self._connection = http.client.HTTPConnection(host, timeout=timeout)
        if parts.scheme == "https":
            context = ssl.create_default_context(cafile=cafile)
            self._connection = http.client.HTTPSConnection(host, timeout=timeout, context=context)

    def wait_until_ready(self, seconds: float = 600) -> None:
        """Polls /healthz for up to `seconds`, while the server starts and compiles."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._request_json("GET", "/healthz", None)
                return
            except ServeError as error:
                if not _is_retryable(error) or time.monotonic() > deadline:
                    raise
            time.sleep(0.2)

    def info(self) -> dict[str, Any]:
        """Returns the `camera` and `motion` that the policy expects, `max_steps` and `limits`."""
        return self.request("GET", "/v1/info")

    def open(self, instruction: str, hfov: float | None = None) -> Episode:
        """Starts an episode. `hfov` is the camera's horizontal field of view, in degrees."""
        request_body = {"instruction": instruction, "hfov": hfov, "request_id": uuid.uuid4().hex}
        response = self.request("POST", "/v1/episodes", request_body)
        if "episode_id" not in response:
            raise ServeError("bad_reply", f"{self.url} did not open an episode")
        return Episode(self, response["episode_id"], response.get("recording"))

    def request(self, method: str, path: str, body: _Body = None) -> dict[str, Any]:
        """Retries transient errors, which is safe because every endpoint is idempotent."""
        for attempt_index in range(self.retries):
            try:
                return self._request_json(method, path, body)
            except ServeError as error:
                if not _is_retryable(error):
                    raise
            time.sleep(min(0.25 * attempt_index, 1))
        return self._request_json(method, path, body)

    def close(self) -> None:
        self._connection.close()

    def _request_json(self, method: str, path: str, body: _Body) -> dict[str, Any]:
        try:
            status, content = self._send_request(method, path, body)
        except BaseException as error:
            self.close()  # otherwise the next request could read this one's late response
            if isinstance(error, ssl.SSLCertVerificationError):
                raise ServeError("untrusted", f"{self.url}: {error.verify_message}") from None
            if isinstance(error, (OSError, http.client.HTTPException)):
                raise ServeError("unreachable", f"no response from {self.url}: {error}") from None
            raise
        try:
            response = {} if status == 204 else dict(json.loads(content))
            if status >= 300:
                raise ServeError(response["error"], response["message"], status)
        except (KeyError, TypeError, ValueError):
            raise ServeError("bad_reply", f"{self.url} sent {content[:80]!r}", status) from None
        return response

    def _send_request(self, method: str, path: str, body: _Body) -> tuple[int, bytes]:
        if isinstance(body, dict):
            body, content_type = json.dumps(body).encode(), "application/json"
        else:
            content_type = "image/png" if body and body.startswith(b"\x89PNG") else "image/jpeg"
        headers = {**self._headers, "Content-Type": content_type} if body else self._headers
        connection, deadline = self._connection, time.monotonic() + self.timeout
        if connection.sock is not None and _is_readable(connection.sock):
            connection.close()  # the server has closed an idle connection
        if connection.sock is None:
            connection.connect()
        # The socket timeout resets on every received byte, so a timer enforces the deadline.
        watchdog = threading.Timer(deadline - time.monotonic(), _shutdown_socket, [connection.sock])
        watchdog.start()
        try:
            connection.request(method, self._path_prefix + path, body, headers)
            response = connection.getresponse()
            content = response.read(_MAX_RESPONSE_BYTES)
            if response.length or not response.isclosed():
                raise http.client.IncompleteRead(content)
            return response.status, content
        finally:
            watchdog.cancel()
            if time.monotonic() >= deadline:
                raise TimeoutError(f"timed out after {self.timeout:g} s")


class Episode:
    def __init__(self, client: Client, episode_id: str, recording: str | None) -> None:
        self.id, self.recording, self.steps = episode_id, recording, 0
        self._client, self._path = client, f"/v1/episodes/{episode_id}"

    def step(self, image: Any) -> Step:
        """Sends the bytes of a JPEG or PNG file. After an error, resending `image` is safe."""
        frame = bytes(memoryview(image))
        response = self._client.request("POST", f"{self._path}/steps/{self.steps}", frame)
        try:
            fields = {**response, **response["motion"], "number": response["step"]}
            step = Step(**{name: fields[name] for name in Step._fields if name in fields})
            is_valid = (
                (response["episode_id"], step.number) == (self.id, self.steps)
                and step.action in ACTIONS
                and math.isfinite(step.forward_m + step.turn_left_deg)
            )
        except (KeyError, TypeError):
            is_valid = False
        if not is_valid:
            raise ServeError("bad_reply", f"invalid response for step {self.steps}")
        self.steps += 1
        return step

    def operator_took(self, action: str) -> None:
        """Records the operator's `action` for the latest frame, as a training label."""
        if not self.steps:
            raise ValueError("send a frame first: the action is that frame's label")
        path = f"{self._path}/steps/{self.steps - 1}/operator"
        self._client.request("POST", path, {"action": action})

    def close(self) -> None:
        self._client.request("DELETE", self._path)

    def __enter__(self) -> Episode:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(ServeError):  # on failure, the idle timeout ends the episode
            self.close()


def drive(
    client: Client,
    instruction: str,
    camera: Callable[[], Any],
    move: Callable[[float, float], object],
    stop: Callable[[], object],
    hfov: float | None = None,
    operator: Callable[[Step], str | None] | None = None,
    max_unchanged_frames: int | None = 8,
) -> Step:
    """Runs an episode until STOP and returns that step. On any exit, `stop()` is called first.

    `camera()` returns a new JPEG or PNG. `move(forward_m, turn_left_deg)` returns when the robot
    has moved and stands still, or returns False if it failed. `operator(step)` returns a
    replacement action or None. A black frame is an error, and so are more than
    `max_unchanged_frames` consecutive moves that leave the frame unchanged (None: no limit).
    """
    with contextlib.ExitStack() as exit_stack:
        try:
            episode = exit_stack.enter_context(client.open(instruction, hfov))
            if operator and not episode.recording:
                raise ServeError("not_recording", "an operator's actions need `serve --record`")
            motion = client.info()["motion"] if operator else {}
            previous_frame, unchanged_count = None, 0
            while True:
                frame = bytes(memoryview(camera()))
                step = episode.step(frame)
                is_unchanged = step.frame_is_unchanged or frame == previous_frame
                previous_frame, unchanged_count = frame, unchanged_count + 1 if is_unchanged else 0
                _validate_camera(step, unchanged_count, max_unchanged_frames)
                action = operator(step) if operator and not step.forced_stop else None
                if action is not None:
                    episode.operator_took(action)
                    step = _replace_action(step, action, motion)
                if step.action == "STOP":
                    return step
                if _is_false(move(step.forward_m, step.turn_left_deg)):
                    message = f"move() returned False for {step.action} at step {step.number}"
                    raise ServeError("move_failed", message)
        finally:
            stop()


def _validate_camera(step: Step, unchanged_count: int, max_unchanged_frames: int | None) -> None:
    if step.frame_is_black:
        raise ServeError("black_camera", f"camera() returned a black frame at step {step.number}")
    if max_unchanged_frames is not None and unchanged_count > max_unchanged_frames:
        raise ServeError(
            "frozen_camera",
            f"camera() returned the same frame after {unchanged_count} consecutive moves "
            f"(max_unchanged_frames={max_unchanged_frames}): it is frozen, or the robot is blocked",
        )


def _is_false(value: object) -> bool:
    """Matches only Python's or NumPy's False, because None and status code 0 mean success."""
    return type(value).__name__ in ("bool", "bool_") and not value


def _replace_action(step: Step, action: str, motion: dict[str, float]) -> Step:
    turn_left_deg = motion["turn"] * ((action == "TURN_LEFT") - (action == "TURN_RIGHT"))
    forward_m = motion["forward"] * (action == "MOVE_FORWARD")
    return step._replace(action=action, forward_m=forward_m, turn_left_deg=turn_left_deg)


def _is_retryable(error: ServeError) -> bool:
    is_transient = error.code == "unreachable" or error.status in _RETRYABLE_STATUSES
    return is_transient and error.code != "full"


def _is_readable(connection: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


def _shutdown_socket(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        # SSLSocket.shutdown would race with the thread that reads the response.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
