"""Tests of the server's episode lifecycle, over real sockets."""

import asyncio
import gc
import math
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from adageo_client import Client
from adageo_jax import RunError
from adageo_jax.policy.replica import PolicyReplica
from adageo_jax.serve.protocol import Limits, Opening, RequestError
from adageo_jax.serve.server import Address, run_server
from adageo_jax.serve.service import Service
from tests.support import soak
from tests.support.serving import (
    SETTINGS,
    HashingPolicy,
    compute_direct_logprobs,
    create_random_image,
    read_response,
    send_partial_request,
    send_request,
    start_test_server,
)

UPLOADS = [create_random_image(seed) for seed in range(12)]
EXPECTED_LOGPROBS = compute_direct_logprobs(HashingPolicy(), "Go.", UPLOADS)


def request_episode(server, **fields):
    return send_request(server.url, "POST", "/v1/episodes", {"instruction": "Go.", **fields})


def open_episode(server, **fields):
    status, response = request_episode(server, **fields)
    assert status == 201, response
    return f"/v1/episodes/{response['episode_id']}"


def send_frame(server, episode_path, step_index, upload=None):
    path = f"{episode_path}/steps/{step_index}"
    return send_request(server.url, "POST", path, upload or UPLOADS[step_index])


def format_error(response):
    status, problem = response
    assert set(problem) == {"error", "message"}  # an error never contains an action
    return f"{status} {problem['error']}: {problem['message']}"


def assert_error(response, expected_text):
    assert expected_text in format_error(response)


class StepBlocker:
    """Blocks the policy's next step until `released` is set."""

    def __init__(self, policy):
        self.step_started, self.released = threading.Event(), threading.Event()
        policy.before_step = self

    def __call__(self, rgb):
        if not self.step_started.is_set():
            self.step_started.set()
            assert self.released.wait(60)


def test_response_has_action_motion_probabilities_and_timings():
    motions = {"MOVE_FORWARD": (0.25, 0), "TURN_LEFT": (0, 15), "TURN_RIGHT": (0, -15)}
    with start_test_server() as server:
        client = Client(server.url)
        with client.open("Go.") as episode:
            steps, info = [episode.step(upload) for upload in UPLOADS], client.info()
        assert client.info()["open_episodes"] == 0 and not server.policy.episodes
    assert [step.logprobs for step in steps] == EXPECTED_LOGPROBS
    assert {step.action: (step.forward_m, step.turn_left_deg) for step in steps} == motions
    for step in steps:
        assert step.probabilities[step.action] == math.exp(max(step.logprobs))
        assert set(step.timings) == {"decode_ms", "policy_ms", "record_ms"}
    assert info["camera"] == {"width": 64, "height": 48, "hfov": 79, "elevation": 1.25}
    assert (info["motion"], info["open_episodes"]) == ({"forward": 0.25, "turn": 15}, 1)


def test_health_is_ready_only_after_warmup():
    policy, service = HashingPolicy(), Service(SETTINGS, Limits(episodes=1))
    blocker = StepBlocker(policy)
    with run_server(service, Address()) as server, ThreadPoolExecutor() as executor:
        executor.submit(service.warm_up_replicas, [PolicyReplica(policy)])
        blocker.step_started.wait()
        early_response = request_episode(server)
        for response in send_request(server.url, "GET", "/healthz"), early_response:
            assert format_error(response).startswith("503 starting")
        _, openapi = send_request(server.url, "GET", "/openapi.json")
        blocker.released.set()
        Client(server.url).wait_until_ready()
        assert send_request(server.url, "GET", "/healthz") == (200, {"status": "ready"})
    step = openapi["paths"]["/v1/episodes/{episode_id}/steps/{step}"]["post"]
    assert set(step["requestBody"]["content"]) == {"image/jpeg", "image/png"}
    assert set(step["responses"]) == {"200", "4XX", "5XX"} and step["security"]


def test_retry_is_idempotent_and_out_of_order_step_is_rejected():
    with start_test_server() as server:
        episode = open_episode(server)
        assert_error(send_frame(server, episode, 1), "409 out_of_order: the next step is 0, not 1")
        responses = [send_frame(server, episode, step_index) for step_index in (0, 1)]
        for step_index in 1, 0:
            assert send_frame(server, episode, step_index) == responses[step_index]
        assert_error(send_frame(server, episode, 1, UPLOADS[5]), "409 conflict: step 1 was")
        assert_error(send_frame(server, episode, -1), "400 bad_request: path.step")
        assert send_frame(server, episode, 2)[1]["logprobs"] == EXPECTED_LOGPROBS[2]


def test_running_step_blocks_its_retry_but_not_other_episodes():
    with start_test_server(requests_per_episode=2) as server:
        episode, other_episode = open_episode(server), open_episode(server)
        blocker = StepBlocker(server.policy)
        request = server.url, f"{episode}/steps/0", len(UPLOADS[0]), UPLOADS[0]
        lost_connection = send_partial_request(*request)
        blocker.step_started.wait()
        lost_connection.close()
        retry_connection = send_partial_request(*request)
        assert send_frame(server, other_episode, 0)[1]["logprobs"] == EXPECTED_LOGPROBS[0]
        assert_error(send_frame(server, episode, 0), "429 too_many_requests")
        blocker.released.set()
        assert read_response(retry_connection)[1]["logprobs"] == EXPECTED_LOGPROBS[0]
        assert send_frame(server, episode, 1)[1]["logprobs"] == EXPECTED_LOGPROBS[1]


