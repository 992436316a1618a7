"""Counts the FLOPs of the matmuls, convolutions and attention calls of a traced function.

Includes padding and recomputation. XLA's cost analysis needs a device and counts a loop body once.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

Shape = tuple[int, ...]


def _count_attention_flops(_: Any, queries: Shape, keys: Shape, *__: Any) -> int:
    return 4 * math.prod(queries) * keys[-3]


def _count_delta_rule_flops(_: Any, matrices: Shape, __: Any, state: Shape) -> int:
    """Counts the FLOPs of both the solve kernel and the scan kernel."""
    (value_width, key_width), chunk_size = state[-2:], matrices[-1]
    solve_flops = chunk_size * (2 * key_width + 10 * chunk_size)
    scan_flops = 3 * value_width * (key_width + chunk_size)
    return 2 * math.prod(matrices[:-3]) * chunk_size * (solve_flops + scan_flops)


# Mosaic kernels have run-time loop bounds, so their FLOPs are computed from operand shapes.
_MOSAIC_KERNELS: dict[str, Callable[..., int]] = {
    "mosaic_attention": _count_attention_flops,
    "mosaic_delta_rule_solve": lambda *_: 0,
    "mosaic_delta_rule_scan": _count_delta_rule_flops,
}


def count_flops(traced: Any) -> int:
    """Sums over all devices, excluding dead code. `traced` is from `jax.jit(f).trace`."""
    jaxpr = traced.jaxpr.jaxpr
    return _count_jaxpr_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count_jaxpr_flops(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    shapes: list[Any] = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    output_size = sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return 2 * output_size * math.prod(shapes[0][axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        channel_count = shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * output_size * math.prod(shapes[1]) // channel_count
    if name == "triangular_solve":
        return output_size * shapes[0][-1]
    if name.startswith("dot_product_attention"):
        matmul_count = 5 if "bwd" in name else 2  # the backward pass recomputes the scores
        unmasked_flops = 2 * matmul_count * math.prod(shapes[0]) * shapes[1][-3]
        return unmasked_flops // 2 if "CAUSAL" in params["mask_type"].name else unmasked_flops

    if count_kernel_flops := _MOSAIC_KERNELS.get(params.get("name", "")):
        return count_kernel_flops(*shapes)

    inner_flops = [_count_jaxpr_flops(jaxpr) for jaxpr in jaxprs_in_params(params)]
    if not any(inner_flops):
        return 0
    if name == "scan":
        return params["length"] * sum(inner_flops)
    if name == "shard_map":
        return params["mesh"].size * sum(inner_flops)
    if name == "pallas_call":
        return math.prod(params["grid_mapping"].grid) * sum(inner_flops)
    if name == "while":
        scope_name = str(equation.source_info.name_stack)
        [iteration_count] = re.findall(r"max_iterations=(\d+)", scope_name)
        return int(iteration_count) * sum(inner_flops)
    return max(inner_flops)  # a conditional counts as its most expensive branch
