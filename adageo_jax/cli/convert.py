"""`adageo convert`: convert PyTorch checkpoints to an adageo-jax checkpoint."""

import argparse
import logging
import re
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.converters.arguments import locate_sources

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, "DIR_OR_HUB_ID"
    add("--policy", required=True, metavar=source, help="AdaGeoVLN, or plain Qwen3.5")
    add("--vggt", metavar=source, help="such as facebook/VGGT-1B; not needed without fusion")
    add_shared_arguments(parser, "out", help="a new directory for the checkpoint")
    help_text = "for plain Qwen3.5, the untrained branches to add, or `none` "
    help_text += "(default with --vggt: 11:0,17:1,23:2)"
    add("--fusion", type=_parse_fusion_pairs, metavar="LEVEL:LAYER,...", help=help_text)
    help_text = "skip an unknown tensor; accepts * wildcards and may be repeated"
    add("--skip-tensor", action="append", default=[], metavar="NAME", help=help_text)
    add_config_arguments(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    overrides = parse_config_overrides(args)
    policy, vggt = locate_sources(args.policy, args.vggt, args.out, overrides, args.fusion)

    import jax

    from adageo_jax.converters.convert import convert_checkpoint

    jax.config.update("jax_platforms", "cpu")  # allocates no GPU memory
    plan, settings = convert_checkpoint(
        policy, vggt, args.out, overrides, args.fusion, args.skip_tensor
    )
    logger.info("settings: %s", settings)
    branches = plan.config.geometry.fusion if plan.config.geometry else ()
    return {
        "out": str(args.out),
        "tensors": len(plan.weights),
        "skipped": {rule: len(names) for rule, names in plan.skipped.items()},
        "fusion": [[branch.level, branch.layer] for branch in branches],
        "untrained_fusion": bool(branches) and plan.fusion_is_new,
        "settings": settings.model_dump(),
    }


def format_result(result: dict[str, Any]) -> str:
    pairs = ",".join(f"{level}:{layer}" for level, layer in result["fusion"]) or "none"
    suffix = ", untrained" if result["untrained_fusion"] else ""
    lines = ["Converted {tensors} tensors into {out}".format_map(result)]
    lines += [f"  skipped {count}: {rule}" for rule, count in result["skipped"].items()]
    return "\n".join([*lines, f"Fusion (VGGT level:decoder layer): {pairs}{suffix}"])


def _parse_fusion_pairs(text: str) -> list[tuple[int, int]]:
    if text == "none":
        return []
    if not re.fullmatch(r"\d+:\d+(, *\d+:\d+)*", text):
        raise argparse.ArgumentTypeError(f"expected pairs such as 11:0,17:1 or none, not {text!r}")
    return [(int(level), int(layer)) for level, layer in re.findall(r"(\d+):(\d+)", text)]
