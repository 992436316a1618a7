"""`adageo convert` on each supported source format, and on invalid sources."""

import copy
import json
import shutil
import sys
import zlib
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import adageo_jax
from adageo_jax.converters import convert as converter
from adageo_jax.converters.processor import read_min_pixels
from adageo_jax.converters.sources import Source
from adageo_jax.policy.checkpoint import Checkpoint
from tests.support.recordings import (
    POLICY,
    VGGT,
    OracleCase,
    convert_oracle,
    copy_source_checkpoint,
    read_checkpoint_contents,
    update_json,
)

CASE = OracleCase("nav")
FUSION = "language_feature_fusion.fusion_layers"


@pytest.fixture(scope="module")
def original(checkpoint):
    contents = read_checkpoint_contents(checkpoint)
    del contents["format_version"], contents["weights_fingerprint"]
    return contents


def build_command(output_directory, policy=POLICY, vggt=VGGT):
    sources = "--policy", policy, *(["--vggt", vggt] if vggt else [])
    return "convert", *sources, "--out", output_directory, "--config.min_pixels=4096"


@pytest.fixture
def written(monkeypatch):
    """Captures the checkpoint that a conversion would write, to avoid an Orbax round trip."""
    contents = {}

    def record_checkpoint(_, metadata, tokenizer, weights):
        checksums = {name: zlib.crc32(weight.tobytes()) for name, weight in weights.items()}
        contents.update(metadata.model_dump(), tokenizer=tokenizer, weights=checksums)

    monkeypatch.setattr(converter, "write_checkpoint", record_checkpoint)
    return contents


def copy_without_weights(source, directory):
    return shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))


