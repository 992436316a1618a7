"""Plots of a dataset's distributions, and of one instruction's grounding."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import write_file_atomically
from adageo_jax.rxr import views
from adageo_jax.rxr.corpus import RouteStatistics
from adageo_jax.rxr.grounding import PanoramaMasks

MAX_STEPS = 200  # rows in one plot
_BIN_COUNT = 30


def plot_routes(
    path: Path,
    statistics: Mapping[str, RouteStatistics],
    word_counts: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Plots route histograms for each key of `statistics`, and `word_counts` if given."""
    histograms: dict[str, Mapping[str, Sequence[float]]] = {
        **({"Words in an instruction": word_counts} if word_counts else {}),
        "Length of a route (m)": {name: entry.lengths for name, entry in statistics.items()},
        "Edges of a route": {name: entry.edge_counts for name, entry in statistics.items()},
    }
    figure = Figure((3.4 * (len(histograms) + 1), 3), layout="constrained")
    *panels, coverage = figure.subplots(1, len(histograms) + 1)
    for axes, (label, series) in zip(panels, histograms.items(), strict=True):
        maximum = max(max(values, default=0) for values in series.values())
        bin_width = maximum // _BIN_COUNT + 1
        for values in series.values():
            counts, bins = np.histogram(values, np.arange(-0.5, maximum + bin_width, bin_width))
            axes.stairs(100 * counts / max(1, len(values)), bins)
        axes.set(xlabel=label, ylabel="%")
    lines = []
    for entry in statistics.values():
        visit_counts = entry.visit_counts.values()
        ratios = [ratio for counts in visit_counts for ratio in counts / counts.mean()]
        lines += coverage.plot(np.linspace(0, 100, len(ratios)), sorted(ratios, reverse=True))
    coverage.axhline(1, color="grey", linestyle=":")
    coverage.set(xlabel="Viewpoints, busiest first (%)", ylabel="Visits / the building's mean")
    for text in coverage.legend(lines, list(statistics)).get_texts():
        text.set_parse_math(False)
    _save_figure(figure, path)


def plot_grounding(
    path: Path,
    masks: PanoramaMasks,
    weights: Float[np.ndarray, "steps 36"],
    captions: Sequence[str],
) -> None:
    if len(masks) > MAX_STEPS:
        raise InputError(f"cannot plot {len(masks)} steps; the limit is {MAX_STEPS}")
    figure = Figure((10, 0.5 + 1.6 * len(masks)), layout="constrained")
    grid = figure.subplots(len(masks), 3, squeeze=False, width_ratios=(1, 1, 1.2))
    for step, (mask_axes, weight_axes, caption_axes) in enumerate(grid):
        style = {"cmap": "Blues", "vmin": 0, "vmax": 1.3}
        mask_axes.imshow(masks[step], extent=(-180, 180, -90, 90), **style)
        rows = weights[step].reshape(-1, views.COLUMN_COUNT)
        rows = np.roll(rows, views.COLUMN_COUNT // 2, axis=1)
        weight_axes.imshow(rows, origin="lower", extent=(-195, 165, -45, 45), **style)
        mask_axes.set(ylabel=f"Step {step + 1}", xticks=range(-180, 181, 90), yticks=(-45, 0, 45))
        weight_axes.set(xticks=range(-180, 180, 90), yticks=(-30, 0, 30))
        caption_axes.text(0, 0.5, textwrap.fill(captions[step], 48), va="center", parse_math=False)
        caption_axes.set_axis_off()
    for axes, title in zip(grid[0], ("Seen (degrees)", "The 36 views", "Said"), strict=True):
        axes.set_title(title)
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    """Saves `figure`. SVG keeps text as text, so the viewer's fonts render Hindi and Telugu."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        font_warning = "Glyph .* missing|Matplotlib currently does not support"
        warnings.filterwarnings("ignore" if path.suffix == ".svg" else "error", font_warning)
        try:
            with write_file_atomically(path) as temporary_path:
                figure.savefig(temporary_path)
        except UserWarning:
            raise InputError(f"no installed font can render the text of {path}; use .svg") from None
