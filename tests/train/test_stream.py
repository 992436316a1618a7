"""The stream layout: training on complete episodes matches step-by-step inference."""

import json

import jax
import numpy as np
import pytest

import adageo_jax
from adageo_client import Client
from adageo_jax.data.shards import encode_image
from adageo_jax.data.trajectories import Trajectories
from adageo_jax.ops.linear_algebra import compute_einsum
from adageo_jax.policy.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    CheckpointMetadata,
    write_checkpoint,
)
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.sim.houses.simulator import HouseSimulator
from adageo_jax.train.config import Experiment
from adageo_jax.train.input_pipeline.stream import StreamPipeline
from adageo_jax.train.input_pipeline.window import MicrobatchSplit
from adageo_jax.train.train_step import MicrobatchRunner
from tests.support.agents import record_compilations
from tests.support.generated import (
    build_eval_arguments,
    get_house_dataset,
    iterate_episode_cases,
    read_result_rows,
)
from tests.support.serving import start_test_server
from tests.support.training import (
    GradientCalculator,
    build_train_arguments,
    read_curves,
    read_stored_weights,
    run_and_stop_two_hosts,
    write_random_dataset,
)

SETTINGS = {"dtype": "float32", "memory.budget": 0, "max_steps": 16}
STREAM_OVERRIDES = {"layout": "stream", "stream.frames": 3, "stream.chunk": 4}


def write_stream_checkpoint(source, out, frame_count, settings):
    """Copies the weights of `source` into a checkpoint with the stream layout."""
    stored = Checkpoint(source)
    settings = stored.manifest.settings.override(settings)
    metadata = CheckpointMetadata(
        model=stored.manifest.model, settings=settings, min_pixels=1024, stream_frames=frame_count
    )
    out.mkdir()
    write_checkpoint(out, metadata, stored.read_tokenizer(), read_stored_weights(source))
    return out


def create_pipeline(data, directory, **training):
    stored = Checkpoint(directory)
    experiment = Experiment().override({"train": STREAM_OVERRIDES | training})
    prompt = PromptTokenizer(stored.read_tokenizer())
    return StreamPipeline([Trajectories(data)], None, stored.manifest, prompt, experiment.train)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_random_dataset(tmp_path_factory.mktemp("stream") / "data", size=(64, 64))


@pytest.fixture(scope="module")
def stream_checkpoint(tiny_checkpoint, tmp_path_factory):
    camera = {"camera.width": 64, "camera.height": 64, "max_steps": 16}
    return write_stream_checkpoint(
        tiny_checkpoint, tmp_path_factory.mktemp("stream") / "stream_checkpoint", 3, camera
    )


@pytest.mark.slow
def test_training_logprobs_match_inference(checkpoint, data, tmp_path):
    """Episodes exceed the attention window, the chunk and the cache budget, and share slots."""
    model = Checkpoint(checkpoint).manifest.model
    layers = model.geometry.vggt.aggregator.depth
    settings = SETTINGS | {"memory.budget": 70 * layers, "camera.width": 64, "camera.height": 64}
    directory = write_stream_checkpoint(checkpoint, tmp_path / "stream", 3, settings)
    calculator = GradientCalculator(
        directory, **settings, train=STREAM_OVERRIDES | {"buckets": (128,)}
    )
    pipeline = create_pipeline(data, directory, batch_size=4, buckets=(128,))
    split, prompt = MicrobatchSplit(2, 2), calculator.prompt

    @jax.jit
    def compute_logprobs(carry, trained, inputs):
        navigator = calculator.partition.create_model(trained | inputs.frozen)
        output = calculator.functions.forward(navigator, inputs.batch, inputs.features, carry)
        positions, token_ids = prompt.codec.get_logit_indices()
        hidden = navigator.decoder.final_norm(output.answers)[:, :, positions]
        head = (navigator.head or navigator.embedding)[token_ids]
        logits = compute_einsum("lfad,ad->lfa", hidden, head)
        return prompt.codec.compute_logprobs(logits)[..., 0, :], output.carry

    policy = adageo_jax.load(directory)
    runner = MicrobatchRunner(calculator.functions, calculator.trained, calculator.frozen)
    episodes, steps = {}, 0
    chunks = pipeline.iterate_microbatches(range(1), split)
    for chunk, cursors in zip(chunks, pipeline.get_schedule(0, split), strict=True):
        inputs = runner.compute_loss_inputs(calculator.trained, chunk)
        logprobs, runner.carry = compute_logprobs(runner.carry, calculator.trained, inputs)
        for slot, cursor in enumerate(cursors):
            if cursor is None:
                continue
            sample, start_step = cursor
            dataset, route_index, step_indices = sample.window[:3]
            if not start_step:
                texts = dataset.routes[route_index].instructions
                ids = [prompt.tokenize_instruction(text).ids for text in texts]
                episodes[slot] = policy.start(texts[ids.index(sample.instruction.ids)])
            rows = np.asarray(logprobs[slot])
            for row, step_index in zip(rows, step_indices[start_step:], strict=False):
                expected = episodes[slot].step(dataset.frame(route_index, step_index)).logprobs
                np.testing.assert_allclose(row, expected, atol=1e-4)
                steps += 1
    longest = max(episodes.values(), key=lambda episode: episode.steps)
    assert steps > 30 and longest.steps > 8
    assert all(len(ids) <= ids.max() for ids in longest.kept_tokens())  # every layer has evicted


