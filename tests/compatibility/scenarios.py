"""The commands and measurements that `write_fixtures.py` records and the tests repeat.

Paths are relative to the root of the archive.
"""

import contextlib
import gzip
import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from PIL import Image

PACKAGE_DIRECTORY = Path(__file__).parent
ARCHIVE_PATH = PACKAGE_DIRECTORY / "release_0_5_0.tar.xz"
EXAMPLES_PATH = PACKAGE_DIRECTORY / "examples_0_5_0.md"
WINDOW_CONFIG, STREAM_CONFIG, DEMO_CONFIG = (
    f"--config={PACKAGE_DIRECTORY / 'configs' / name}_config.py"
    for name in ("window", "stream", "demo")
)

INSTRUCTION = "Walk past the sofa and stop next to the plant."
TRAIN_SPLIT = "--data=houses", "--split=train"
EVAL_SPLIT = "--data=houses", "--split=val_unseen"
RXR_INPUTS = "--graphs=connectivity", "--view-features=rxr/views.tsv"
RXR_CONFIG = (
    "--config=small",
    *("--config.agent.width=8", "--config.agent.convolutions=1", "--config.agent.max_steps=6"),
    *("--config.train.steps=4", "--config.train.batch_size=2"),
    *("--config.train.log_every=1", "--config.train.save_every=2"),
)
REPLAY = "replay", "--checkpoint=checkpoint", "--frames=walk", "--instruction", INSTRUCTION

# The following commands omit `--out`, which the caller adds.
COLLECT = "collect", *TRAIN_SPLIT, WINDOW_CONFIG, "--image-format=png", "--workers=1"
EVAL = "eval", "--checkpoint=checkpoint", *EVAL_SPLIT, "--limit=3"
TRAIN = "train", "--data=trajectories_1", WINDOW_CONFIG
DAGGER = (
    *("dagger", "--checkpoint=stream_checkpoint", "--expert-data=trajectories_1", *TRAIN_SPLIT),
    *(STREAM_CONFIG, "--image-format=png", "--workers=1"),
)
DEMO = "demo", DEMO_CONFIG, "--limit=2"
RXR_TRAIN = "rxr", "train", *RXR_INPUTS, "--annotations=rxr/rxr_train_guide.jsonl.gz", *RXR_CONFIG
RXR_PREDICT = "rxr", "predict", *RXR_INPUTS, "--annotations=rxr/rxr_val_unseen_guide.jsonl.gz"

# One signal for each attribute of `frame` that docs/memory.md lists.
FRAME_SIGNALS = {
    "grid": lambda frame: jnp.full(frame.grid, 10.0 * frame.grid[0] + frame.grid[1]),
    "number": lambda frame: frame.number,
    "rgb": lambda frame: frame.pooled(frame.rgb[..., 0]) / 255,
    "patches": lambda frame: frame.pooled(frame.patches[..., 1]),
    "tokens": lambda frame: frame.tokens[..., 2],
    "directions": lambda frame: frame.directions[0, 3] + 2 * frame.directions[4095, 4],
    "depth": lambda frame: frame.pooled(frame.depth),
    "depth_confidence": lambda frame: frame.pooled(frame.depth_confidence),
    "point_confidence": lambda frame: frame.pooled(frame.point_confidence),
}


def read_code_blocks(page, language):
    """The frozen code blocks of one page of the 0.5.0 docs, or of all pages if `page` is None."""
    sections = re.split(r"^## (\S+\.md)$", EXAMPLES_PATH.read_text(), flags=re.MULTILINE)
    return [
        block
        for name, text in zip(sections[1::2], sections[2::2], strict=True)
        if page in (name, None)
        for block in re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    ]


def run_example(page, index=0, **variables):
    """Executes a Python block with `variables` predefined, and returns its globals."""
    exec(compile(read_code_blocks(page, "python")[index], page, "exec"), variables)
    return variables


def run_collecting_example():
    """Runs the docs/collecting.md example on one episode, because it renders at 640x480."""
    shutil.copytree("houses", "collecting/houses")
    with contextlib.chdir("collecting"):
        split_path = Path("houses/train/train.json.gz")
        split = json.loads(gzip.decompress(split_path.read_bytes()))
        del split["episodes"][1:]
        split_path.write_bytes(gzip.compress(json.dumps(split).encode()))
        variables = run_example("docs/collecting.md")
    return {"action": variables["action"], "frame_means": variables["frame"].mean(axis=(0, 1))}


def read_frames():
    return [np.asarray(Image.open(path)) for path in sorted(Path("walk").glob("*.png"))]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def record_episode(policy):
    """Records each documented episode and step attribute over the frames in `walk`."""
    episode, steps = policy.start(INSTRUCTION), []
    for frame in read_frames():
        step = episode.step(frame)
        kept_tokens = episode.kept_tokens()
        steps.append({"action": step.action, "logprobs": step.logprobs, "kept_tokens": kept_tokens})
    return {
        "steps": steps,
        "step_count": episode.steps,
        "action_share": tuple(episode.action_share()),
        "signals": episode.signals(),
        "kept_shares": episode.kept_shares(),
        "cache_bytes": episode.cache_bytes(),
    }


def get_signal_overrides():
    """The custom signal of docs/memory.md, and `FRAME_SIGNALS`."""
    memory = run_example("docs/memory.md")["get_config"]().memory
    signals = FRAME_SIGNALS | memory.signals.to_dict()
    overrides = {f"memory.signals.{name}": signal for name, signal in signals.items()}
    return overrides | {"memory.weights.nearness": memory.weights.nearness}


def replay_custom_rule(cli):
    """Runs the custom rule of docs/memory.md from a config file."""
    Path("brightest.py").write_text(read_code_blocks("docs/memory.md", "python")[1])
    result = cli.json(*REPLAY, "--config=brightest.py", "--signals=brightest.npz")
    return {"logprobs": result["logprobs"], "dump": read_signal_dump("brightest.npz")}


def read_signal_dump(path):
    with np.load(path) as dump:
        return {name: dump[name] for name in dump if name != "settings"}


def summarize_trajectories(trajectories):
    """All routes, with the mean of each color channel of each frame."""
    return [
        {
            "name": route.name,
            "actions": route.actions,
            "instructions": route.instructions,
            "frame_means": [
                trajectories.frame(route=route_index, step=step_index).mean(axis=(0, 1))
                for step_index in range(len(route.actions))
            ],
        }
        for route_index, route in enumerate(trajectories.routes)
    ]


def select_metrics(metrics):
    """Drops throughput, which differs between identical runs."""
    return {name: value for name, value in metrics.items() if not name.endswith("per_second")}


def sample_matrices(weights):
    """Samples about 8 values from each matrix in `weights`.

    Vectors are omitted: an attention key bias has zero gradient, so Adam amplifies its rounding.
    """
    return {
        name: np.ravel(weight)[:: weight.size // 8 + 1]
        for name, weight in weights.items()
        if np.ndim(weight) > 1
    }


def sample_checkpoint(checkpoint_directory):
    """Reads the Orbax directory that docs/converting.md describes, so nothing is compiled."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        return sample_matrices(
            checkpointer.restore(Path(checkpoint_directory, "weights").resolve())
        )
