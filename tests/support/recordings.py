"""The recordings of the authors' code in `tests/oracle`, and edited copies of its checkpoints."""

import functools
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import adageo_jax
from adageo_jax.converters.convert import convert_checkpoint
from adageo_jax.converters.plan import ConversionPlan
from adageo_jax.converters.sources import Source, Tensor
from adageo_jax.data.frames import read_frames
from adageo_jax.models.navigator import create_abstract_navigator, get_parameters
from adageo_jax.policy.checkpoint import Checkpoint

ORACLE = Path(__file__).parents[1] / "oracle"
POLICY, VGGT = ORACLE / "policy", ORACLE / "vggt"


class OracleCase:
    def __init__(self, name):
        self.directory = ORACLE / "cases" / name
        self.metadata = json.loads((self.directory / "case.json").read_text())
        self.instruction = self.metadata["instruction"]
        self.expected = np.load(self.directory / "expected.npz")

    @functools.cached_property
    def frames(self):
        return [frame for _, frame in read_frames(self.directory / "frames")]

    @property
    def overrides(self):
        retention = self.metadata["retention"]
        if "total_budget" in retention:
            kind = retention["method"].replace("nav", "navigation")
            memory = {"kind": kind, "budget": retention["total_budget"]}
        else:
            memory = {key.replace("method", "kind"): value for key, value in retention.items()}
        return {"dtype": "float32", **{f"memory.{key}": value for key, value in memory.items()}}

    def compute_logprobs(self, checkpoint, step_count, **overrides):
        episode = adageo_jax.load(checkpoint, self.overrides | overrides).start(self.instruction)
        return np.array([episode.step(frame).logprobs for frame in self.frames[:step_count]])


def convert_oracle(directory, policy=POLICY, vggt=VGGT, **options):
    convert_checkpoint(str(policy), vggt and str(vggt), directory, {"min_pixels": 4096}, **options)
    return directory


def read_checkpoint_contents(directory):
    """Returns the manifest's fields, the tokenizer and a checksum of each weight."""
    stored = Checkpoint(directory)
    weights = stored.read_weights(get_parameters(create_abstract_navigator(stored.manifest.model)))
    return stored.manifest.model_dump(exclude={"checksums"}) | {
        "tokenizer": stored.read_tokenizer(),
        "weights": {name: zlib.crc32(weight.tobytes()) for name, weight in weights},
    }


def copy_source_checkpoint(source, directory, tensors=None, config=None):
    """Copies a PyTorch checkpoint. `tensors` and `config` edit their dictionary in place."""
    shutil.copytree(source, directory)
    if tensors:
        content = load_file(directory / "model.safetensors")
        tensors(content)
        save_file(content, directory / "model.safetensors")
    if config:
        update_json(directory / "config.json", config)
    return directory


def update_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def read_real_shapes(name):
    return json.loads((ORACLE / "real_shapes" / f"{name}.json").read_text())


def create_abstract_source(directory, shapes, tied=True):
    """Returns stub tensors. Those of equal shape are equal, except for an untied head."""

    def create_tensor(name, shape):
        content = np.array([*shape, tied or name == "lm_head.weight"])
        return Tensor(tuple(shape), "bfloat16", lambda: content)

    return Source(directory, {name: create_tensor(name, shape) for name, shape in shapes.items()})


def create_paper_plan(directory):
    """Plans the conversion of the published checkpoints, with no sizes in VGGT's config."""
    (directory / "policy").mkdir(parents=True)
    (directory / "policy" / "config.json").write_text(json.dumps(create_paper_config()))
    policy = create_abstract_source(directory / "policy", read_real_shapes("adageovln_policy"))
    return ConversionPlan(policy, create_abstract_source(directory, read_real_shapes("vggt_1b")))


def create_paper_config():
    """The oracle's `config.json` at the sizes of Qwen3.5-4B."""
    config = json.loads((POLICY / "config.json").read_text())
    text = config["text_config"]
    text.update(hidden_size=2560, intermediate_size=9216, vocab_size=248_320, head_dim=256)
    text.update(num_attention_heads=16, num_key_value_heads=4, layer_types=text["layer_types"] * 4)
    text.update(linear_num_key_heads=16, linear_num_value_heads=32, num_hidden_layers=32)
    text.update(linear_key_head_dim=128, linear_value_head_dim=128)
    text["rope_parameters"].update(mrope_section=[11, 11, 10], rope_theta=10**7)
    config["vision_config"].update(
        depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=2560
    )
    return config