def test_step_contains_each_episode_frame_once_in_order(data, stream_checkpoint):
    def list_episodes(split, hosts):
        pipeline, episodes = create_pipeline(data, stream_checkpoint, batch_size=18), []
        for host in range(hosts):
            slots = {}
            for chunk in pipeline.iterate_microbatches(range(1), split, host, hosts):
                for slot, actions in enumerate(chunk.actions):
                    if not chunk.start_step[slot] and actions[0] >= 0:
                        slots[slot] = [tuple(chunk.text_ids[slot, : chunk.text_length[slot]])]
                        episodes.append(slots[slot])
                    if actions[0] >= 0:
                        slots[slot] += actions[actions >= 0].tolist()
        return sorted(episodes)

    prompt = PromptTokenizer(Checkpoint(stream_checkpoint).read_tokenizer())
    expected = sorted(
        [(*prompt.prefix_ids, *prompt.tokenize_instruction(text).suffix_ids[:-1]), *route.actions]
        for route in Trajectories(data).routes
        for text in route.instructions
    )
    assert (
        list_episodes(MicrobatchSplit(9, 2), 1)
        == list_episodes(MicrobatchSplit(3, 3), 2)
        == expected
    )


@pytest.mark.parametrize("mirror", [False, True])
def test_labels_encode_actions_and_inflections_are_upweighted(data, stream_checkpoint, mirror):
    aids = {"aids.inflection_repeats": 3, "aids.mirror": mirror, "stream.chunk": 16}
    pipeline, mirror_flags = create_pipeline(data, stream_checkpoint, batch_size=18, **aids), set()
    [chunk] = pipeline.iterate_microbatches(range(1), MicrobatchSplit(1, 18))
    prompt = PromptTokenizer(Checkpoint(stream_checkpoint).read_tokenizer())
    for slot, actions in enumerate(chunk.actions):
        actions = actions[actions >= 0]
        words = [[prompt.get_token_text(t) for t in pair if t >= 0] for pair in chunk.labels[slot]]
        expected = [["STOP"], ["MOVE"], ["TURN", "_LEFT"], ["TURN", "_RIGHT"]]
        assert list(filter(None, words)) == [expected[action] for action in actions]
        weights = np.where(np.diff(actions, prepend=-1), 3, 1)
        np.testing.assert_array_equal(np.trim_zeros(chunk.label_weights[slot, :, 0]), weights)
        # The red channel encodes the stored action, and the first pixel has the step index.
        frames = chunk.pixels.vision[slot, : len(actions)]
        mirror_flags.add(flip := frames[:, 0, 0, 1].tolist() != list(range(len(actions))))
        stored = frames[:, 1, 1, 0] // 60
        np.testing.assert_array_equal(np.array([0, 1, 3, 2])[stored] if flip else stored, actions)
    assert mirror_flags == {False, mirror}


