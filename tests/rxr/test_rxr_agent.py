"""The RxR agent. Every training run here uses one config, so that it compiles only once."""

import json
import math
import os
import shutil
import signal
import zlib

import jax
import numpy as np
import pytest
from flax import nnx

from adageo_jax import InputError
from adageo_jax.cli.config_flags import read_config
from adageo_jax.cli.main import main
from adageo_jax.cli.rxr.train import RXR_CONFIGS
from adageo_jax.eval.metrics import compute_ndtw
from adageo_jax.rxr.agent import loss as losses
from adageo_jax.rxr.agent.batched_graphs import GraphIndex
from adageo_jax.rxr.agent.checkpoint import read_agent
from adageo_jax.rxr.agent.config import Experiment
from adageo_jax.rxr.agent.examples import BatchSampler
from adageo_jax.rxr.agent.inputs import FeaturePaths, TrainingJob
from adageo_jax.rxr.agent.loss import (
    compute_attention_loss,
    compute_loss,
    compute_returns,
    compute_rewards,
)
from adageo_jax.rxr.agent.model import Agent
from adageo_jax.rxr.agent.rollout import RolloutSteps
from adageo_jax.rxr.agent.texts import split_words
from adageo_jax.rxr.agent.trainer import Trainer
from adageo_jax.rxr.features import format_view_lines, read_views
from adageo_jax.rxr.files import write_text
from adageo_jax.rxr.graphs import write_graph
from adageo_jax.rxr.traces import format_trace_name
from tests.support.rxr import (
    create_follower,
    create_grid_graph,
    create_guide,
    create_trace_arrays,
    write_archive,
    write_graphs,
    write_json_lines,
)

# All routes have the same start, so only the text distinguishes them.
ROUTES = {
    1: ("abc", "en-US", "go east"),
    2: ("adg", "hi-IN", "उत्तर जाइए"),
    3: ("abe", "te-IN", "లోపలికి"),
}
TINY_CONFIG = {
    "agent": {"width": 16, "convolutions": 1, "kernel": 1, "max_tokens": 4, "max_steps": 4},
    "train": {
        "steps": 200,
        "batch_size": 6,
        "dropout": 0,
        "view_attention": 1,
        "text_attention": 1,
    },
}
FLAGS = []
for group, values in TINY_CONFIG.items():
    FLAGS += [f"--config.{group}.{key}={value}" for key, value in values.items()]
