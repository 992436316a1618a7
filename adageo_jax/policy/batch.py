"""The public API for batched episodes, with input validation."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from adageo_jax.core.errors import InputError, RunError
from adageo_jax.data import camera_fit
from adageo_jax.memory import inspection
from adageo_jax.policy import images
from adageo_jax.policy.engine import Engine, get_instruction_length, use_device_context
from adageo_jax.policy.memory_usage import validate_batch_size, validate_fork_size
from adageo_jax.policy.results import ActionProbabilityMass, StepResult
from adageo_jax.policy.runner import BatchRunner
from adageo_jax.sequence.prompt import TokenizedInstruction


class PolicyBatch:
    """One episode per slot. Not thread-safe. Dropping the last reference frees device memory."""

    def __init__(
        self,
        engine: Engine,
        instructions: Sequence[str],
        hfov: float | None = None,
        max_instruction_length: int | None = None,
    ) -> None:
        if isinstance(instructions, str) or not _is_sequence(instructions):
            raise InputError(f"instructions must be a list, not {type(instructions).__name__}")
        if not len(instructions):
            raise InputError("instructions is empty; a batch needs at least one")
        self._hfovs = [camera_fit.validate_hfov(hfov)] * len(instructions)
        self._engine, self._max_instruction_length = engine, max_instruction_length
        if len(self) > 1:
            with use_device_context():
                validate_batch_size(engine.create_config(None, max_instruction_length), len(self))
        self._instructions = []
        for slot_index, text in enumerate(instructions):
            with self._wrap_input_errors("instructions", slot_index):
                self._instructions.append(self._tokenize_instruction(text))
        self._runner: BatchRunner | None = None  # created at the first step, for its frame size
        self._frame_shape: tuple[int, ...] | None = None
        self._has_failed = False

    def __len__(self) -> int:
        return len(self._hfovs)

    @property
    def steps(self) -> list[int]:
        """The number of completed steps in each slot."""
        return list(self._runner.step_counts) if self._runner else [0] * len(self)

    def step(self, frames: Sequence[Any]) -> list[StepResult | None]:
        """Returns each slot's action. A slot whose frame is None does not advance, and gets None.

        A rejected frame advances no episode.
        """
        results = []
        for result in self.try_step(frames):
            if isinstance(result, RunError):
                self._has_failed = True
                raise result
            results.append(result)
        return results

    def try_step(self, frames: Sequence[Any]) -> Sequence[StepResult | RunError | None]:
        """As `step`, but a slot with non-finite values gets an error until it is reset."""
        self._require_no_failure()
        fitted_frames, frame_shape = self._fit_frames(frames)
        if not fitted_frames:
            return [None] * len(self)
        trained_camera, step_counts, rgbs = self._engine.metadata.settings.camera, self.steps, {}
        for index, frame in fitted_frames.items():
            rgbs[index] = images.clamp_image_size(frame.rgb, trained_camera)
            if not step_counts[index]:
                camera_fit.warn_if_cropped(frame, self._engine.settings.camera, self._hfovs[index])
        blank_frame = np.zeros_like(next(iter(rgbs.values())))
        pixels = np.stack([rgbs.get(index, blank_frame) for index in range(len(self))])
        if self._runner is None:
            self._runner = self._create_runner(frame_shape, pixels.shape)
            self._frame_shape = frame_shape
        with self._use_donated_state():
            return self._runner.run_step(pixels, np.array([rgb is not None for rgb in frames]))

    def reset(self, slot_index: int, instruction: str, hfov: float | None = None) -> None:
        """Starts a new episode in one slot. With `hfov=None`, the slot keeps its `hfov`."""
        self._require_no_failure()
        slot_index, hfov = self._validate_slot_index(slot_index), camera_fit.validate_hfov(hfov)
        self._instructions[slot_index] = self._tokenize_instruction(instruction)
        self._hfovs[slot_index] = hfov or self._hfovs[slot_index]
        if len(self) == 1:
            self._runner = None
        elif self._runner:
            with self._use_donated_state(), self._engine.dispatch_lock:
                self._runner.reset_slot(slot_index, self._instructions[slot_index])

    def fork(self) -> "PolicyBatch":
        self._require_no_failure()
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone._instructions, clone._hfovs = list(self._instructions), list(self._hfovs)
        if self._runner:
            with use_device_context():
                validate_fork_size(self._runner.state)
                clone._runner = self._runner.fork()
        return clone

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "PolicyBatch":
        return self.fork()

    def action_share(self, slot_index: int) -> ActionProbabilityMass:
        """The last step's action probability mass. The full output-head matmul takes seconds."""
        runner = self._require_step(slot_index)
        with use_device_context():
            return self._engine.compute_action_mass(runner.state.answer_hidden, slot_index)

    def kept_tokens(self, slot_index: int) -> list[Int[np.ndarray, "*heads retained"]]:
        """Each VGGT layer's cache, as sorted ids: frame * tokens per frame + index in the frame."""
        if geometry := self._get_geometry(slot_index):
            return inspection.fetch_retained_ids(geometry[0], slot_index)
        config = self._engine.metadata.model.geometry
        return [np.zeros(0, np.int32)] * (config.vggt.aggregator.depth if config else 0)

    def kept_shares(self, slot_index: int) -> Float[np.ndarray, "frames rows columns"] | None:
        """The fraction of each image token that is in the geometry cache. None with no cache."""
        if not (geometry := self._get_geometry(slot_index)):
            return None
        retained_ids, step_count = self.kept_tokens(slot_index), self.steps[slot_index]
        return inspection.compute_retained_fractions(retained_ids, step_count, geometry[1])

    def signals(self, slot_index: int) -> dict[str, np.ndarray]:
        """The retention rule's signals for the tokens of each frame."""
        self._require_step(slot_index)
        if not (geometry := self._get_geometry(slot_index)):
            raise InputError("this checkpoint has no fusion, and so no memory and no signals")
        return inspection.fetch_signals(geometry[0], slot_index, geometry[1])

    def cache_bytes(self, slot_index: int) -> int:
        """The maximum size of the retained keys and values after any step."""
        geometry = self._get_geometry(slot_index)
        return inspection.fetch_peak_bytes(geometry[0], slot_index) if geometry else 0

    def _tokenize_instruction(self, text: str) -> TokenizedInstruction:
        instruction = self._engine.prompt.tokenize_instruction(text)
        limit = self._max_instruction_length
        if limit and (length := get_instruction_length(instruction)) > limit:
            raise InputError(f"the instruction needs {length} rows; max_instruction_length={limit}")
        return instruction

    def _fit_frames(self, frames: Any) -> tuple[dict[int, camera_fit.FittedFrame], Any]:
        """The validated and fitted frames of the active slots, and their common shape."""
        if not _is_sequence(frames) or len(frames) != len(self):
            actual = f"has {len(frames)}" if _is_sequence(frames) else f"is {type(frames).__name__}"
            raise InputError(f"frames must be a list with {len(self)} entries, but {actual}")
        fitted_frames, shape = {}, self._frame_shape
        scope = "a batch" if len(self) > 1 else "an episode"
        camera, max_steps = self._engine.settings.camera, self._engine.settings.max_steps
        for slot_index, (rgb, step_count) in enumerate(zip(frames, self.steps, strict=True)):
            if rgb is None:
                continue
            with self._wrap_input_errors("frames", slot_index):
                hfov = self._hfovs[slot_index]
                frame = camera_fit.fit_frame(images.validate_frame(rgb), camera, hfov)
                if step_count >= max_steps:
                    raise InputError(
                        f"the episode has had its max_steps={max_steps} steps; start another"
                    )
                shape = shape or frame.rgb.shape
                camera_fit.validate_same_size(frame, shape, scope)
                fitted_frames[slot_index] = frame
        return fitted_frames, shape

    def _create_runner(
        self, frame_shape: tuple[int, ...], batch_shape: tuple[int, ...]
    ) -> BatchRunner:
        engine = self._engine
        with use_device_context():
            config = engine.create_config(frame_shape, self._max_instruction_length)
            if len(self) > 1:  # the frame size or the free memory may have changed since init
                validate_batch_size(config, len(self))
            engine.compile_steps(config, batch_shape)
            with engine.dispatch_lock:
                return BatchRunner(engine, config, self._instructions)

    def _get_geometry(self, slot_index: int) -> tuple[Any, Any] | None:
        """The batch's geometry cache and its rule, if the slot has had a step."""
        if not (runner := self._get_runner(slot_index)):
            return None
        cache = runner.state.geometry_cache
        return cache and (cache, runner.config.rule)

    def _get_runner(self, slot_index: int) -> BatchRunner | None:
        """Returns the runner, or None if the slot has completed no step."""
        self._require_no_failure()
        return self._runner if self.steps[self._validate_slot_index(slot_index)] else None

    def _validate_slot_index(self, slot_index: Any) -> int:
        if not hasattr(slot_index, "__index__") or not 0 <= slot_index < len(self):
            raise InputError(f"slot_index must be from 0 to {len(self) - 1}, not {slot_index!r}")
        return operator.index(slot_index)

    def _require_step(self, slot_index: int) -> BatchRunner:
        if not (runner := self._get_runner(slot_index)):
            raise InputError("the episode has had no step yet")
        return runner

    def _require_no_failure(self) -> None:
        if self._has_failed:
            scope = "batch" if len(self) > 1 else "episode"
            raise RunError(f"an earlier step of this {scope} failed; start another")

    @contextlib.contextmanager
    def _use_donated_state(self) -> Iterator[None]:
        """The state is donated, so an exception cannot be rolled back."""
        self._has_failed = True
        with use_device_context():
            yield
        self._has_failed = False

    @contextlib.contextmanager
    def _wrap_input_errors(self, parameter: str, slot_index: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if len(self) == 1:
                raise
            raise InputError(f"{parameter}[{slot_index}]: {error}") from None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