@pytest.mark.slow
def test_stream_run_learns_resumes_distributes_and_has_constant_memory(data, tmp_path, cli):
    """The task is learnable because each frame's red channel encodes the action."""
    run, settings = (
        tmp_path / "run",
        STREAM_OVERRIDES | {"batch_size": 8, "steps": 40, "save_every": 20},
    )
    flags = build_train_arguments(data, run, **settings)
    result = cli.json(*flags)
    assert result["figures"]["train/accuracy"] > 55  # chance is about 33
    manifest = json.loads((run / "checkpoints/40/adageo.json").read_text())
    assert (manifest["format_version"], manifest["stream_frames"]) == (FORMAT_VERSION, 3)

    before = read_stored_weights(result["checkpoint"])
    for part in "state", "checkpoints":
        (run / part / "40").rename(tmp_path / part)
    assert cli.json(*flags)["resumed_from"] == 20
    jax.tree.map(np.testing.assert_array_equal, read_stored_weights(result["checkpoint"]), before)

    distributed_flags = build_train_arguments(
        data, tmp_path / "hosts", **settings, micro_batch=2, remat="none"
    )
    run_and_stop_two_hosts(distributed_flags)
    distributed_losses, expected_losses = (
        [*read_curves(directory)["train/loss"].values()] for directory in (tmp_path / "hosts", run)
    )
    assert distributed_losses == pytest.approx(expected_losses[:9], rel=1e-3)

    episode = adageo_jax.load(result["checkpoint"]).start("go left")
    frame = Trajectories(data).frame(0, 0)
    episode.step(frame)
    episode.step(frame)
    live_bytes = sum(array.nbytes for array in jax.live_arrays())
    with record_compilations() as events:
        for _ in range(40):
            episode.step(frame)
    assert not events and sum(array.nbytes for array in jax.live_arrays()) <= live_bytes


@pytest.mark.slow
def test_eval_replay_and_serve_take_the_layout_from_the_checkpoint(
    stream_checkpoint, tiny_checkpoint, tmp_path, cli
):
    run, policy = tmp_path / "run", adageo_jax.load(stream_checkpoint)
    _, episode, _ = next(iterate_episode_cases())
    cli.json(
        *build_eval_arguments(
            get_house_dataset(), run, "--checkpoint", stream_checkpoint, "--limit=1", "--record=1"
        )
    )
    [row] = read_result_rows(run)
    text, settings = episode.instruction.instruction_text, policy.settings
    [report] = cli.json("report", run, "--out", tmp_path / "report")["runs"]
    assert (report["episodes"], report["recordings"]["embedded"]) == (1, 1)

    house = HouseSimulator(get_house_dataset() / "scenes", settings.camera, settings.motion)
    house.reset(episode)
    files = [tmp_path / f"{step:02}.png" for step in range(len(row["logprobs"]))]
    for file, action in zip(files, row["actions"], strict=False):
        file.write_bytes(encode_image(house.render(), "png"))
        house.step(action)
    assert len(files) > 3  # longer than the attention window

    def replay_frames(checkpoint, frames):
        flags = "--checkpoint", checkpoint, "--frames", frames, "--instruction", text
        return cli.json("replay", *flags)["logprobs"]

    with start_test_server(policy, settings) as server, Client(server.url).open(text) as robot:
        answers = [robot.step(file.read_bytes()).logprobs for file in files]
    for logprobs in answers, replay_frames(stream_checkpoint, tmp_path):
        np.testing.assert_allclose(logprobs, row["logprobs"], atol=1e-4)
    assert not np.allclose(replay_frames(tiny_checkpoint, files[0]), answers[:1], atol=1e-2)


@pytest.mark.slow
def test_lora_config_keeps_stream_checkpoint_settings(data, stream_checkpoint, tmp_path, cli):
    """The documented command for fine-tuning on a robot's recordings."""
    flags = "--config.train.steps=1", "--config.train.batch_size=1", "--config.train.buckets=(24,)"
    result = cli.json(
        "train",
        "--config",
        "lora",
        "--init",
        stream_checkpoint,
        "--data",
        data,
        "--out",
        tmp_path,
        *flags,
    )
    weights_before, after = (
        Checkpoint(stream_checkpoint).manifest,
        Checkpoint(result["checkpoint"]).manifest,
    )
    assert (after.stream_frames, after.settings.max_steps) == (3, 16)
    assert (after.settings, after.model) == (weights_before.settings, weights_before.model)


def test_export_rejects_stream_checkpoint(stream_checkpoint, tmp_path, cli):
    message = cli.error("export", "--checkpoint", stream_checkpoint, "--out", tmp_path / "out")
    assert "stream layout, which the authors' code cannot run" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flag, message",
    [
        ("train.instructions=3", "needs instructions=1"),
        ("max_steps=5", "raise max_steps from 5"),
        ("memory.kind=ghost", "not with ghost"),
    ],
)
def test_unsupported_stream_config_is_rejected(data, tmp_path, cli, flag, message):
    assert message in cli.error(
        *build_train_arguments(data, tmp_path / "run", f"--config.{flag}", **STREAM_OVERRIDES)
    )
    assert not (tmp_path / "run").exists()