FLAGS += ["--config.train.optimizer.learning_rate=0.03", "--config.train.log_every=20"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A directory in RxR's layout. Annotators face east and hear one token per step."""
    directory, rng = tmp_path_factory.mktemp("release"), np.random.default_rng(0)
    write_graphs(directory)
    write_json_lines(
        directory / "guide.jsonl.gz",
        [create_guide(instruction_id, *route) for instruction_id, route in ROUTES.items()],
    )
    write_json_lines(
        directory / "follower.jsonl.gz",
        [create_follower(10 + route_id, route_id, path) for route_id, (path, *_) in ROUTES.items()],
    )
    write_text(
        directory / "views.tsv", format_view_lines(create_grid_graph(), rng.normal(size=(9, 36, 2)))
    )
    for instruction_id, (path, language, _) in ROUTES.items():
        name = f"text/rxr_train/{instruction_id:06}_{language[:2]}_text_features.npz"
        write_archive(directory / name, features=rng.normal(size=(3, 8)).astype(np.float32))
        arrays = create_trace_arrays(
            [(viewpoint, time, 90, 0) for time, viewpoint in enumerate(path)]
        )
        write_archive(
            directory / "traces/rxr_train" / format_trace_name(str(instruction_id), "guide"),
            **arrays,
            text_masks=np.tri(3),
        )
    return directory


def build_input_arguments(release):
    return (
        *("--graphs", release / "graphs", "--annotations", release / "guide.jsonl.gz"),
        *("--view-features", release / "views.tsv", "--text-features", release / "text"),
    )


def build_train_arguments(release, output_directory):
    supervision_flags = (
        "--followers",
        release / "follower.jsonl.gz",
        "--pose-traces",
        release / "traces",
    )
    return (
        "rxr",
        "train",
        *build_input_arguments(release),
        *supervision_flags,
        "--out",
        output_directory,
        *FLAGS,
    )


@pytest.fixture(scope="module")
def run_directory(release, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    assert main(list(map(str, build_train_arguments(release, output_directory)))) == 0
    return output_directory


def create_trainer(release, config="paper", annotations=(), **overrides):
    experiment = Experiment().override(read_config(config, RXR_CONFIGS)).override(overrides)
    followers = [release / "follower.jsonl.gz"] * (experiment.train.paths != "guide")
    features = FeaturePaths(release / "views.tsv", release / "text")
    traces = release / "traces" if experiment.train.view_attention else None
    files = [release / "guide.jsonl.gz", *annotations]
    return Trainer(
        TrainingJob(
            experiment, release / "graphs", files, release / "unused", followers, features, traces
        )
    )


def write_r2r_annotations(directory):
    route = {"scan": "grid", "path_id": 4, "path": [*"ef"], "heading": 0, "instructions": ["Go."]}
    (directory / "r2r.json").write_text(json.dumps([route]))
    return directory / "r2r.json"


def test_agent_learns_to_follow_each_language(cli, release, run_directory, tmp_path):
    result = cli.json(
        "rxr",
        "predict",
        "--agent",
        run_directory,
        *build_input_arguments(release),
        "--out",
        tmp_path / "p",
    )
    assert [metrics["ndtw"] for metrics in result["languages"].values()] == [100] * 3
    assert json.loads((tmp_path / "p").read_text().splitlines()[1])["path"] == [*"adg"]


def test_interrupted_run_resumes_to_identical_weights(
    cli, release, run_directory, tmp_path, monkeypatch
):
    def get_batch_and_signal(batches, step, original=BatchSampler.__getitem__):
        if step in (9, 29):
            os.kill(os.getpid(), signal.SIGHUP if step == 9 else signal.SIGTERM)
        return original(batches, step)

    monkeypatch.setattr(BatchSampler, "__getitem__", get_batch_and_signal)
    for step, signal_number in (10, signal.SIGHUP), (30, signal.SIGTERM):
        cli.text(*build_train_arguments(release, tmp_path), status=128 + signal_number)
        assert f"{step} of 200 steps saved" in cli.stderr
        assert f"saved checkpoint at step {step}, loss=" in cli.stderr
    assert "training: 11/200 steps, loss=" in cli.stderr
    result = cli.json(
        *build_train_arguments(release, tmp_path), "--validation", release / "guide.jsonl.gz"
    )
    assert (result["resumed_from"], result["examples"]) == (30, 6)
    np.testing.assert_equal(read_agent(tmp_path), read_agent(run_directory))
    metrics = result["figures"]
    assert metrics["validation_hi/sr"] == 100
    # Untrained attention has a view loss of 0.9 and a text loss of 0.5.
    assert 0 < metrics["train/view_attention"] < 0.2 and 0 < metrics["train/text_attention"] < 0.2
    assert "train.seed was 0" in cli.error(
        *build_train_arguments(release, tmp_path), "--config.train.seed=1"
    )


@pytest.fixture
def release_copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "release")


def replace_input(release, input_name):
    """Changes an input's content, but not its names, shapes, counts or first text file."""
    if input_name == "graphs.grid":
        write_graph(create_grid_graph(spacing=3.0), release / "graphs", 1.5)
    elif input_name == "examples":
        guides = [
            create_guide(n, path, language, "stop") for n, (path, language, _) in ROUTES.items()
        ]
        write_json_lines(release / "guide.jsonl.gz", guides)
    elif input_name == "views":
        write_text(
            release / "views.tsv", format_view_lines(create_grid_graph(), np.ones((9, 36, 2)))
        )
    elif input_name == "text_features":
        path = release / "text/rxr_train/000003_te_text_features.npz"
        write_archive(path, features=np.ones((3, 8), np.float32))
    else:
        path = release / "traces/rxr_train" / format_trace_name("3", "guide")
        write_archive(path, **dict(np.load(path)) | {"text_masks": np.ones((3, 3))})


@pytest.mark.parametrize(
    "input_name", ["graphs.grid", "examples", "views", "text_features", "pose_traces"]
)
def test_resume_rejects_changed_input(cli, release_copy, run_directory, input_name):
    replace_input(release_copy, input_name)
    assert f"({input_name} was" in cli.error(*build_train_arguments(release_copy, run_directory))


def test_format_1_run_resumes_over_moved_inputs_and_is_upgraded(
    cli, release_copy, run_directory, tmp_path
):
    output_directory = shutil.copytree(run_directory, tmp_path / "run")
    config_path = output_directory / "rxr_run.json"
    expected_config = json.loads(config_path.read_text())
    text_path = release_copy / "text/rxr_train/000001_en_text_features.npz"
    features = np.load(text_path)["features"]
    np.savez_compressed(text_path, features=features)
    legacy_config = expected_config | {"format_version": 1, "text": [zlib.crc32(features)]}
    for key in "graphs", "text_features", "pose_traces":
        del legacy_config[key]
    config_path.write_text(json.dumps(legacy_config | {"traces": 2}))
    assert "traces was 2" in cli.error(*build_train_arguments(release_copy, output_directory))
    config_path.write_text(json.dumps(legacy_config | {"traces": 3}))
    assert cli.json(*build_train_arguments(release_copy, output_directory))["resumed_from"] == 200
    assert json.loads(config_path.read_text()) == expected_config


@pytest.mark.parametrize("input_name", ["views", "text_features"])
def test_predict_rejects_other_encoder_unless_allowed(cli, release_copy, run_directory, input_name):
    command = "rxr", "predict", "--agent", run_directory, *build_input_arguments(release_copy)
    replace_input(release_copy, input_name)
    assert "does not come from the encoder" in cli.error(*command)
    assert cli.json(*command, "--allow-other-features")["episodes"] == 3


def test_policy_gradient_is_weighted_by_advantage(monkeypatch):
    """Both agents stop at step 0. The sampled agent is then 2 m from its goal."""
    graphs, nodes = GraphIndex([create_grid_graph()], None).batched_graphs, np.zeros((1, 2), int)
    batch = losses.Batch(None, np.array([[0, 1]] * 2), np.array([2, 2]))

    def compute_total_loss(logprob):
        value, logits = np.array([[0, 0.3]]), np.zeros((1, 2, 1))
        steps = RolloutSteps(nodes == 0, nodes, nodes, logprob, value, logits, logits)
        monkeypatch.setattr(losses, "run_rollout", lambda *_: steps)
        return compute_loss(None, graphs, batch, None, Experiment())[0]

    gradient = jax.jit(jax.grad(compute_total_loss))(np.zeros((1, 2)))
    np.testing.assert_allclose(gradient, [[-1, -(1 - 2 / 10 - 0.3)]], atol=1e-6)


def test_translation_has_no_text_mask(release, tmp_path):
    """The translation's token count equals the width of the original instruction's text mask."""
    write_archive(
        release / "text/rxr_train/000001_hi_text_features.npz", features=np.ones((3, 8), "f")
    )
    translated = write_json_lines(
        tmp_path / "hi.jsonl", [create_guide(1, "abc", "hi-IN", "पूर्व जाइए")]
    )
    batches = create_trainer(release, "grounded", [translated], train={"text_attention": 1}).batches
    examples = [
        example
        for example in batches._examples
        if example.trace_name == format_trace_name("1", "guide")
    ]
    view_masks, text_masks = batches._masks.create_batch(examples, np.ones((2, 3), bool))
    assert view_masks.any((0, 2)).all() and text_masks.any((0, 2)).tolist() == [True, False]


def test_reward_is_ndtw_gain_plus_terminal_reward():
    graph, reference = create_grid_graph(), [0, 1, 2, 5]
    paths = [[0, 3, 4, 5, 8], [0, 1], [0]]
    nodes = np.array([(visited[1:] + visited[-1:] * 5)[:5] for visited in paths]).T
    active = np.arange(5)[:, None] < [len(visited) for visited in paths]
    graphs = GraphIndex([create_grid_graph("other", side=2), graph], None).batched_graphs
    steps, path = RolloutSteps(active, 4 + nodes, *[None] * 5), 4 + np.array([[*reference, 5]] * 3)
    rewards = np.array(jax.jit(compute_rewards)(graphs, steps, path, np.array([4] * 3), 10))
    for visited, actual in zip(paths, rewards.T, strict=True):
        distances = graph.distances[np.ix_(visited, reference)]
        gains = np.diff([compute_ndtw(distances[: end + 1]) for end in range(len(visited))])
        expected = [*gains, 1 - distances[-1, -1] / 10, *[0] * (5 - len(visited))]
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert jax.jit(compute_returns)(np.array([[1.0], [2], [4]]), 0.5).ravel().tolist() == [3, 4, 4]


def test_attention_loss_is_negative_log_probability_of_mask():
    logits = np.log([[[1.0, 2, 5], [1, 1, 1]]])
    mask = np.array([[[True, True, False], [False] * 3]])
    assert jax.jit(compute_attention_loss)(logits, mask) == pytest.approx(-math.log(3 / 8))


def test_move_features_contain_view_and_relative_heading(release):
    graphs = GraphIndex([create_grid_graph()], release / "views.tsv").batched_graphs
    observation = jax.jit(type(graphs).observe)(graphs, np.array([0]), np.array([math.pi / 2]), 1)
    east, north = np.array(observation.moves)[0, :2]
    assert np.array(observation.move_mask)[0].tolist() == [True, True, False, False]
    np.testing.assert_allclose([east, north], np.array(observation.views)[0, [15, 12]], atol=1e-5)
    assert (east[2], north[2]) == pytest.approx((0, -1), abs=1e-6)


@pytest.mark.parametrize(
    ("config", "example_count", "token_shape", "view_width"),
    [
        ("paper", 6, (512, 8), 2),
        ("monolingual", 2, (512, 8), 2),
        ("grounded", 6, (512, 8), 2),
        ("language_only", 6, (512, 8), 0),
        ("vision_only", 6, (1,), 2),
        ("multitask", 7, (2,), 2),
        ("small", 3, (2,), 2),
        ("small_r2r", 3, (2,), 0),
    ],
)
def test_shipped_config_builds_expected_batch(
    release, tmp_path, config, example_count, token_shape, view_width
):
    trainer = create_trainer(
        release, config, [write_r2r_annotations(tmp_path)] * (config == "multitask")
    )
    batch = trainer.batches[0]
    assert (trainer.example_count, trainer.metadata.view_width) == (example_count, view_width)
    assert batch.start.text.tokens.shape == (32, *token_shape)
    assert (batch.view_mask is not None) == (config == "grounded")
    if config == "multitask":
        assert (batch.length == 2).sum() == 16
    if config in ("vision_only", "small_r2r"):  # no other test traces these agent variants

        def compute_metrics(batch, key):
            agent = Agent(trainer.metadata, nnx.Rngs(key))
            return compute_loss(agent, trainer.batched_graphs, batch, key, trainer.experiment)[1]

        assert jax.eval_shape(compute_metrics, batch, jax.random.key(0))["loss"].shape == ()


def test_epoch_contains_each_guide_follower_and_translation_once(release, tmp_path):
    translation_path = write_json_lines(
        tmp_path / "hi.jsonl", [create_guide(1, "abc", "hi-IN", "पूर्व जाइए")]
    )
    trainer = create_trainer(
        release, "small", [translation_path], train={"paths": "both", "batch_size": 8}
    )
    assert (
        sorted(trainer.batches.get_indices(0))
        == sorted(trainer.batches.get_indices(1))
        == [*range(8)]
    )
    assert trainer.batches.get_indices(0) != trainer.batches.get_indices(1)
    assert trainer.metadata.words == ("जाइए",)
    assert (
        create_trainer(release, train={"paths": "follower", "languages": "te"}).example_count == 1
    )


def test_split_words_preserves_vowel_signs():
    assert split_words("Turn, बाएँ मुड़िए। కుడికి.") == ["turn", ",", "बाएँ", "मुड़िए", "।", "కుడికి", "."]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.agent.depth=2", "unknown setting 'agent.depth'"),
        ("--config.train.batch_size=5", "multiple of 2"),
        ("--config.train.paths=guide", "omit --followers"),
        ("--config.train.r2r_share=0.5", "needs annotations of both R2R and RxR"),
        ("--config.agent.text=words", "text_attention needs agent.text=features"),
        ("--text-features={}/graphs", "lacks the text features 000001_en_text_features.npz"),
        ("--pose-traces={}/graphs", "has none of the examples' pose traces"),
        ("--view-features={}/guide.jsonl.gz", "line 1 lacks 6 tab-separated fields"),
    ],
)
def test_invalid_flag_is_rejected_before_any_write(cli, release, tmp_path, flag, message):
    assert message in cli.error(
        *build_train_arguments(release, tmp_path / "run"), flag.format(release)
    )
    assert not (tmp_path / "run").exists()


def test_incompatible_views_and_checkpoints_are_rejected(cli, release, run_directory, tmp_path):
    command = "rxr", "predict", "--agent", run_directory, *build_input_arguments(release)
    write_text(tmp_path / "wide.tsv", format_view_lines(create_grid_graph(), np.ones((9, 36, 3))))
    assert "feature width 3, expected 2" in cli.error(
        *command, "--view-features", tmp_path / "wide.tsv"
    )
    assert "needs --view-features" in cli.error(*command[:8])
    assert "is not an agent" in cli.error(*command, "--agent", tmp_path / "wide.tsv")
    with pytest.raises(InputError, match="has no views of a in other"):
        read_views(tmp_path / "wide.tsv", [create_grid_graph("other")])
    write_text(
        tmp_path / "nan.tsv", format_view_lines(create_grid_graph(), np.full((9, 36, 3), np.nan))
    )
    with pytest.raises(InputError, match="line 1 does not hold 36 views of finite"):
        read_views(tmp_path / "nan.tsv", [create_grid_graph()])
