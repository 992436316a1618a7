"""The paper's ablations on R2R-CE val_unseen: each row's config, and its published metrics."""

from typing import NamedTuple

from adageo_jax.models.config import PAPER_FUSION

METRIC_NAMES = ("sr", "spl", "os", "ne", "cache_mib", "peak_device_mib")


class TableRow(NamedTuple):
    label: str
    config: str
    published: tuple[float, ...] = ()  # the paper's values, for a prefix of METRIC_NAMES


_FULL = 55.7, 51.4, 60.7, 5.27, 3475.92, 19275.87

# Table 3's rows are checkpoints, keyed by their (VGGT level, decoder layer) fusion pairs.
TABLE_3 = {
    (): TableRow("No geometry", "no_fusion", (46.5, 42.3, 56.0, 5.19)),
    ((23, 2),): TableRow("Single deep", "single_deep", (48.9, 44.1, 56.0, 5.28)),
    ((23, 0), (23, 1), (23, 2)): TableRow("Deep x 3", "repeated_deep", (42.1, 36.9, 56.7, 6.64)),
    PAPER_FUSION: TableRow("Hierarchical", "paper", _FULL),
}
TABLE_4 = (
    TableRow("Hybrid Inc. (8+24)", "window_8_24", (55.1, 50.3, 62.4, 5.30, 3595.53, 21263.14)),
    TableRow("Hybrid Inc. (8+48)", "window_8_48", (55.3, 50.0, 61.5, 5.21, 5767.55, 24161.94)),
    TableRow("GHOST", "ghost", (50.0, 48.0, 54.9, 5.55, 6758.17, 23075.50)),
    TableRow("InfiniteVGGT", "infinitevggt", (54.1, 49.6, 60.3, 5.30, 6854.04, 22066.32)),
    TableRow("Nav. 600K", "nav_600k", (53.1, 49.2, 59.2, 5.42, 2340.81, 18133.58)),
    TableRow("Nav. 800K", "nav_800k", (54.2, 50.2, 59.5, 5.38, 3105.28, 18903.07)),
    TableRow("Nav. 900K", "nav_900k", _FULL),
)
TABLE_5 = (
    TableRow("All signals", "nav_900k", _FULL),
    TableRow("Without transition", "no_novelty", (54.3, 50.3, 60.1, 5.41, 3475.96)),
    TableRow("Without confidence", "no_confidence", (53.6, 49.6, 59.4, 5.48, 3475.85)),
    TableRow("Without instruction", "no_relevance", (54.2, 50.1, 59.2, 5.45, 3475.76)),
)
