"""The mapping between actions and the model's output tokens."""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from adageo_jax.core.actions import Action
from adageo_jax.core.errors import InputError

NO_LABEL = -1


class ActionCodec(Protocol):
    """Query tokens follow the prompt, so that one forward pass gives all logits of an answer.

    Answer position 0 is the prompt's last token, and position i is query token i.
    """

    action_horizon: ClassVar[int]  # the number of actions in an answer

    def get_query_token_ids(self) -> list[int]: ...

    def get_logit_indices(self) -> tuple[Int[np.ndarray, " logits"], Int[np.ndarray, " logits"]]:
        """The answer position and the token id of each logit that the other methods take."""

    def encode_actions(
        self, actions: Int[np.ndarray, "*batch horizon"]
    ) -> Int[np.ndarray, "*batch positions"]:
        """The label at each answer position, or `NO_LABEL`."""

    def compute_logprobs(
        self, logits: Float[Array, "*batch logits"]
    ) -> Float[Array, "*batch horizon 4"]: ...

    def select_actions(
        self, logits: Float[Array, "*batch logits"], rng_key: Array | None = None
    ) -> Int[Array, "*batch horizon"]:
        """Samples with `rng_key`, and otherwise decodes greedily, token by token."""

    def sum_action_probabilities(self, probabilities: Float[np.ndarray, " logits"]) -> float:
        """The total probability of all actions, given full-vocabulary token `probabilities`."""


@dataclasses.dataclass(frozen=True)
class SingleActionCodec:
    """The answer is one action's name. The query token is TURN, which both turns start with.

    The logits are those of the verbs STOP, MOVE and TURN, then of the sides _LEFT and _RIGHT.
    """

    action_horizon: ClassVar[int] = 1

    name_token_ids: tuple[tuple[int, ...], ...]  # for each action
    end_token_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        *_, left, right = self.name_token_ids
        are_pairs = all(self.name_token_ids) and left[:-1] == right[:-1] == left[:1]
        if not are_pairs or len(set(self.get_logit_indices()[1])) < 5:
            raise InputError("the tokenizer does not encode the turns as TURN plus one token each")

    @property
    def max_answer_length(self) -> int:
        return max(map(len, self.name_token_ids)) + len(self.end_token_ids)

    def get_answer_token_ids(self, action: int) -> list[int]:
        """Returns the complete answer's token ids, which are the window layout's labels."""
        return [*self.name_token_ids[action], *self.end_token_ids]

    def get_query_token_ids(self) -> list[int]:
        return [self.name_token_ids[Action.TURN_LEFT][0]]

    def get_logit_indices(self) -> tuple[Int[np.ndarray, " 5"], Int[np.ndarray, " 5"]]:
        stop, move, left, right = self.name_token_ids
        return np.array([0, 0, 0, 1, 1]), np.array([stop[0], move[0], left[0], left[1], right[1]])

    def encode_actions(self, actions: Int[np.ndarray, "*batch 1"]) -> Int[np.ndarray, "*batch 2"]:
        stop, move, turn, left, right = self.get_logit_indices()[1]
        labels = np.array([(stop, NO_LABEL), (move, NO_LABEL), (turn, left), (turn, right)])
        return np.where(actions == NO_LABEL, NO_LABEL, labels[actions[..., 0]])

    def compute_logprobs(self, logits: Float[Array, "*batch 5"]) -> Float[Array, "*batch 1 4"]:
        verb, side = jax.nn.log_softmax(logits[..., :3]), jax.nn.log_softmax(logits[..., 3:])
        return jnp.concatenate([verb[..., :2], verb[..., 2:] + side], axis=-1)[..., None, :]

    def select_actions(
        self, logits: Float[Array, "*batch 5"], rng_key: Array | None = None
    ) -> Int[Array, "*batch 1"]:
        """Greedy decoding may differ from the log-prob argmax: both turns share TURN's mass."""
        if rng_key is not None:
            return jax.random.categorical(rng_key, self.compute_logprobs(logits))
        verb, side = logits[..., :3].argmax(-1), logits[..., 3:].argmax(-1)
        return (verb + side * (verb == Action.TURN_LEFT))[..., None]

    def sum_action_probabilities(self, probabilities: Float[np.ndarray, " 5"]) -> float:
        stop, move, turn, left, right = probabilities
        return float(stop + move + turn * (left + right))
