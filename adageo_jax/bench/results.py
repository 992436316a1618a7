"""Compares and formats the metrics of this package and of the baseline."""

from collections.abc import Iterator
from typing import Any

Metrics = dict[str, Any]


def compare_results(ours: Metrics | None, baseline: Metrics | None) -> Metrics:
    def compute_speedup(metrics: Metrics) -> float | None:
        is_comparable = ours and baseline and ours["platform"] == baseline["platform"]
        return baseline["mean_ms"] / metrics["mean_ms"] if baseline and is_comparable else None

    result = {
        "ours_ms": ours and ours["mean_ms"],
        "baseline_ms": baseline and baseline["mean_ms"],
        "speedup": ours and compute_speedup(ours),
    }
    if ours and "action_ms" in ours:
        result["ours_action_ms"] = ours["action_ms"]
    if ours and "three_instructions" in ours:
        result["speedup_three_instructions"] = compute_speedup(ours["three_instructions"])
    return result | {"ours": ours, "baseline": baseline}


def format_result(result: dict[str, Any]) -> str:
    unit = "sample" if result["job"] == "train" else "step"
    lines = [
        "{job}, {size}: {decoder_layers} decoder layers of width {decoder_width}, "
        "a prompt of {prompt_tokens:,} tokens".format_map(result)
    ]
    for name in ("ours", "baseline"):
        if metrics := result[name]:
            lines += ["", f"{name}, on {metrics['device']} in {metrics['dtype']}"]
            lines += [f"  {label:<26}{text}" for label, text in _format_rows(metrics, unit)]
    if result["speedup"]:
        lines += ["", "Ours is {speedup:.2f} times as fast".format_map(result)]
    if speedup := result.get("speedup_three_instructions"):
        lines[-1] += f", and {speedup:.2f} times with three instructions a window"
    return "\n".join(lines)


def _format_rows(metrics: Metrics, unit: str) -> Iterator[tuple[str, str]]:
    rate_template = "{mean_ms:,.1f} ms, or {per_second:.3g} a second"
    yield f"mean {unit}", rate_template.format_map(metrics)
    for stage, ms in metrics.get("stages_ms", {}).items():
        yield f"  {stage}", f"{ms:,.1f} ms"
    if action_ms := metrics.get("action_ms"):
        yield "mean time to the action", f"{action_ms:,.1f} ms"
    if shared_metrics := metrics.get("three_instructions"):
        yield "with three instructions", rate_template.format_map(shared_metrics)
    compute_template = "{tflop:.3g} TFLOP, at {ceiling_share:.0%} of {ceiling_tflops:.3g} TFLOP/s"
    compilation_template = "{compilation[seconds]:.1f} s, with the cache {compilation[cache]}"
    formats = {
        "median_ms": ("median, p95", "{median_ms:,.1f} ms, {p95_ms:,.1f} ms"),
        "tflop": ("compute", compute_template),
        "simulator": ("rollouts", "{steps} steps, {in_flight} at a time; {simulator} simulator"),
        "compilation": ("first action" if unit == "step" else "compiling", compilation_template),
        "compiled_while_timed": ("compiled while timed", "{compiled_while_timed} executables"),
        "peak_mib": ("peak memory", "{peak_mib:,} MiB"),
    }
    for key, (label, template) in formats.items():
        if metrics.get(key):
            yield label, template.format_map(metrics)
    yield from metrics["kernels"].items()
