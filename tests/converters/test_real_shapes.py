"""The published checkpoints' names and shapes, at full size and without their values."""

import pytest

from adageo_jax.converters.plan import ConversionPlan
from adageo_jax.core.file_io import read_json
from tests.support.recordings import create_abstract_source, create_paper_plan, read_real_shapes


def count_skipped(plan):
    return {rule: len(names) for rule, names in plan.skipped.items()}


def test_paper_checkpoint_has_no_unmatched_tensor(tmp_path):
    plan = create_paper_plan(tmp_path)
    policy, vggt = read_real_shapes("adageovln_policy"), read_real_shapes("vggt_1b")
    assert plan.problems == []
    assert len(plan.weights) + sum(count_skipped(plan).values()) == len(policy) + len(vggt)
    assert count_skipped(plan) == {
        "second copy": sum(not name.startswith(("model.", "lm_head")) for name in policy),
        "equal to the embedding": 1,
        "the policy's aggregator is used": sum(name.startswith("aggregator.") for name in vggt),
        "VGGT's track head": sum(name.startswith("track_head.") for name in vggt),
        "DINOv2's mask token": 1,
    }
    sizes = plan.config.geometry.vggt
    encoders = sizes.dino, sizes.aggregator, sizes.camera_head
    assert [(e.width, e.depth, e.heads) for e in encoders] == [(1024, 24, 16)] * 2 + [(2048, 4, 16)]


def test_base_qwen_4b_has_no_unmatched_tensor(shared, tmp_path):
    directory = shared / "data" / "qwen3_5" / "4B"
    shapes = {name: t["shape"] for name, t in read_json(directory / "tensors.derived.json").items()}
    plan = ConversionPlan(
        create_abstract_source(directory, shapes),
        create_abstract_source(tmp_path, read_real_shapes("vggt_1b")),
    )
    assert plan.problems == [] and count_skipped(plan)["multi-token prediction"] == 15
    assert sum(not name.startswith("geometry.") for name in plan.weights) == len(shapes) - 15
    assert plan.config == create_paper_plan(tmp_path / "paper").config


@pytest.mark.slow
@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "9B"])
def test_tensor_shapes_match_transformers_at_each_size(shared, torch, size):
    from transformers import AutoConfig, Qwen3_5ForConditionalGeneration

    directory = shared / "data" / "qwen3_5" / size
    with torch.device("meta"):
        reference_model = Qwen3_5ForConditionalGeneration(AutoConfig.from_pretrained(directory))
    shapes = {name: weight.shape for name, weight in reference_model.named_parameters()}
    plan = ConversionPlan(create_abstract_source(directory, shapes, tied=False), None)
    assert plan.problems == [] and len(plan.weights) == len(shapes)
    assert plan.config.decoder.tied_head == (size != "9B")
