"""`adageo export`, against the authors' files, `adageo convert` and transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from adageo_jax.converters.export import create_tensor_layouts, export_checkpoint
from adageo_jax.core.file_io import read_json
from adageo_jax.core.schema import flatten_mapping
from adageo_jax.models.config import NavigatorConfig
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.policy.checkpoint import CheckpointMetadata, write_checkpoint
from adageo_jax.sequence import prompt
from adageo_jax.settings import Settings
from tests.support.recordings import (
    ORACLE,
    POLICY,
    OracleCase,
    create_paper_plan,
    read_checkpoint_contents,
    read_real_shapes,
    update_json,
)

SETTINGS = Settings().override({"camera.hfov": 90, "motion.turn": 30})
MARKERS = (*prompt.MARKERS, "<|image_pad|>", "<|video_pad|>", "<|endoftext|>")


def create_encoder_size(width, depth, heads, mlp_width):
    return {"width": width, "depth": depth, "heads": heads, "mlp_width": mlp_width}


CUSTOM_GEOMETRY = {
    "vggt": {
        "patch_size": 4,
        "position_side": 3,
        "registers": 2,
        "rotary_base": 50,
        "dino": create_encoder_size(8, 1, 1, 11),
        "aggregator": create_encoder_size(8, 2, 2, 13),
        "camera_head": create_encoder_size(16, 1, 4, 7),
        "dense_heads": {"levels": (0, 0, 1, 1), "level_widths": (4, 8, 4, 12), "width": 8},
    },
    "fusion": [
        {"level": 1, "layer": 1, "mlp_width": 5, "gate_width": 3},
        {"level": 1, "layer": 0, "mlp_width": 6, "gate_width": 2},
        {"level": 0, "layer": 1, "mlp_width": 9, "gate_width": 1},
    ],
}


def build_tokenizer(markers=MARKERS):
    words = ["?", "STOP", "MOVE", "TURN", "_FORWARD", "_LEFT", "_RIGHT"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split("_", "merged_with_next")]
    )
    tokenizer.add_special_tokens(list(markers))
    return tokenizer.to_str()


def write_custom_checkpoint(directory, tokenizer, geometry=None, head=None, **decoder):
    """Writes random weights of nonstandard sizes: bfloat16 in the vision tower, else float32."""
    sizes = {
        "vision": create_encoder_size(8, 1, 2, 9)
        | {"patch_size": 8, "temporal_patch_size": 1, "position_count": 9},
        "decoder": {
            "width": 12,
            "mlp_width": 7,
            "vocabulary": 640,
            "epsilon": 1e-5,
            "layers": ["full_attention"] * 2,
            "tied_head": False,
            "delta_net": {"key_heads": 1, "key_width": 4, "value_heads": 2, "value_width": 6}
            | {"conv_taps": 3},
            "attention": {"heads": 2, "key_heads": 1, "head_width": 16, "rotary_share": 0.5}
            | {"rotary_base": 500, "rotary_sections": (2, 1, 1)},
        }
        | decoder,
        "geometry": geometry,
    }
    model, rng = NavigatorConfig.model_validate(sizes), np.random.default_rng(0)
    weights = {
        name: rng.normal(size=weight.shape).astype(jnp.bfloat16 if "vision" in name else "float32")
        for name, weight in get_parameters(create_abstract_navigator(model)).items()
    }
    if head:
        weights["head"] = weights[head]
    directory.mkdir()
    metadata = CheckpointMetadata(model=model, settings=SETTINGS, min_pixels=256)
    write_checkpoint(directory, metadata, tokenizer, weights)
    return directory


def convert_back(cli, exported, out, *flags):
    vggt = ["--vggt", exported / "vggt"] if (exported / "vggt").exists() else []
    cli.json("convert", "--policy", exported / "policy", *vggt, "--out", out, *flags)
    return read_checkpoint_contents(out)


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("export") / "out"
    export_checkpoint(checkpoint, output_directory, max_shard_bytes=1_000_000)
    return output_directory


@pytest.fixture(scope="module")
def unfused(tmp_path_factory):
    return write_custom_checkpoint(tmp_path_factory.mktemp("unfused") / "in", build_tokenizer())


@pytest.mark.parametrize("part", ["policy", "vggt"])
def test_exported_tensors_match_oracle(exported, part):
    actual = {}
    for file in (exported / part).glob("*.safetensors"):
        actual |= load_file(file)
    recorded_values = load_file(ORACLE / part / "model.safetensors")
    assert actual.keys() == recorded_values.keys()
    for name, tensor in recorded_values.items():
        expected = np.zeros_like(tensor) if name.endswith("mask_token") else tensor
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        assert actual[name].tobytes() == expected.tobytes(), name


def test_the_policy_is_sharded_and_vggt_is_not(exported):
    index = read_json(exported / "policy" / "model.safetensors.index.json")
    files = {file.name: load_file(file) for file in (exported / "policy").glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in files for name in files[file]}
    sizes = [sum(tensor.nbytes for tensor in file.values()) for file in files.values()]
    assert max(sizes) <= 1_000_000 < sum(sizes) == index["metadata"]["total_size"]
    weights, config = (exported / "vggt" / name for name in ("model.safetensors", "config.json"))
    assert weights.stat().st_size > 1_000_000 and weights.stat().st_mode == config.stat().st_mode


def test_exported_configs_match_oracle(exported):
    def find_differences(file):
        actual, recorded = (
            dict(flatten_mapping(read_json(root / file))) for root in (exported, ORACLE)
        )
        return {key for key in actual if key not in recorded or actual[key] != recorded[key]}

    changed_keys = find_differences("policy/config.json")
    assert {key for key in changed_keys if not key.startswith("adageo_jax.")} == {
        "geometry_encoder_path"
    }
    config = read_json(exported / "policy" / "config.json")
    assert config["geometry_encoder_path"] == "./vggt"
    for path in exported.glob("*/*"):
        assert bytes(exported.parent) not in path.read_bytes(), path
    assert find_differences("vggt/config.json") == set()
    assert all(
        "video_processor.size" in key for key in find_differences("policy/processor_config.json")
    )


@pytest.mark.slow
def test_oracle_checkpoint_round_trips(cli, checkpoint, exported, tmp_path):
    assert convert_back(cli, exported, tmp_path / "back") == read_checkpoint_contents(checkpoint)


@pytest.mark.parametrize(
    "options", [{"geometry": CUSTOM_GEOMETRY}, {"head": "embedding"}], ids=["fused", "equal head"]
)
def test_nonstandard_model_round_trips(cli, tmp_path, options):
    source = write_custom_checkpoint(tmp_path / "in", build_tokenizer(), **options)
    result = cli.json("export", "--checkpoint", source, "--out", tmp_path / "out")
    assert ("vggt" in result["tensors"]) == ("geometry" in options)
    for part, count in result["tensors"].items():
        assert len(load_file(tmp_path / "out" / part / "model.safetensors")) == count
    expected = read_checkpoint_contents(source)
    assert convert_back(cli, tmp_path / "out", tmp_path / "back") == expected


def test_export_of_release_0_5_0_keeps_its_min_pixels(cli, unfused, tmp_path):
    def convert_to_format_1(config):
        config["adageo_jax"]["format_version"] = 1
        del config["adageo_jax"]["settings"]["min_pixels"]

    export_checkpoint(unfused, tmp_path / "out")
    update_json(tmp_path / "out" / "policy" / "config.json", convert_to_format_1)
    expected = read_checkpoint_contents(unfused)
    assert convert_back(cli, tmp_path / "out", tmp_path / "back") == expected


def test_flags_override_exported_settings(cli, unfused, tmp_path):
    export_checkpoint(unfused, tmp_path / "out")
    back = convert_back(cli, tmp_path / "out", tmp_path / "back", "--config.motion.turn=15")
    assert back["settings"]["motion"]["turn"] == 15
    assert back["settings"]["camera"]["hfov"] == 90


@pytest.mark.slow
def test_names_and_shapes_at_paper_size(tmp_path):
    layouts = create_tensor_layouts(create_abstract_navigator(create_paper_plan(tmp_path).config))
    for layout, file in zip(layouts, ["adageovln_policy", "vggt_1b"], strict=True):
        recorded = read_real_shapes(file).items()
        assert layout.get_shapes() == {n: tuple(s) for n, s in recorded if "track_head" not in n}


@pytest.mark.slow
def test_transformers_renders_and_tokenizes_prompt(exported):
    from transformers import AutoTokenizer

    tokenizer, case = AutoTokenizer.from_pretrained(exported / "policy"), OracleCase("nav")
    system = prompt.PROMPT_PREFIX.split("\n")[1].removesuffix("<|im_end|>")
    request = {"type": "text", "text": prompt.PROMPT_SUFFIX.format(case.instruction)}
    chat = [
        {"role": "system", "content": system},
        {"role": "user", "content": [{"type": "image"}, request]},
    ]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == case.metadata["prompt_step0"]
    answered_chat = [*chat, {"role": "assistant", "content": "STOP"}]
    assert tokenizer.apply_chat_template(answered_chat, tokenize=False) == f"{text}STOP<|im_end|>\n"
    stored_tokenizer = Tokenizer.from_file(str(POLICY / "tokenizer.json"))
    text += OracleCase("nav_hindi").instruction
    assert tokenizer.encode(text) == stored_tokenizer.encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "decoder", [{}, {"tied_head": True, "layers": ["linear_attention", "full_attention"]}]
)
def test_transformers_loads_a_policy_without_fusion(torch, tmp_path, decoder):
    from transformers import Qwen3_5ForConditionalGeneration, TokenizersBackend

    source = write_custom_checkpoint(tmp_path / "in", build_tokenizer(), **decoder)
    export_checkpoint(source, tmp_path / "out", max_shard_bytes=20_000)
    directory = tmp_path / "out" / "policy"
    model, report = Qwen3_5ForConditionalGeneration.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(report.values()), report
    embedding = model.get_input_embeddings().weight
    assert torch.equal(model.lm_head.weight, embedding) == bool(decoder)
    assert len(model.model.language_model.rotary_emb.inv_freq) == 4
    assert TokenizersBackend.from_pretrained(directory).encode("TURN_LEFT<|im_end|>") == [3, 5, 8]
    assert 8 in model.generation_config.eos_token_id


def test_invalid_arguments_modify_no_file(cli, unfused, tmp_path):
    def get_error(source, out=tmp_path / "out"):
        return cli.error("export", "--checkpoint", source, "--out", out)

    source = write_custom_checkpoint(tmp_path / "in", build_tokenizer(prompt.MARKERS))
    assert "lacks <|image_pad|>, <|video_pad|>, <|endoftext|>" in get_error(source)
    assert "not a converted checkpoint" in get_error(POLICY)
    assert "already exists" in get_error(unfused, source)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert read_json(source / "adageo.json")["min_pixels"] == 256


def test_full_disk_error_removes_partial_output(cli, unfused, tmp_path, monkeypatch):
    def raise_disk_full(_, path, metadata):
        path.touch()
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("adageo_jax.converters.export.save_file", raise_disk_full)
    assert "No space left" in cli.error(
        "export", "--checkpoint", unfused, "--out", tmp_path / "out"
    )
    assert not list(tmp_path.iterdir())
