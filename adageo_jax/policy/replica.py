"""One copy of the policy on each device. Importing this module does not import JAX."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from adageo_jax.core.errors import InputError, RunError
from adageo_jax.core.memory_usage import get_peak_mib
from adageo_jax.policy.results import StepResult
from adageo_jax.policy.usage import CHECKED_STEP_COUNT as CHECKED_STEP_COUNT
from adageo_jax.policy.usage import UsageMonitor
from adageo_jax.rollout.agent import Prediction
from adageo_jax.settings import Settings
from adageo_jax.sim.simulator import Frame

if TYPE_CHECKING:
    import jax

    from adageo_jax.policy.batch import PolicyBatch
    from adageo_jax.policy.checkpoint import Checkpoint
    from adageo_jax.policy.episode import PolicyEpisode
    from adageo_jax.policy.policy import Policy

MAX_UNBATCHED_EPISODES = 3  # overlaps inference, rendering and scene loading
BATCHES_PER_DEVICE = 2  # overlaps one batch's inference with the other's rendering
MIN_DEFAULT_BATCH_SIZE = 4  # a smaller batch does not amortize its compilation time
MIN_EPISODES_PER_SLOT = 3  # with fewer, most slots would be empty while the last episodes end


class PolicyReplica:
    """A thread-safe policy on one device. `device=None` selects JAX's default device."""

    def __init__(self, policy: "Policy", device: "jax.Device | None" = None) -> None:
        self.policy, self.device = policy, device
        self.monitor = UsageMonitor()
        self.parameter_version = 0

    def use_device(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this replica's device the default of the calling thread."""
        import jax

        return jax.default_device(self.device) if self.device else contextlib.nullcontext()

    def create_agent(
        self, batch_size: int, max_instruction_length: int | None = None
    ) -> "PolicyAgent":
        return PolicyAgent(self, batch_size, max_instruction_length)

    def update_parameters(self, weights: Mapping[str, Any]) -> None:
        """Call between rollouts. `weights` are NumPy or JAX arrays, named as in a checkpoint."""
        with self.use_device():
            self.policy.update_parameters(weights)
        self.parameter_version += 1

    def step(self, episode: "PolicyEpisode", rgb: Frame) -> StepResult:
        with self.monitor.measure_step(1):
            result = episode.step(rgb)
        self.monitor.check_action_mass(episode.steps, episode.action_share)
        return result

    def count_fitting_episodes(
        self, replica_count: int, max_count: int = MAX_UNBATCHED_EPISODES
    ) -> int:
        """Returns a count from 1 to `max_count`. `replica_count` replicas share host memory."""
        from adageo_jax.policy.memory_usage import count_fitting_episodes

        episode_bytes = self.policy.engine.estimate_episode_bytes()
        fitting_count = count_fitting_episodes(episode_bytes, self.device, replica_count)
        return max(1, min(fitting_count, max_count))

    def get_usage(self) -> dict[str, Any]:
        return self.monitor.get_metrics() | {
            "device": self.device and self.device.device_kind,
            "peak_mib": self.device and get_peak_mib(self.device),
        }


class PolicyAgent:
    """Adapts a `PolicyBatch` to the rollout runner's `BatchAgent` interface."""

    def __init__(
        self, replica: PolicyReplica, batch_size: int, max_instruction_length: int | None
    ) -> None:
        self.batch_size, self._replica, self._lock = batch_size, replica, threading.Lock()
        with replica.use_device():
            self._batch = replica.policy.start_sized_batch(batch_size, max_instruction_length)

    def reset_slot(self, slot_index: int, instruction: str) -> None:
        with self._use_batch() as batch:
            batch.reset(slot_index, instruction)

    def predict_actions(self, frames: Sequence[Frame | None]) -> list[Prediction | RunError | None]:
        monitor, version = self._replica.monitor, self._replica.parameter_version
        predictions: list[Prediction | RunError | None] = []
        with self._use_batch() as batch:
            with monitor.measure_step(sum(frame is not None for frame in frames)):
                results = batch.try_step(frames)
            for result in results:
                if isinstance(result, StepResult):
                    predictions.append(Prediction(result.action, result.logprobs, version))
                else:
                    predictions.append(result)
            if slot_indices := [i for i, x in enumerate(predictions) if isinstance(x, Prediction)]:
                step_counts = batch.steps
                oldest = max(slot_indices, key=step_counts.__getitem__)
                monitor.check_action_mass(step_counts[oldest], lambda: batch.action_share(oldest))
        return predictions

    def fetch_cache_bytes(self, slot_index: int) -> int:
        with self._use_batch() as batch:
            return batch.cache_bytes(slot_index)

    def fetch_retained_fractions(
        self, slot_index: int
    ) -> Float[np.ndarray, "frames rows columns"] | None:
        with self._use_batch() as batch:
            return batch.kept_shares(slot_index)

    @contextlib.contextmanager
    def _use_batch(self) -> Iterator["PolicyBatch"]:
        with self._lock, self._replica.use_device():
            yield self._batch


class BatchPlan(NamedTuple):
    batch_size: int
    batch_count: int
    max_instruction_length: int | None = None  # None fits any valid instruction

    @property
    def slot_count(self) -> int:
        return self.batch_size * self.batch_count


def plan_batches(
    replicas: Sequence[PolicyReplica],
    instructions: Sequence[str],
    device_count: int,
    in_flight: int | None = None,
    uses_habitat: bool = False,
) -> BatchPlan:
    """The batch size is a power of two. `in_flight` is the exact number of slots on a device.

    `instructions` covers the complete run, so that shards and resumed runs share executables.
    """
    if in_flight:
        largest_power_of_two_divisor = in_flight & -in_flight
        limits = [largest_power_of_two_divisor, in_flight // BATCHES_PER_DEVICE]
    else:
        limits = [len(instructions) // (MIN_EPISODES_PER_SLOT * BATCHES_PER_DEVICE * device_count)]
        if uses_habitat:  # each slot runs a simulator process
            limits.append((os.cpu_count() or 1) // (BATCHES_PER_DEVICE * device_count))
    min_batch_size = 2 if in_flight else MIN_DEFAULT_BATCH_SIZE
    # Batched steps, and all steps on a CPU, take longer with a larger cache capacity.
    max_length = replicas[0].policy.engine.find_max_instruction_length(instructions)
    if min(limits) >= min_batch_size:
        for replica in replicas:
            with replica.use_device():
                estimate = replica.policy.engine.estimate_max_batch_size
                limits.append(estimate(max_length, BATCHES_PER_DEVICE, len(replicas)))
    if min(limits) >= min_batch_size:
        batch_size = 2 ** (min(limits).bit_length() - 1)
        batch_count = in_flight // batch_size if in_flight else BATCHES_PER_DEVICE
        return BatchPlan(batch_size, batch_count, max_length)
    fitting_counts = (replica.count_fitting_episodes(len(replicas)) for replica in replicas)
    return BatchPlan(1, in_flight or min(fitting_counts), max_length)


def create_agents(
    replicas: Sequence[PolicyReplica], plan: BatchPlan, pending_count: int
) -> list[tuple[PolicyAgent, int]]:
    """Creates at most the agents that `pending_count` episodes need, each with its GPU index."""
    required_count = -(-pending_count // plan.batch_size)
    agents = []
    for replica in (list(replicas) * plan.batch_count)[:required_count]:
        agent = replica.create_agent(plan.batch_size, plan.max_instruction_length)
        agents.append((agent, get_gpu_index(replica.device)))
    return agents


def load_replicas(
    checkpoint: "Checkpoint", settings: Settings, devices: Sequence["jax.Device"]
) -> list[PolicyReplica]:
    import jax

    from adageo_jax.policy.policy import Policy

    replicas = []
    for device in devices:
        with jax.default_device(device):
            replicas.append(PolicyReplica(Policy.from_checkpoint(checkpoint, settings), device))
    return replicas


def get_gpu_index(device: "jax.Device | None") -> int:
    """The GPU on which the simulators of a policy on `device` render."""
    return device.local_hardware_id if device and device.platform == "gpu" else 0


def require_trained_motion(
    checkpoint: "Checkpoint", settings: Settings, advice: str, has_override_flag: bool = True
) -> None:
    """`advice` says how to select the checkpoint's motion in the calling command."""
    trained_motion = checkpoint.manifest.settings.motion
    if settings.motion != trained_motion:
        expected, actual = (
            f"steps of {motion.forward:g} m and turns of {motion.turn:g} degrees"
            for motion in (trained_motion, settings.motion)
        )
        override = ", or --allow-other-motion to run it anyway" if has_override_flag else ""
        raise InputError(
            f"{checkpoint.directory} was trained for {expected}, but this run has {actual}; "
            f"{advice} for the checkpoint's settings{override}"
        )