def test_episode_limit_is_enforced_and_open_is_idempotent():
    with start_test_server(episodes=2) as server:
        idempotency_key = {"request_id": "a" * 16}
        assert_error(request_episode(server, instruction=" "), "bad_instruction")
        episode, _ = open_episode(server, **idempotency_key), open_episode(server)
        assert open_episode(server, **idempotency_key) == episode
        assert_error(request_episode(server, instruction="No", **idempotency_key), "conflict")
        blocker = StepBlocker(server.policy)
        step_connection = send_partial_request(
            server.url, f"{episode}/steps/0", len(UPLOADS[0]), UPLOADS[0]
        )
        blocker.step_started.wait()
        with ThreadPoolExecutor() as executor:  # the episode stays open until its step ends
            close_future = executor.submit(send_request, server.url, "DELETE", episode)
            assert_error(request_episode(server), "503 full")
            blocker.released.set()
        assert read_response(step_connection)[0] == 200
        assert close_future.result() == send_request(server.url, "DELETE", episode) == (204, None)
        assert_error(send_frame(server, episode, 1), "410 episode_ended: the episode was closed")
        assert open_episode(server, **idempotency_key) != episode


def test_episode_is_unknown_after_restart():
    with start_test_server() as server:
        send_frame(server, old_episode := open_episode(server), 0)
    with start_test_server() as server:
        open_episode(server)
        for step in 0, 1:
            assert "404 unknown_episode" in (
                message := format_error(send_frame(server, old_episode, step))
            )
    assert "restarted" in message


def test_idle_timeout_does_not_apply_during_step():
    policy, service = HashingPolicy(), Service(SETTINGS, Limits(episodes=1, idle_seconds=0.01))
    service.warm_up_replicas([PolicyReplica(policy)])
    policy.before_step = lambda rgb: time.sleep(0.05)

    async def read_slow_upload():
        await asyncio.sleep(0.05)
        return UPLOADS[0]

    async def run_episode():
        episode_id = (await service.open_episode(Opening(instruction="Go."))).episode_id
        for step in 0, 1:
            await service.get_session(episode_id).run_step(step, read_slow_upload)
        await asyncio.sleep(0.05)
        with pytest.raises(RequestError, match=r"expired after 0\.01 s"):
            service.get_session(episode_id)
        assert not policy.episodes
        await service.open_episode(Opening(instruction="Go."))

    asyncio.run(run_episode())


def test_episodes_are_balanced_across_replicas():
    policies, service = [HashingPolicy(), HashingPolicy()], Service(SETTINGS, Limits(episodes=4))
    with run_server(service, Address()) as server:
        service.warm_up_replicas(list(map(PolicyReplica, policies)))
        for _ in range(4):
            open_episode(server)
        assert [len(policy.episodes) for policy in policies] == [2, 2]


def test_max_steps_forces_stop():
    with start_test_server(settings=SETTINGS.override({"max_steps": 2})) as server:
        episode = open_episode(server)
        (_, first_response), (_, last_response) = (
            send_frame(server, episode, 0),
            send_frame(server, episode, 1),
        )
        assert_error(send_frame(server, episode, 2), "has reached max_steps=2")
        assert send_frame(server, episode, 1) == (200, last_response)
    assert (
        first_response["forced_stop"],
        last_response["forced_stop"],
        last_response["action"],
    ) == (False, True, "STOP")
    assert (
        not any(last_response["motion"].values())
        and last_response["logprobs"] == EXPECTED_LOGPROBS[1]
    )


@pytest.mark.parametrize("error_type", [RunError, KeyError])
def test_policy_error_ends_only_its_episode_and_leaks_no_details(error_type):
    def raise_error(rgb):
        raise error_type("/secret/path")

    with start_test_server(episodes=2) as server:
        episode, other_episode = open_episode(server), open_episode(server)
        server.policy.before_step = raise_error
        message = format_error(send_frame(server, episode, 0))
        server.policy.before_step = lambda rgb: None
        assert message == "500 failed: the policy failed; see the server's log"
        assert_error(send_frame(server, episode, 0), "410 episode_ended")
        assert send_frame(server, other_episode, 0)[1]["logprobs"] == EXPECTED_LOGPROBS[0]
        assert len(server.policy.episodes) == 1
        server.service.get_info = lambda: raise_error(None)
        assert "secret" not in format_error(send_request(server.url, "GET", "/v1/info"))


def test_soak_returns_correct_responses_and_leaks_no_memory():
    def measure_traced_bytes():
        for episode_id in list(server.service._sessions):  # abandoned episodes
            send_request(server.url, "DELETE", f"/v1/episodes/{episode_id}")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    scripts = soak.create_episode_scripts(HashingPolicy(), (64, 48), script_count=9, step_count=20)
    with start_test_server(episodes=100) as server:
        counts = soak.run_soak_test(server.url, scripts, 400)
        tracemalloc.start()
        try:
            initial_bytes = measure_traced_bytes()
            counts += soak.run_soak_test(server.url, scripts, 120)
            growth = measure_traced_bytes() - initial_bytes
        finally:
            tracemalloc.stop()
        assert not server.policy.episodes
    assert server.service.get_totals() == {"episodes": counts["episodes"], "steps": 520}
    assert all(counts[fault] >= 5 for fault in soak.FAULTS), counts
    assert growth < 120 * len(UPLOADS[0]) / 5
