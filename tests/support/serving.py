"""Test servers, HTTP helpers and a fake policy for the tests of `adageo serve`."""

import base64
import contextlib
import http.client
import io
import json
import os
import socket
import subprocess
import threading
import weakref
import zlib
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from scipy.special import log_softmax

from adageo_jax import Action, InputError
from adageo_jax.data.episodes import read_episodes
from adageo_jax.data.served import RecordingDirectory
from adageo_jax.data.shards import encode_image
from adageo_jax.policy.replica import PolicyReplica
from adageo_jax.policy.results import ActionProbabilityMass, StepResult
from adageo_jax.serve.protocol import Limits
from adageo_jax.serve.server import Address, run_server
from adageo_jax.serve.service import Service
from adageo_jax.settings import Camera, Settings
from adageo_jax.sim.scenes import find_scene_directory, open_simulator

ROOT = Path(__file__).parents[2]
SETTINGS = Settings(camera=Camera(width=64, height=48))
TOKEN = "0123456789abcdef-token"


class HashingPolicy:
    """A fake policy whose output is a hash of all inputs so far, which exposes mixed-up state."""

    def __init__(self, can_stop=False):
        self.engine, self.stop_logit = self, -1.5 if can_stop else -99
        self.before_step = lambda rgb: None
        self.episodes = weakref.WeakSet()

    def load_replicas(self, checkpoint, settings, devices):
        return [PolicyReplica(self, devices[0])]

    def estimate_episode_bytes(self):
        return 0

    def find_max_instruction_length(self, instructions):
        return max(map(len, instructions))

    def start(self, instruction):
        if not instruction.strip():
            raise InputError("the instruction is empty")
        self.episodes.add(episode := _HashingEpisode(self, instruction))
        return episode

    def start_sized_batch(self, batch_size, max_instruction_length):
        return _HashingBatch(self, ["Stop."] * batch_size)


class _HashingBatch:
    def __init__(self, policy, instructions):
        self.policy, self.episodes = policy, list(map(policy.start, instructions))

    @property
    def steps(self):
        return [episode.steps for episode in self.episodes]

    def reset(self, slot_index, instruction):
        self.episodes[slot_index] = self.policy.start(instruction)

    def try_step(self, frames):
        slots = zip(self.episodes, frames, strict=True)
        return [None if rgb is None else episode.step(rgb) for episode, rgb in slots]

    def action_share(self, slot_index):
        return self.episodes[slot_index].action_share()

    def cache_bytes(self, slot_index):
        return 0


class _HashingEpisode:
    def __init__(self, policy, instruction):
        self.policy, self.state, self.steps = policy, zlib.crc32(instruction.encode()), 0

    def step(self, rgb):
        self.policy.before_step(rgb)
        self.state, self.steps = zlib.crc32(rgb.tobytes(), self.state), self.steps + 1
        logits = np.random.default_rng(self.state).normal([self.policy.stop_logit, 1, 0, 0])
        return StepResult(Action(logits.argmax()), log_softmax(logits).astype(np.float32))

    def action_share(self):
        return ActionProbabilityMass(1.0, "STOP")


def encode_test_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def create_random_image(seed, size=(64, 48), image_format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    return encode_test_image(Image.fromarray(pixels), image_format)


def compute_direct_logprobs(policy, instruction, uploads):
    """Calls `policy` directly, without a server."""
    episode = policy.start(instruction)
    frames = (np.asarray(Image.open(io.BytesIO(file))) for file in uploads)
    return [episode.step(frame).logprobs.tolist() for frame in frames]


def create_recording_directory(directory, settings=SETTINGS):
    return RecordingDirectory(
        directory, checkpoint="weights", checkpoint_fingerprint=0, settings=settings.model_dump()
    )


@contextlib.contextmanager
def start_test_server(policy=None, settings=SETTINGS, address=None, recordings=None, **limits):
    """Yields a ready server on loopback, in this process."""
    policy = policy or HashingPolicy()
    service = Service(settings, Limits(**{"episodes": 4, **limits}), recordings)
    with contextlib.ExitStack() as exit_stack:
        server = exit_stack.enter_context(run_server(service, address or Address()))
        service.warm_up_replicas([PolicyReplica(policy)])
        yield SimpleNamespace(url=server.url, policy=policy, service=service)
        # Uvicorn sleeps for 0.2 s during shutdown, so the test does not wait for it.
        threading.Thread(target=exit_stack.pop_all().close).start()


def send_request(url, method, path, body=None, **headers):
    """Returns the status and the JSON body of one request, with no retry."""
    if isinstance(body, dict):
        body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


def send_partial_request(url, path, content_length, partial_body=b""):
    """Sends a request's headers and `partial_body`, and returns the open socket."""
    url_parts = urlsplit(url)
    connection = socket.create_connection((url_parts.hostname, url_parts.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
    connection.sendall(head.encode() + partial_body)
    return connection


def read_response(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def run_robot_episodes(python, url, settings, data, split, limit=None):
    """Runs `robot.py` on `split`. Yields each episode's id, actions and positions."""
    forward, turn = settings.motion.forward, settings.motion.turn
    actions = {(forward, 0): Action(1), (0, turn): Action(2), (0, -turn): Action(3)}
    command = [python, "-B", "-S", ROOT / "tests/support/robot.py", url]  # -S: no packages at all
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    scene_directory = find_scene_directory(data)
    with (
        open_simulator(scene_directory, settings.camera, settings.motion, None) as simulator,
        subprocess.Popen(command, env=environment, text=True, **pipes) as robot,
        contextlib.ExitStack() as exit_stack,
    ):
        exit_stack.callback(robot.kill)
        for episode in read_episodes(data, split)[:limit]:
            simulator.reset(episode)
            row, request = {"episode_id": episode.episode_id, "actions": [], "positions": []}, None
            while request != "done":
                (request, *values), reply = json.loads(robot.stdout.readline()), None
                if request == "instruction":
                    assert values == [[3, 8]], "the robot's Python must be 3.8"
                    reply = episode.instruction.instruction_text
                elif request == "camera":
                    row["positions"].append([round(x, 5) for x in simulator.position])
                    reply = base64.b64encode(encode_image(simulator.render(), "png")).decode()
                elif request != "done":
                    row["actions"].append(actions[tuple(values)] if values else Action.STOP)
                    simulator.step(row["actions"][-1])
                print(json.dumps(reply), file=robot.stdin, flush=True)
            yield row
