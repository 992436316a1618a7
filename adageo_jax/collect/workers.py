"""Writes shards, in this process or in worker processes that end when their parent does.

Workers are new interpreters, since `multiprocessing` would import the caller's script, and JAX
with it, in each one.
"""

import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from adageo_jax.collect.plan import Job, JobResult, Notes, RouteGenerator, merge_notes
from adageo_jax.core.errors import AdaGeoError, RunError
from adageo_jax.core.signals import propagate_stop_status, raise_on_stop_signals
from adageo_jax.data.shards import ShardWriter
from adageo_jax.rollout.errors import FailedEpisodesError
from adageo_jax.sim.habitat_worker import exit_with_parent

Shards = Mapping[int, Sequence[Job]]  # by shard index


def write_shards(
    output_directory: Path, generator: RouteGenerator, shards: Shards, worker_count: int
) -> Generator[int, None, None]:
    """Yields the index of each shard once it is complete. Closing the generator ends the workers.

    A shard with a failed episode is skipped, and `FailedEpisodesError` follows the last shard.
    """
    if (worker_count := min(worker_count, len(shards))) > 1:
        yield from _write_in_workers(output_directory, generator, shards, worker_count)
    elif shards:
        with contextlib.closing(generator):
            yield from _write_in_process(output_directory, generator, shards)


def _write_in_process(
    output_directory: Path, generator: RouteGenerator, shards: Shards
) -> Iterator[int]:
    """One stream of jobs spans the shards, so that no slot is idle at the end of one."""
    all_jobs = list(itertools.chain(*shards.values()))
    with contextlib.closing(generator.generate_routes(all_jobs)) as results:
        for shard_index, jobs in shards.items():
            writer = ShardWriter(output_directory, shard_index)
            if _write_shard(writer, itertools.islice(results, len(jobs))):
                yield shard_index
        next(results, None)  # raises if a job failed


def _write_shard(writer: ShardWriter, results: Iterable[JobResult | None]) -> bool:
    """Returns whether the shard is complete."""
    notes: Notes = {}
    is_complete = True
    for result in results:
        if result is None:
            is_complete = False
        elif is_complete:
            for route, images in result.routes:
                writer.add(route, images)
            merge_notes(notes, result.notes)
    if is_complete:
        writer.finish(notes)
    return is_complete


def _write_in_workers(
    output_directory: Path, generator: RouteGenerator, shards: Shards, worker_count: int
) -> Iterator[int]:
    pending = sorted(shards.items(), key=lambda shard: len(shard[1]))  # the largest is popped first
    episode_errors: list[AdaGeoError] = []
    with contextlib.ExitStack() as stack:
        workers: dict[Any, subprocess.Popen[bytes]] = dict(
            stack.enter_context(_start_worker()) for _ in range(worker_count)
        )
        while workers:
            connection: Any = wait(workers)[0]
            with _wrap_worker_exit(workers[connection]):
                reply = connection.recv()  # None from a worker that has just started
                if reply is None:
                    connection.send((output_directory, generator))
                if pending:
                    connection.send(pending.pop())
                else:
                    del workers[connection]
            if isinstance(reply, FailedEpisodesError):
                episode_errors += reply.errors
            elif isinstance(reply, Exception):
                raise reply
            elif reply is not None:
                yield reply
    if episode_errors:
        raise FailedEpisodesError(episode_errors)


@contextlib.contextmanager
def _wrap_worker_exit(process: subprocess.Popen[bytes]) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        return_code = process.wait()
        propagate_stop_status(return_code)  # a scheduler may signal the workers first
        raise RunError(
            f"a worker died with status {return_code} (-9 often means that memory ran "
            "out); the same command resumes, with any number of --workers"
        ) from None


@contextlib.contextmanager
def _start_worker() -> Iterator[tuple[Connection, subprocess.Popen[bytes]]]:
    parent_end, child_end = multiprocessing.Pipe()
    with child_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
            stdin=subprocess.PIPE,  # never written to: the worker exits when it closes
            pass_fds=[child_end.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # only the parent receives Ctrl-C
        )
    with parent_end, process:
        try:
            yield parent_end, process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def _serve_requests(connection: Connection) -> None:
    exit_with_parent()
    connection.send(None)
    output_directory, generator = connection.recv()
    with raise_on_stop_signals(), contextlib.closing(generator):
        while True:
            shard_index, jobs = connection.recv()
            try:
                [reply] = _write_in_process(output_directory, generator, {shard_index: jobs})
                connection.send(reply)
            except (AdaGeoError, OSError) as error:
                connection.send(error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has exited
        _serve_requests(Connection(int(sys.argv[1])))
