"""Runs steps from the host: stores a batch's state and builds each step's inputs."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, UInt8

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import RunError
from adageo_jax.core.plugins import Plugin
from adageo_jax.memory.inspection import fetch_slot_metadata
from adageo_jax.memory.rule import Rule, wrap_plugin_errors
from adageo_jax.policy.engine import Engine
from adageo_jax.policy.frame_history import FrameHistory
from adageo_jax.policy.results import StepResult
from adageo_jax.policy.slots import expand_layer_cache, initialize_state, prefill_slot, reset_slot
from adageo_jax.policy.state import StepConfig, StepInputs
from adageo_jax.policy.step import compute_action_logits, prepare_next_step
from adageo_jax.sequence.prompt import TokenizedInstruction
from adageo_jax.sequence.tokens import EncodedFrame, TextChunk


class BatchRunner:
    """Runs steps on validated inputs. After an exception, `state` is undefined."""

    def __init__(
        self, engine: Engine, config: StepConfig, instructions: Sequence[TokenizedInstruction]
    ) -> None:
        self.engine, self.config = engine, config
        self._is_custom_rule = isinstance(config.settings.memory.kind, Plugin)
        self.step_counts = [0] * len(instructions)
        self.history = FrameHistory(len(instructions))
        self._instructions = list(instructions)
        self._suffix: list[TextChunk] | None = None  # embedded at the first step after a reset
        self.state = initialize_state(config, len(instructions))
        self._initial_structure: object = jax.tree.structure(self.state)
        for slot_index, instruction in enumerate(instructions):
            self._prefill_slot(slot_index, instruction)
        # The previous step's `signals_finite`, and the slot indices for which it is valid.
        self._unchecked_signals: tuple[dict[str, Any], list[int]] = {}, []
        self._errors: dict[int, RunError] = {}  # by slot index, until the slot is reset

    def reset_slot(self, slot_index: int, instruction: TokenizedInstruction) -> None:
        self.state = reset_slot(self.state, np.int32(slot_index), self.config)
        self._prefill_slot(slot_index, instruction)
        self.step_counts[slot_index], self.history.frames[slot_index] = 0, []
        signals_finite, slot_indices = self._unchecked_signals
        self._unchecked_signals = signals_finite, [i for i in slot_indices if i != slot_index]
        self._errors.pop(slot_index, None)

    def run_step(
        self,
        frames: UInt8[np.ndarray, "batch height width 3"],
        active_mask: Bool[np.ndarray, " batch"],
    ) -> list[StepResult | RunError | None]:
        """Returns once the actions are ready, while the device prepares the next step.

        A slot with non-finite logits or signals gets an error, and the others are unaffected.
        """
        params, config = self.engine.params, self.config
        active_slots = np.flatnonzero(active_mask).tolist()
        with wrap_plugin_errors(config.settings.memory):
            self._expand_geometry_cache()
            observes = self._get_observes(active_slots)
        if self._suffix is None:
            self._suffix = self.engine.embed_suffixes(self._instructions)
        is_batched = len(frames) > 1
        inputs = StepInputs(frames, self._suffix, active_mask if is_batched else None, observes)

        # Runs the two stages of `step.run_step`, and gathers the history during the first.
        with self.engine.dispatch_lock:
            state, output, geometry = compute_action_logits(params, self.state, inputs, config)
            decision = output.actions, output.logprobs, output.logits
            jax.copy_to_host_async(decision)
            if config.layout.uses_history:
                self.history.append_async(output.frame, active_slots)
            for slot_index in active_slots:
                self.step_counts[slot_index] += 1
            inputs = inputs._replace(history=self._gather_history(active_slots))
            self.state, signals_finite = prepare_next_step(params, state, inputs, geometry, config)

        if self._is_custom_rule and is_batched:
            self._validate_rule_state()
        self._check_signals()  # deferred by one step, so that actions do not wait for signals
        self._unchecked_signals = signals_finite, [i for i in active_slots if observes[i]]
        self.history.finish_append()
        actions, logprobs, logits = map(np.asarray, decision)
        for index in np.flatnonzero(active_mask & ~np.isfinite(logits).all(axis=1)).tolist():
            problem = f"the model gave non-finite logits {logits[index]}"
            self._errors.setdefault(index, RunError(f"{problem}; its weights may be damaged"))
        results: list[StepResult | RunError | None] = [None] * len(frames)
        for index in active_slots:
            result = StepResult(Action(int(actions[index, 0])), logprobs[index, 0].copy())
            results[index] = self._errors.get(index, result)
        return results

    def fork(self) -> "BatchRunner":
        clone = copy.copy(self)
        clone.state = jax.device_put(self.state, may_alias=False)
        clone.step_counts, clone.history = list(self.step_counts), self.history.copy()
        clone._instructions, clone._errors = list(self._instructions), dict(self._errors)
        return clone

    def _prefill_slot(self, slot_index: int, instruction: TokenizedInstruction) -> None:
        params, prompt = self.engine.params, self.engine.create_prompt_inputs(instruction)
        self.state = prefill_slot(params, self.state, prompt, np.int32(slot_index), self.config)
        self._instructions[slot_index], self._suffix = instruction, None

    def _get_observes(self, active_slots: list[int]) -> list[bool]:
        """Inactive slots copy an active slot's flag, which avoids a second eviction pass."""
        rule = self.config.rule
        by_slot = {i: bool(rule and rule.observes(self.step_counts[i])) for i in active_slots}
        return [by_slot.get(i, by_slot[active_slots[0]]) for i in range(len(self.step_counts))]

    def _gather_history(self, active_slots: list[int]) -> list[EncodedFrame]:
        """All slots prefill as many frames as the one with the most uncached frames."""
        layout, max_steps = self.config.layout, self.config.settings.max_steps
        next_steps = (self.step_counts[i] for i in active_slots if self.step_counts[i] < max_steps)
        if not (frame_count := max(map(layout.count_uncached_frames, next_steps), default=0)):
            return []
        indices = [layout.select_history_frames(step, frame_count) for step in self.step_counts]
        return self.history.gather_frames(indices)

    def _expand_geometry_cache(self) -> None:
        """Includes inactive slots, since they also write a frame past their valid rows."""
        rule, cache = self.config.rule, self.state.geometry_cache
        if rule is None or cache is None or not self.config.has_growing_cache:
            return
        steps = [min(step, rule.max_frames - 1) for step in self.step_counts]
        if type(rule).rows_needed is Rule.rows_needed:  # the default needs no device sync
            capacities = [rule.capacities(step) for step in set(steps)]
        else:
            slots = (fetch_slot_metadata(cache, i, self._is_custom_rule) for i in range(len(steps)))
            capacities = list(map(rule.rows_needed, slots, steps))
        layers = list(cache.layers)
        self.state = self.state._replace(geometry_cache=cache._replace(layers=()))
        cache = cache._replace(layers=())  # so that each layer is freed as soon as it has grown
        for index, capacity in enumerate(np.max(capacities, axis=0).tolist()):
            if capacity > layers[index].tokens.ids.shape[1]:
                layers[index] = expand_layer_cache(layers[index], capacity)
        self.state = self.state._replace(geometry_cache=cache._replace(layers=tuple(layers)))

    def _validate_rule_state(self) -> None:
        """Rejects new state arrays, since an inactive slot has no previous value to restore."""
        if self._initial_structure != jax.tree.structure(self.state):
            raise RunError(
                f"the rule ({self.config.settings.memory.kind}) changed the structure of its notes "
                "in a step; for a batch, it must create them in `first_notes` or `empty_memory`"
            )

    def _check_signals(self) -> None:
        signals_finite, slot_indices = self._unchecked_signals
        masks = {name: np.asarray(mask) for name, mask in signals_finite.items()}
        is_custom = self.config.settings.memory.plugins
        cause = "check the plug-in" if is_custom else "VGGT's weights may be damaged"
        for index in slot_indices:
            if names := ", ".join(name for name, mask in masks.items() if not mask[index]):
                error = RunError(f"the memory's signals are non-finite ({names}); {cause}")
                self._errors.setdefault(index, error)
