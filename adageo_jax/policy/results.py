from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adageo_jax.core.actions import LOW_ACTION_PROBABILITY, Action


class StepResult(NamedTuple):
    action: Action
    logprobs: Float[np.ndarray, " 4"]  # in the order of `Action`


class ActionProbabilityMass(NamedTuple):
    """Detects a model that prefers non-action tokens, which the four-way softmax would hide."""

    total: float  # the full-vocabulary probability that the answer is an action
    likeliest: str  # the text of the most probable first token

    @property
    def is_low(self) -> bool:
        return self.total < LOW_ACTION_PROBABILITY

    def __str__(self) -> str:
        summary = f"the action tokens get {self.total:.1%} of the model's probability"
        if not self.is_low:
            return summary
        return (
            f"{summary}, and its likeliest token is {self.likeliest!r}. A trained policy gives "
            "them nearly all, so these weights are not trained to navigate, or not with this "
            "tokenizer and prompt"
        )
