"""`adageo sweep`, and the configs of the paper's tables."""

import pytest

from adageo_jax.cli.config_flags import read_config
from adageo_jax.eval.tables import TABLE_3, TABLE_4, TABLE_5
from adageo_jax.memory.budgets import compute_layer_budgets
from adageo_jax.settings import Settings
from adageo_jax.workflows import sweep
from tests.support.generated import SPLIT, get_house_dataset, read_result_rows

SLOT_MIB = 2 * 1024 * 2 / 2**20  # a key and a value of VGGT-1B, in bfloat16


def build_arguments(output_directory, *flags):
    episodes = "--data", get_house_dataset(), "--split", SPLIT
    return "sweep", *episodes, "--out", output_directory, *flags


@pytest.fixture
def run_in_process(monkeypatch, cli):
    monkeypatch.setattr(
        sweep, "run_commands_concurrently", lambda commands: [cli.json(*commands[0])]
    )


@pytest.mark.parametrize("row", [*TABLE_4, *TABLE_5[1:]], ids=lambda row: row.config)
def test_row_capacity_slightly_exceeds_published_mean_cache(row):
    """The capacity exceeds the published mean because short episodes never fill the cache."""
    memory = Settings().override(read_config(row.config)).memory
    slot_count = sum(compute_layer_budgets(memory.budget, 24))
    if memory.kind == "window":
        slot_count = (memory.start_frames + memory.recent_frames) * 1205 * 24
    size_factor = 1.5 if memory.kind in ("ghost", "infinitevggt") else 1
    assert 0.9 < row.published[4] / (slot_count * SLOT_MIB * size_factor) < 1


def test_table_3_rows_match_training_configs():
    for pairs, row in TABLE_3.items():
        assert read_config(row.config)["train"]["fusion"] == pairs


def test_table_5_disables_one_signal_per_row(cli, policy, tmp_path, run_in_process):
    result = cli.json(*build_arguments(tmp_path, "--table=5", *policy.flags, "--limit=1"))
    weights = [row["settings"]["memory"]["weights"] for row in result["rows"]]
    disabled_signals = [[name for name in row if not row[name]] for row in weights]
    assert disabled_signals == [[], ["novelty"], ["confidence"], ["relevance"]]
    assert [row["published"] for row in result["rows"]] == [None] * 4  # these are not R2R's houses


def test_table_3_names_each_checkpoint_by_its_fusion(
    cli, policy, checkpoint, tiny_checkpoint, tmp_path, run_in_process
):
    flags = "--table=3", "--limit=2", "--shard=0/2", "--config.max_steps=2"
    stdout = cli.text(
        *build_arguments(tmp_path, *flags, "--checkpoint", checkpoint, tiny_checkpoint)
    )
    assert "Hierarchical ONLY 1 of 2" in stdout and "g0l0 ONLY 1 of 2" in stdout
    duplicate_flags = "--checkpoint", checkpoint, checkpoint
    assert "2 rows would share the directory" in cli.error(
        *build_arguments(tmp_path, *flags, *duplicate_flags)
    )


def test_published_metrics_are_printed_only_for_comparable_runs(cli, tmp_path, monkeypatch):
    result = {"complete": True, "benchmark": "r2r", "episodes": 1839, "sr": 1.0, "in_flight": 1}
    monkeypatch.setattr(sweep, "run_commands_concurrently", lambda commands: [result])
    flags = "--table=4", "--checkpoint=any"
    assert "GHOST 1839 1.0 - - - - - in the paper 50.0" in cli.text(
        *build_arguments(tmp_path, *flags)
    )
    budget_arguments = build_arguments(tmp_path, *flags, "--config.memory.budget=5")
    assert "would override a setting that differs between rows" in cli.error(*budget_arguments)
    assert "the paper" not in cli.text(*budget_arguments, "--table=5")


@pytest.mark.slow
def test_custom_table_runs_each_row_in_subprocess(cli, tiny_checkpoint, tmp_path):
    config = tmp_path / "large_budget.py"
    config.write_text("def get_config():\n    return {'memory': {'budget': 1000}, 'max_steps': 3}")
    flags = "--configs", config, "--checkpoint", tiny_checkpoint, "--limit=1"
    [row] = cli.json(*build_arguments(tmp_path / "table", *flags))["rows"]
    assert read_result_rows(tmp_path / "table/large_budget")[0]["steps"] == 3
    assert row["cache_mib"] == 2 * 13 * 2 * 16 * 4 / 2**20  # two frames of 13 tokens
    assert row["peak_device_mib"] > 0
