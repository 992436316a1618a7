import math

import numpy as np

from adageo_jax.core.errors import InputError

# GHOST's published fractions for VGGT-1B. A layer that changes its input more gets more slots.
# fmt: off
VGGT_1B_FRACTIONS = (
    0.03441585227847099, 0.0348081961274147, 0.034638695418834686, 0.03488298878073692,
    0.03468654677271843, 0.03577135130763054, 0.0348939523100853, 0.03506952524185181,
    0.03480412811040878, 0.03672276437282562, 0.03897875174880028, 0.05252206698060036,
    0.04986638203263283, 0.05403154715895653, 0.07178615778684616, 0.04565231874585152,
    0.042242057621479034, 0.0429021418094635, 0.03728770464658737, 0.04077663645148277,
    0.03832925483584404, 0.04431847110390663, 0.038476359099149704, 0.052136123180389404,
)
# fmt: on


def compute_layer_budgets(total: int, layer_count: int) -> list[int]:
    """Budgets are truncated in float32, as in GHOST. Other model depths get equal budgets."""
    if layer_count != len(VGGT_1B_FRACTIONS):
        return [total // layer_count] * layer_count
    return (np.array(VGGT_1B_FRACTIONS, np.float32) * np.float32(total)).astype(int).tolist()


def validate_budget(total: int, layer_count: int, token_count: int, purpose: str) -> None:
    if (min_budget := min(compute_layer_budgets(total, layer_count))) < token_count:
        minimum = math.ceil(token_count * 1e6 / min(compute_layer_budgets(10**6, layer_count)))
        raise InputError(
            f"memory.budget={total} is too small for {purpose}: it leaves a "
            f"layer {min_budget} slots for {token_count} tokens; use at least {minimum}"
        )