def write_sharded_policy(directory, save=save_file, name="model.safetensors"):
    tensors = load_file(POLICY / "model.safetensors")
    weight_map = {
        key: f"{name}-0000{i % 2}-of-00002{Path(name).suffix}" for i, key in enumerate(tensors)
    }
    copy_without_weights(POLICY, directory)
    for shard in set(weight_map.values()):
        save({key: tensors[key] for key in tensors if weight_map[key] == shard}, directory / shard)
    (directory / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def write_base_model(directory):
    def update_tensors(content):
        for name in list(content):
            if not name.startswith(("model.v", "model.language_m")):
                del content[name]
        content["mtp.fc.weight"] = np.zeros(2, np.float32)

    def update_config(content):
        for key in [key for key in content if "geometry" in key or "fusion" in key]:
            del content[key]

    return copy_source_checkpoint(POLICY, directory, update_tensors, update_config)


def test_every_tensor_is_converted_or_skipped_with_reason(cli, checkpoint, tmp_path):
    result = cli.json(*build_command(tmp_path / "out"))
    stored_count = sum(len(load_file(source / "model.safetensors")) for source in (POLICY, VGGT))
    assert result["tensors"] + sum(result["skipped"].values()) == stored_count
    assert result["fusion"] == [[11, 0], [17, 1], [23, 2]] and not result["untrained_fusion"]
    assert "memory.kind=navigation memory.budget=900000" in cli.stderr
    assert read_checkpoint_contents(tmp_path / "out") == read_checkpoint_contents(checkpoint)
    assert Checkpoint(tmp_path / "out").fingerprint == Checkpoint(checkpoint).fingerprint


def test_shards_trainer_files_and_empty_vggt_config_convert(original, written, tmp_path):
    policy = write_sharded_policy(tmp_path / "policy")
    for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth", "latest"):
        (policy / name).write_text("not for reading")
    shutil.copytree(VGGT, policy / "checkpoint-500")
    vggt = copy_source_checkpoint(VGGT, tmp_path / "vggt", config=dict.clear)
    expected = copy.deepcopy(original)
    expected["model"]["geometry"]["vggt"]["camera_head"]["heads"] = 3  # no tensor determines it
    convert_oracle(tmp_path / "out", policy, vggt)
    assert written == expected


def test_pickled_state_dicts_convert(torch, original, written, tmp_path):
    def save(tensors, path):
        as_torch = {k: torch.tensor(v.astype(np.float32)).bfloat16() for k, v in tensors.items()}
        torch.save(as_torch, path)

    policy = write_sharded_policy(tmp_path / "policy", save, "pytorch_model.bin")
    vggt = copy_without_weights(VGGT, tmp_path / "vggt")
    save(load_file(VGGT / "model.safetensors"), vggt / "model.pt")
    convert_oracle(tmp_path / "out", policy, vggt)
    assert written == original


def test_a_pytorch_file_cannot_run_code(torch, cli, tmp_path):
    class SideEffect:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": SideEffect()}, tmp_path / "vggt.pt")
    assert "not safe to load" in cli.error(
        *build_command(tmp_path / "out", vggt=tmp_path / "vggt.pt")
    )
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_file_without_pytorch_names_the_extra(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model.pt").touch()
    assert "`torch` extra" in cli.error(*build_command(tmp_path / "out", vggt=tmp_path))


def test_hub_ids_resolve_from_cache(cli, original, written, tmp_path, monkeypatch):
    """Runs huggingface_hub offline, on a cache in its directory layout."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name, source in [("policy", POLICY), ("vggt", VGGT)]:
        repository, commit = tmp_path / f"models--example--{name}", "a" * 40
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
    cli.json(*build_command(tmp_path / "out", "example/policy", "example/vggt"))
    assert written == original
    for missing_source in ("example/absent", tmp_path / "absent"):
        assert f"{missing_source} is not a directory" in cli.error(
            *build_command(tmp_path / "other", missing_source)
        )


def test_min_pixels_setting_is_stored_once(original):
    assert (original["min_pixels"], original["settings"]["min_pixels"]) == (4096, None)


def test_min_pixels_of_base_model_is_that_of_its_processor(tmp_path):
    source = Source(tmp_path, {})
    assert read_min_pixels(source) == 200_704
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 65536}}')
    assert read_min_pixels(source) == 65_536
    (tmp_path / "config.json").write_text('{"use_geometry_encoder": false}')  # the authors' key
    assert read_min_pixels(source) == 200_704


@pytest.mark.parametrize(("decoder_repeats", "other_repeats"), [(3, 1), (1, 1)])
def test_tensor_names_of_transformers_5_4(
    original, written, tmp_path, decoder_repeats, other_repeats
):
    def rename_tensors(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            suffix = name.removeprefix("model.").removeprefix("language_model.")
            repeats = decoder_repeats if "language_model." in name else other_repeats
            tensors[f"model.{'language_model.' * repeats}{suffix}"] = tensors.pop(name)

    policy = copy_source_checkpoint(POLICY, tmp_path / "policy", rename_tensors)
    convert_oracle(tmp_path / "out", policy)
    assert written == original


def test_each_kind_of_problem_is_truncated(cli, tmp_path):
    def rename_tensors(tensors):
        for name in [name for name in tensors if name.startswith("model.language_model.layers")]:
            tensors[f"other.{name}"] = tensors.pop(name)

    policy = copy_source_checkpoint(POLICY, tmp_path / "policy", rename_tensors)
    (policy / "tokenizer.json").unlink()
    error = cli.error(*build_command(tmp_path / "out", policy))
    assert error.count("missing tensor") == error.count("unknown tensor") == 8
    assert error.count("more of this kind") == 2 and "no tokenizer.json" in error


def test_aggregator_comes_from_policy_and_heads_from_vggt(original, written, tmp_path):
    def update_signs(tensors):
        for name in ("aggregator.camera_token", "depth_head.norm.bias"):
            tensors[name] = -tensors[name]

    convert_oracle(
        tmp_path / "out", vggt=copy_source_checkpoint(VGGT, tmp_path / "vggt", update_signs)
    )
    changed_weights = written["weights"].items() - original["weights"].items()
    assert [name for name, _ in changed_weights] == ["geometry.depth_head.norm.bias"]


def test_all_problems_are_listed_in_one_error(cli, tmp_path):
    def update_tensors(content):
        del content["model.visual.merger.norm.bias"]
        content["model.value_head.weight"] = np.zeros(3, np.float32)
        content["model.language_model.norm.weight"] = np.zeros(3, np.float32)
        content["model.visual.merger.norm.weight"] = np.zeros(32, np.int8)

    def update_config(content):
        content.update(geometry_spatial_bias=True, feature_fusion_method="concat")
        content.update(geometry_encoder_layers=[11, 17, 24], geometry_encoder_streaming=None)
        del content["geometry_frame_strict"]
        content["text_config"]["rope_parameters"]["rope_type"] = "yarn"

    def update_vggt_config(content):
        content["aa_block_size"] = 2
        del content["depth"]

    def update_vggt_tensors(content):
        del content["depth_head.projects.0.weight"]
        content["aggregator.frame_blocks.99.norm1.weight"] = np.zeros(48, np.float32)
        content["point_head.scratch.refinenet1.out_conv.bias"] = np.zeros(5, np.float32)

    policy = copy_source_checkpoint(POLICY, tmp_path / "policy", update_tensors, update_config)
    update_json(policy / "processor_config.json", lambda c: c["image_processor"].update(resample=2))
    (policy / "tokenizer.json").unlink()
    vggt = copy_source_checkpoint(VGGT, tmp_path / "vggt", update_vggt_tensors, update_vggt_config)
    error = cli.error(*build_command(tmp_path / "out", policy, vggt))
    expected = [
        "missing tensor model.visual.merger.norm.bias",
        "missing tensor depth_head.projects.0.weight [8, 96, 1, 1]",
        "unknown tensor model.value_head.weight",
        "shape mismatch in tensor model.language_model.norm.weight: [3], expected [64]",
        "mismatch in tensor point_head.scratch.refinenet1.out_conv.bias: [5], expected [16]",
        "model.visual.merger.norm.weight has the unsupported dtype I8",
        "geometry_spatial_bias is true",
        'feature_fusion_method is "concat"',
        'rope_type is "yarn"',
        "resample is 2",
        "geometry_frame_strict is false",
        "geometry_encoder_streaming is null",
        "aa_block_size is 2",
        "cannot fuse VGGT level 24",
        "unknown tensor aggregator.frame_blocks.99.norm1.weight",
        "no tokenizer.json",
    ]
    assert [part for part in expected if part not in error] == []
    assert len(error.splitlines()) == 1 + len(expected)
    assert not (tmp_path / "out").exists()


def test_an_unknown_tensor_can_be_skipped_by_name(cli, original, written, tmp_path):
    extra_tensors = dict.fromkeys(["value_head.weight", "aux.a", "aux.b"], np.zeros(3, np.float32))
    policy = copy_source_checkpoint(
        POLICY, tmp_path / "policy", lambda tensors: tensors.update(extra_tensors)
    )
    command = *build_command(tmp_path / "out", policy), "--skip-tensor", "aux.*"
    assert "value_head.weight" in cli.error(*command)
    assert cli.json(*command, "--skip-tensor", "value_head.weight")["skipped"]["asked for"] == 3
    assert written == original


def test_duplicate_tensors_must_be_equal(cli, tmp_path):
    def update_signs(tensors):
        tensors[f"{FUSION}.0.0.geo_ln.bias"] = -tensors[f"{FUSION}.0.0.geo_ln.bias"]

    error = cli.error(
        *build_command(
            tmp_path / "out", copy_source_checkpoint(POLICY, tmp_path / "policy", update_signs)
        )
    )
    assert f"{FUSION}.0.0.geo_ln.bias differ" in error


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("[]"), "does not contain a JSON object"),
        (
            lambda f: update_json(f / "config.json", lambda c: c.pop("text_config")),
            "lacks text_config",
        ),
        (lambda f: next(f.glob("*00001*")).unlink(), "lists missing shards"),
        (lambda f: next(f.glob("*00001*")).write_text("version https://git-lfs"), "incomplete"),
        (lambda f: [path.unlink() for path in f.glob("model*")], "has none of model.safetensors"),
    ],
)
def test_incomplete_sources_are_rejected(cli, tmp_path, corrupt, message):
    corrupt(write_sharded_policy(tmp_path / "policy"))
    assert message in cli.error(*build_command(tmp_path / "out", tmp_path / "policy"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"geometry_fusion_layers": [0, 1]}, "lists of equal length"),
        ({"geometry_fusion_layers": [0, 1, 8]}, "there are 24 levels and 8 layers"),
        ({"geometry_fusion_layers": None, "feature_fusion_method": "add"}, 'method is "add"'),
    ],
)
def test_invalid_fusion_is_rejected(cli, tmp_path, changes, message):
    policy = copy_source_checkpoint(
        POLICY, tmp_path / "policy", config=lambda config: config.update(changes)
    )
    assert message in cli.error(*build_command(tmp_path / "out", policy))


@pytest.mark.parametrize(
    "changes, message",
    [({"dpt_layers": [4, 11, 17, 30]}, "read levels"), ({"dino_num_heads": 5}, "do not divide")],
)
def test_invalid_vggt_sizes_are_rejected(cli, tmp_path, changes, message):
    vggt = copy_source_checkpoint(
        VGGT, tmp_path / "vggt", config=lambda config: config.update(changes)
    )
    assert message in cli.error(*build_command(tmp_path / "out", vggt=vggt))


def test_invalid_arguments_are_rejected(cli, tmp_path):
    assert "give --vggt" in cli.error(*build_command(tmp_path / "out", vggt=None))
    assert "already trained" in cli.error(*build_command(tmp_path / "out"), "--fusion", "23:2")
    assert "such as 11:0" in cli.error(*build_command(tmp_path / "out"), "--fusion", "23")
    assert "not a Qwen3.5 config" in cli.error(*build_command(tmp_path / "out", VGGT, POLICY))
    assert "not a checkpoint of VGGT" in cli.error(*build_command(tmp_path / "out", POLICY, POLICY))
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in cli.error(*build_command(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_write_failure_removes_partial_output(cli, tmp_path, monkeypatch):
    def raise_disk_full(directory, *_):
        (directory / "part").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(converter, "write_checkpoint", raise_disk_full)
    assert "No space left" in cli.error(*build_command(tmp_path / "out"))
    assert not list(tmp_path.iterdir())


def test_base_model_gets_untrained_fusion_or_none(cli, written, tmp_path):
    policy = write_base_model(tmp_path / "policy")
    fused = cli.json(*build_command(tmp_path / "fused", policy))
    assert fused["fusion"] == [[11, 0], [17, 1], [23, 2]] and fused["untrained_fusion"]
    assert fused["skipped"]["multi-token prediction"] == 1
    unfused = cli.json(*build_command(tmp_path / "none", policy), "--fusion", "none")
    assert unfused["fusion"] == [] and unfused["skipped"]["without fusion, VGGT does not run"] > 900


@pytest.mark.slow
def test_untrained_fusion_does_not_change_logprobs(tmp_path):
    policy = write_base_model(tmp_path / "policy")
    convert_oracle(tmp_path / "fused", policy)
    convert_oracle(tmp_path / "none", policy, new_fusion=[])
    with_fusion, without = (CASE.compute_logprobs(tmp_path / name, 7) for name in ("fused", "none"))
    np.testing.assert_allclose(with_fusion, without, atol=1e-6)
    assert np.abs(without - CASE.expected["action_logprobs"][:7]).max() > 0.1
    assert adageo_jax.load(tmp_path / "none").start("Stop.").kept_tokens() == []


@pytest.mark.slow
def test_residuals_at_same_layer_are_summed(tmp_path):
    """Splitting the last branch into two of half its scale does not change the output."""

    def split_last_branch(tensors):
        for name in [name for name in tensors if f"{FUSION}.2.0." in name]:
            if name.endswith("scale"):
                tensors[name] = np.asarray(tensors[name] / 2)
            tensors[name.replace(".2.0.", ".2.1.", 1)] = tensors[name]

    def set_four_pairs(config):
        config.update(geometry_encoder_layers=[11, 17, 23, -1], geometry_fusion_layers=[0, 1, 2, 2])

    policy = copy_source_checkpoint(POLICY, tmp_path / "in", split_last_branch, set_four_pairs)
    logprobs = CASE.compute_logprobs(convert_oracle(tmp_path / "out", policy), 7)
    np.testing.assert_allclose(logprobs, CASE.expected["action_logprobs"][:7], atol=2e-4)
