"""Concurrent clients that inject network faults and verify every response."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from adageo_client import Client, ServeError
from tests.support.serving import (
    compute_direct_logprobs,
    create_random_image,
    read_response,
    send_partial_request,
    send_request,
)

FAULTS = (
    "partial upload",
    "lost response",
    "duplicate",
    "late resend",
    "skip",
    "bad frame",
    "abandoned",
)


def create_episode_scripts(policy, image_size, script_count, step_count):
    """Returns tuples of an instruction, its uploads and the expected log-probabilities."""
    scripts = []
    for index in range(script_count):
        instruction = "Turn left. " * (1 + index % 3) + "Turn right. " * (index // 3) + "Stop."
        uploads = [create_random_image([index, step], image_size) for step in range(step_count)]
        scripts.append(
            (instruction, uploads, compute_direct_logprobs(policy, instruction, uploads))
        )
    return scripts


def run_soak_test(url, scripts, step_count, client_count=8, on_step=lambda total_steps: None):
    """Returns counts of episodes, steps and faults. A wrong response fails an assertion."""
    step_counter = itertools.count(1)

    def run_client(seed):
        rng, counts, client = random.Random(seed), Counter(), Client(url, timeout=60)
        while counts["steps"] < step_count // client_count:
            instruction, uploads, expected = rng.choice(scripts)
            episode_length = min(
                rng.randint(1, len(uploads)), step_count // client_count - counts["steps"]
            )
            try:
                episode = client.open(instruction)
                counts["episodes"] += 1
                for step_index in range(episode_length):
                    fault = rng.choice(FAULTS[:-1]) if rng.random() < 0.3 else None
                    _run_faulty_step(url, episode, uploads, expected, step_index, fault, rng)
                    counts.update(["steps", fault] if fault else ["steps"])
                    on_step(next(step_counter))
            except ServeError as error:
                if error.code != "full":
                    raise
                counts["full"] += 1
                time.sleep(0.1)
                continue
            if rng.random() < 0.25:
                counts["abandoned"] += 1
            else:
                episode.close()
        return counts

    with ThreadPoolExecutor(client_count) as executor:
        return sum(executor.map(run_client, range(client_count)), Counter())


def _run_faulty_step(url, episode, uploads, expected, step_index, fault, rng):
    prefix, upload, duplicate_connection = (
        f"/v1/episodes/{episode.id}/steps/",
        uploads[step_index],
        None,
    )
    path = f"{prefix}{step_index}"
    if fault in ("partial upload", "lost response"):
        part = upload if fault == "lost response" else upload[: len(upload) // 2]
        send_partial_request(url, path, len(upload), part).close()
    elif fault == "duplicate":
        duplicate_connection = send_partial_request(url, path, len(upload), upload)
    elif fault == "skip":
        _, problem = send_request(url, "POST", f"{prefix}{step_index + 1}", upload)
        assert problem["error"] == "out_of_order"
    elif fault == "bad frame":
        assert send_request(url, "POST", path, upload[:-99])[1]["error"] == "bad_frame"

    step = episode.step(upload)
    assert step.logprobs == expected[step_index]
    if duplicate_connection:
        _, answer = read_response(duplicate_connection)
        assert (answer["logprobs"], answer["timings"]) == (step.logprobs, step.timings)
    if fault == "late resend":
        earlier_index = rng.randint(0, step_index)
        _, answer = send_request(url, "POST", f"{prefix}{earlier_index}", uploads[earlier_index])
        assert answer["logprobs"] == expected[earlier_index]
