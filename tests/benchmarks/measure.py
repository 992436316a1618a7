"""Takes the measurements in the docs that `adageo bench` does not cover. Not a pytest test.

    python -m tests.benchmarks.measure SCRATCH_DIRECTORY [STAGE]

Each stage runs in its own process. Those at paper size need 35 GB of disk and 20 GiB of memory.
"""

import json
import math
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import adageo_jax
from adageo_jax.bench.cost.spec import CostModelSpec
from adageo_jax.collect.collector import collect
from adageo_jax.collect.rendering import plan_rendering
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.policy.checkpoint import CheckpointMetadata
from adageo_jax.settings import Settings
from adageo_jax.sim.houses.config import HouseDatasetConfig
from adageo_jax.sim.houses.dataset import write_dataset
from adageo_jax.train.config import Experiment
from adageo_jax.train.input_pipeline.window import MicrobatchSplit, WindowPipeline
from tests.support.recordings import POLICY, convert_oracle, create_paper_config, read_real_shapes


def write_sources(directory):
    """Writes paper-size sources with random weights, in the authors' sharded layout."""
    noise = np.random.default_rng(0).standard_normal(2**22 + 1, np.float32)

    def create_weight(name, shape, dtype):
        values = np.resize((noise * 0.02).astype(dtype)[: math.prod(shape)], shape)
        return values + 1 if "norm" in name and name.endswith("weight") else values

    for name, shapes, dtype, shard_count in [
        ("policy", read_real_shapes("adageovln_policy"), jnp.bfloat16, 4),
        ("vggt", read_real_shapes("vggt_1b"), np.float32, 1),
    ]:
        (directory / name).mkdir(parents=True)
        for shard in range(shard_count):
            keys = list(shapes)[shard::shard_count]
            tensors = {key: create_weight(key, shapes[key], dtype) for key in keys}
            save_file(tensors, directory / name / f"model-{shard + 1}-of-{shard_count}.safetensors")
    (directory / "policy" / "config.json").write_text(json.dumps(create_paper_config()))
    shutil.copy(POLICY / "tokenizer.json", directory / "policy")


def convert_sources(directory):
    convert_oracle(directory / "checkpoint", directory / "policy", directory / "vggt")


def load_policy(directory):
    adageo_jax.load(directory / "checkpoint")


def measure_pipeline(directory):
    """Times the paper's input pipeline, from 640x480 JPEG records to padded batches."""
    write_dataset(directory / "houses", HouseDatasetConfig(train_houses=1, val_houses=1))
    collect(directory / "data", plan_rendering(directory / "houses", "train", Settings()))
    for instructions in (1, 3):
        experiment = Experiment().override({"train.instructions": instructions})
        model, prompt, *_ = CostModelSpec.from_experiment(experiment, None, 40)
        policy = CheckpointMetadata(model=model, settings=experiment.settings, min_pixels=200_704)
        source = WindowPipeline(
            [Trajectories(directory / "data")], None, policy, prompt, experiment.train
        )
        start_time = time.process_time()
        microbatches = source.iterate_microbatches(
            range(3), MicrobatchSplit.from_config(experiment.train, 8)
        )
        samples = sum((batch.labels[..., 0] >= 0).sum() for batch in microbatches)
        rate = samples / (time.process_time() - start_time)
        print(f"{instructions} instructions a window: {rate:.1f} samples for each CPU second")


STAGES = {
    "pipeline": measure_pipeline,
    "write": write_sources,
    "convert": convert_sources,
    "load": load_policy,
}

if __name__ == "__main__":
    directory, *stage = sys.argv[1:]
    if stage:
        start_time = time.perf_counter()
        STAGES[stage[0]](Path(directory))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{stage[0]}: {time.perf_counter() - start_time:.0f} s, peak resident {peak:.1f} GiB")
    else:
        for name in STAGES:
            subprocess.run(
                [sys.executable, "-m", "tests.benchmarks.measure", directory, name], check=True
            )
