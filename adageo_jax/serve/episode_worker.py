"""An episode's blocking operations: decoding, inference and recording. Not thread-safe."""

import contextlib
import dataclasses
import gc
import logging
import math
import time
import traceback
from collections.abc import Iterator

import numpy as np

from adageo_jax.core.actions import Action, get_turn_direction
from adageo_jax.core.errors import AdaGeoError, InputError
from adageo_jax.data.camera_fit import FittedFrame, validate_same_size, warn_if_cropped
from adageo_jax.data.served import ServedWriter
from adageo_jax.policy.episode import PolicyEpisode
from adageo_jax.policy.replica import PolicyReplica
from adageo_jax.policy.results import StepResult
from adageo_jax.serve import frames
from adageo_jax.serve.protocol import Answer, Move, Opening, RequestError, Timings
from adageo_jax.settings import Settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class EpisodeWorker:
    episode_id: str
    request: Opening
    replica: PolicyReplica
    settings: Settings
    max_pixels: int
    compiled_sizes: frames.CompiledSizes
    writer: ServedWriter | None
    _episode: PolicyEpisode | None = None
    _previous_rgb: np.ndarray | None = None

    def start_episode(self) -> None:
        try:
            with self.replica.use_device():
                self._episode = self.replica.policy.start(self.request.instruction)
        except InputError as error:
            raise RequestError("bad_instruction", str(error)) from None

    def run_step(self, step_index: int, upload: bytes) -> Answer:
        """A rejected `upload` leaves the episode's state unchanged."""
        start_time = time.perf_counter()
        frame, previous_rgb = self._decode_frame(upload), self._previous_rgb
        is_black = frames.is_black_frame(frame.rgb)
        is_unchanged = previous_rgb is not None and np.array_equal(frame.rgb, previous_rgb)
        self._previous_rgb = frame.rgb
        decode_end_time = time.perf_counter()
        result = self._predict_action(frame)
        policy_end_time = time.perf_counter()

        # As in evaluation, the last action that `max_steps` allows is STOP.
        is_last = step_index == self.settings.max_steps - 1
        action = Action.STOP if is_last else result.action
        logprobs = result.logprobs.tolist()
        if self.writer:
            with self._wrap_recording_errors():
                if step_index == 0:
                    self.writer.set_frame_size(*frame.rgb.shape[1::-1])
                suffix, content = frames.encode_for_recording(frame, upload)
                self.writer.add_step(suffix, content, result.action, action, logprobs)
        forward_m = self.settings.motion.forward * (action == Action.MOVE_FORWARD)
        turn_left_deg = self.settings.motion.turn * get_turn_direction(action)
        fields = {
            "episode_id": self.episode_id,
            "step": step_index,
            "action": action.name,
            "motion": Move(forward_m=forward_m, turn_left_deg=turn_left_deg),
            "forced_stop": is_last,
            "probabilities": {option.name: math.exp(logprobs[option]) for option in Action},
            "logprobs": logprobs,
            "coverage": round(frame.coverage, 3),
            "cropped_fraction": round(frame.cropped_fraction, 3),
            "frame_is_black": is_black,
            "frame_is_unchanged": is_unchanged,
            "timings": Timings(
                decode_ms=_compute_duration_ms(start_time, decode_end_time),
                policy_ms=_compute_duration_ms(decode_end_time, policy_end_time),
                record_ms=_compute_duration_ms(policy_end_time, time.perf_counter()),
            ),
        }
        return Answer.model_validate(fields)

    def record_override(self, step_index: int, action: Action) -> None:
        assert self.writer is not None
        with self._wrap_recording_errors():
            self.writer.add_override(step_index, action)

    def release_episode(self) -> None:
        self._episode = self._previous_rgb = None

    def _decode_frame(self, upload: bytes) -> FittedFrame:
        """Decodes and fits `upload`. The `PolicyEpisode` has no `hfov`, so it does not refit."""
        camera, hfov = self.settings.camera, self.request.hfov
        try:
            frame = frames.decode_upload(upload, hfov, camera, self.max_pixels)
            if self._previous_rgb is None:
                self.compiled_sizes.add_size(*frame.rgb.shape[1::-1])
                warn_if_cropped(frame, camera, hfov)
            else:
                validate_same_size(frame, self._previous_rgb.shape, "an episode")
        except InputError as error:
            raise RequestError("bad_frame", str(error)) from None
        return frame

    def _predict_action(self, frame: FittedFrame) -> StepResult:
        assert self._episode is not None
        try:
            with self.replica.use_device():
                return self.replica.step(self._episode, frame.rgb)
        except Exception as error:
            cause = str(error) if isinstance(error, AdaGeoError) else traceback.format_exc()
        # Released outside `except`, where the traceback would keep the device buffers allocated.
        self.release_episode()
        gc.collect()
        logger.error("episode %.8s: %s", self.episode_id, cause)
        raise RequestError("failed", "the policy failed; see the server's log")

    @contextlib.contextmanager
    def _wrap_recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            logger.error("cannot record episode %.8s: %s", self.episode_id, error)
            raise RequestError("recording_failed", f"cannot record: {error.strerror}") from None


def _compute_duration_ms(start_time: float, end_time: float) -> float:
    return round(1000 * (end_time - start_time), 2)
