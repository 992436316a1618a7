"""`adageo rxr ground`: the text and view masks at each viewpoint of a pose trace."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from adageo_jax.cli.rxr import shared
from adageo_jax.core.errors import InputError
from adageo_jax.core.progress import track_progress
from adageo_jax.rxr.files import read_json_records, write_arrays

if TYPE_CHECKING:
    from adageo_jax.rxr.annotations import Guide, TimedWord


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_annotations_argument(parser)
    add = parser.add_argument
    add("--instruction-id", metavar="ID", help="required if the file has several instructions")
    file_options: dict[str, Any] = {"type": shared.parse_existing_file, "metavar": "FILE"}
    add("--trace", required=True, help="a guide's or a follower's pose trace", **file_options)
    add("--recognised", help="timed words from speech recognition, for alignment", **file_options)
    add("--tokens", help="text features, for a text mask over subword tokens", **file_options)
    add("--out", type=shared.parse_output_path, metavar="FILE", help="a new .npz file of masks")
    shared.add_plot_argument(parser)


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    from adageo_jax.rxr import grounding
    from adageo_jax.rxr.alignment import assign_token_times
    from adageo_jax.rxr.features import read_tokens
    from adageo_jax.rxr.traces import read_trace

    guide, trace = _find_guide(args.annotations, args.instruction_id), read_trace(args.trace)
    path, words = grounding.get_trace_path(trace, guide), _read_timed_words(guide, args.recognised)
    masks = grounding.compute_panorama_masks(trace, path)
    weights = grounding.compute_view_weights(masks)
    arrays = {"path": np.array(path), "image_mask": masks, "feature_weights": weights}
    captions = [""] * len(path)
    if words or args.tokens:
        counts = grounding.compute_text_mask(trace, path, words).sum(axis=1)
        spans = itertools.pairwise([0, *counts])
        captions = [" ".join(word.word for word in words[start:end]) for start, end in spans]
        tokens = assign_token_times(read_tokens(args.tokens), words) if args.tokens else words
        arrays["tokens"] = np.array([token.word for token in tokens])
        arrays["text_mask"] = grounding.compute_text_mask(trace, path, tokens)
    if args.plot:
        from adageo_jax.rxr.plots import plot_grounding

        plot_grounding(args.plot, masks, weights, captions)
    if args.out:
        write_arrays(args.out, arrays)
    steps = []
    for name, mask, row, caption in zip(path, masks, weights, captions, strict=True):
        coverage = {"seen": 100 * mask.mean(), "views": int((row > 0).sum())}
        steps.append({"viewpoint": name, **coverage, "said": caption})
    return {"steps": steps, "timed_instruction": [word.model_dump() for word in words]}


def format_result(result: dict[str, Any]) -> str:
    line = "{viewpoint}  {seen:3.0f}% of the panorama, in {views:2} views  {said}"
    lines = [line.format_map(step).rstrip() for step in result["steps"]]
    if not result["timed_instruction"]:
        lines.append("There is no text mask: the words have no timestamps. See --recognised.")
    return "\n".join(lines)


def _find_guide(path: Path, instruction_id: str | None) -> "Guide":
    from adageo_jax.rxr.annotations import iterate_guides

    if instruction_id is None:
        first_guide, *other_guides = itertools.islice(iterate_guides(path), 2)
        if other_guides:
            raise InputError(f"{path} has several instructions; choose one with --instruction-id")
        return first_guide
    for guide in track_progress(iterate_guides(path), f"searching {path.name}", "instruction"):
        # Trace file names pad the id with zeros.
        if guide.instruction_id.lstrip("0") == instruction_id.lstrip("0"):
            return guide
    raise InputError(f"{path} has no instruction {instruction_id}")


def _read_timed_words(guide: "Guide", transcript_path: Path | None) -> list["TimedWord"]:
    from adageo_jax.rxr.alignment import align_words
    from adageo_jax.rxr.annotations import TimedWord

    if transcript_path is None:
        return list(guide.timed_instruction)
    records = read_json_records(transcript_path)
    recognised_words = [TimedWord.parse(values, location) for location, values in records]
    return align_words(guide.instruction.split(), recognised_words)
