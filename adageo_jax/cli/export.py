"""`adageo export`: write a checkpoint in the authors' PyTorch layout."""

import argparse
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments
from adageo_jax.converters.arguments import open_exportable_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "checkpoint", required=True, help="a checkpoint or a training run")
    add_shared_arguments(parser, "out", help="a new directory for policy/ and vggt/")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    checkpoint = open_exportable_checkpoint(args.checkpoint, args.out)

    import jax

    from adageo_jax.converters.export import export_checkpoint

    jax.config.update("jax_platforms", "cpu")  # allocates no GPU memory
    return {"out": str(args.out), "tensors": export_checkpoint(str(checkpoint.directory), args.out)}


def format_result(result: dict[str, Any]) -> str:
    counts = {Path(result["out"], name): count for name, count in result["tensors"].items()}
    return "\n".join(f"Exported {count} tensors into {path}" for path, count in counts.items())
