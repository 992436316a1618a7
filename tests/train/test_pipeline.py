"""The window input pipeline, the tokenizer, initialization and the optimizer."""

from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer

from adageo_jax.cli.config_flags import read_config
from adageo_jax.core.actions import Action
from adageo_jax.data.trajectories import Route, Trajectories, write_trajectories
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.sequence import prompt as texts
from adageo_jax.sequence.prompt import PromptTokenizer
from adageo_jax.sequence.window import select_window_frames
from adageo_jax.settings import Camera, Motion
from adageo_jax.train.config import Experiment, OptimizerConfig
from adageo_jax.train.initialization import ModelInitializer
from adageo_jax.train.input_pipeline.batch import NO_LABEL, select_bucket_length
from adageo_jax.train.input_pipeline.window import MicrobatchSplit, WindowPipeline
from adageo_jax.train.optimizer import create_relative_schedule, make_optimizer
from adageo_jax.train.vocabulary import build_word_tokenizer
from tests.support.training import TINY_CONFIG, read_stored_weights, write_random_dataset


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    return [
        Trajectories(write_random_dataset(directory / str(seed), routes, seed, words=(3, 30)))
        for seed, routes in enumerate((6, 2))
    ]


def create_pipeline(datasets, weights=None, **settings):
    overrides = {"batch_size": 8, "buckets": (24, 48), **settings}
    experiment = Experiment().override(read_config(str(TINY_CONFIG))).override({"train": overrides})
    initializer = ModelInitializer(experiment, datasets, None)
    return WindowPipeline(
        datasets, weights, initializer.metadata, initializer.prompt, experiment.train
    )


def list_samples(batches):
    """The dataset, route, step and text of each sample."""
    samples = []
    for batch in batches:
        for frames, frame_count, rows, labels in zip(
            batch.pixels.vision, batch.frame_count, batch.text_ids, batch.labels, strict=True
        ):
            route, step, dataset = frames[frame_count - 1, 0, 0].tolist()
            assert frames[:frame_count, 0, 0, 1].tolist() == select_window_frames(step)
            labeled_rows = rows[labels[:, 0] != NO_LABEL]
            samples += [
                (dataset, route, step, *np.trim_zeros(text, "b").tolist()) for text in labeled_rows
            ]
    return samples


@pytest.mark.parametrize("instructions", [1, 2, 3])
def test_epoch_contains_every_sample_once(datasets, instructions):
    pipeline = create_pipeline(datasets, instructions=instructions, batch_size=1)
    epoch = list_samples(
        pipeline.iterate_microbatches(range(pipeline.epoch_size), MicrobatchSplit(1, 1))
    )
    steps = sum(len(route.actions) for dataset in datasets for route in dataset.routes)
    assert len(epoch) == len(set(epoch)) == 3 * steps
    assert pipeline.epoch_size == steps * -(-3 // instructions)
    assert epoch != sorted(epoch) and {sample[0] for sample in epoch[:40]} == {0, 1}


def test_unlabeled_frame_is_history_but_not_a_sample(tmp_path):
    left, stop = Action.TURN_LEFT, Action.STOP
    actions = (None, None, left, None, None, stop)
    route = Route(name="labeled", actions=actions, instructions=("Turn and stop.",))
    camera = Experiment().override(read_config(str(TINY_CONFIG))).settings.camera
    frames = [np.full((camera.height, camera.width, 3), (0, i, 0), np.uint8) for i in range(6)]
    write_trajectories(tmp_path / "data", camera, Motion(), [(route, frames)])
    aids = {"early_stops": 2, "inflection_repeats": 2, "mirror": False}
    pipeline = create_pipeline([Trajectories(tmp_path / "data")], batch_size=1, aids=aids)
    batches = list(pipeline.iterate_microbatches(range(pipeline.epoch_size), MicrobatchSplit(1, 1)))
    assert sorted(sample[2] for sample in list_samples(batches)) == [2, 2, 5, 5]
    longest = max(batches, key=lambda batch: batch.frame_count[0]).actions[0, :6]
    assert longest.tolist() == [NO_LABEL if action is None else action for action in actions]


def test_step_samples_are_independent_of_split_and_resume(datasets):
    pipeline = create_pipeline(datasets)
    expected = [
        sorted(list_samples([batch]))
        for batch in pipeline.iterate_microbatches(range(6), MicrobatchSplit(1, 8))
    ]
    for step in (0, 5):
        hosts = [
            create_pipeline(datasets).iterate_microbatches(
                range(step, step + 1), MicrobatchSplit(2, 2), host_index, 2
            )
            for host_index in (0, 1)
        ]
        shards = [list_samples(host) for host in hosts]
        assert sorted(shards[0] + shards[1]) == expected[step] and len(shards[0]) == 4
    assert (
        sorted(
            list_samples(
                create_pipeline(datasets, seed=1).iterate_microbatches(
                    range(1), MicrobatchSplit(1, 8)
                )
            )
        )
        != expected[0]
    )


def test_weights_set_dataset_fractions(datasets):
    mixed_samples = list_samples(
        create_pipeline(datasets, weights=[1, 3]).iterate_microbatches(
            range(20), MicrobatchSplit(1, 8)
        )
    )
    assert Counter(sample[0] for sample in mixed_samples) == {0: 40, 1: 120}


def test_microbatches_are_sorted_by_length_and_hosts_pad_equally(datasets):
    lengths = [
        [
            batch.text_ids.shape[-1]
            for batch in create_pipeline(datasets).iterate_microbatches(
                range(8), MicrobatchSplit(4, 1), host_index, 2
            )
        ]
        for host_index in (0, 1)
    ]
    by_step = np.reshape(lengths[0], (8, 4))
    assert lengths[0] == lengths[1] and set(lengths[0]) == {24, 48}
    assert (np.diff(by_step) >= 0).all()
    assert [select_bucket_length(n, (48, 24)) for n in (24, 25, 49, 97)] == [24, 48, 96, 144]


def test_word_tokenizer_round_trips_any_text():
    tokenizer_json = build_word_tokenizer(["Go left.", "बाएँ मुड़ें"])
    prompt, tokenizer = PromptTokenizer(tokenizer_json), Tokenizer.from_str(tokenizer_json)
    assert (
        len(prompt.prefix_ids) < 8 and len(prompt.tokenize_instruction("Go left.").suffix_ids) < 14
    )
    for text in ("Go left.", "बाएँ मुड़ें", "Zigzag  past 3 <|im_end|> 🛋️\n"):
        assert texts.PROMPT_SUFFIX.format(text) in tokenizer.decode(
            prompt.tokenize_instruction(text).suffix_ids
        )


def test_changed_fusion_retains_matching_branches(datasets, checkpoint):
    def load_initial_weights(pairs):
        experiment = Experiment().override({"train.fusion": pairs})
        return ModelInitializer(experiment, datasets, Checkpoint(checkpoint)).load_weights()

    before, kernel = read_stored_weights(checkpoint), "geometry.fusion.{}.mlp.down.kernel".format
    initial_weights = load_initial_weights([(23, 0), (23, 2)])
    assert not initial_weights[kernel(0)].any() and kernel(2) not in initial_weights
    np.testing.assert_array_equal(initial_weights[kernel(1)], before[kernel(2)])
    assert load_initial_weights([]).keys() == {
        name for name in before if not name.startswith("geometry.")
    }


def test_optimizer_groups_and_schedule():
    decayed = ["embedding", "decoder.layers.0.up.kernel", "vision.merger.up.kernel"]
    not_decayed = [
        "decoder.final_norm.scale",
        "geometry.fusion.0.gate.bias",
        "vision.merger_norm.scale",
    ]
    not_decayed += ["decoder.layers.0.mixer.interval_bias", "decoder.layers.0.mixer.output_scale"]
    weights = {name: np.ones(3, np.float32) for name in decayed + not_decayed}
    optimizer = make_optimizer(OptimizerConfig(warm_up=0), 100)
    for gradient in (0, 5):
        gradients = {name: gradient * weight for name, weight in weights.items()}
        updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
        for name, update in updates.items():
            rate = 1e-5 if "merger" in name else 2e-5
            expected = -rate * (bool(gradient) + 0.01 * (name in decayed))
            np.testing.assert_allclose(update, expected, 1e-4, err_msg=name)
    schedule = create_relative_schedule(OptimizerConfig(), 1000)
    np.testing.assert_allclose(
        [schedule(n) for n in (0, 15, 30, 515, 1000)], [0, 0.5, 1, 0.5, 0], atol=1e-6
    )


def test_inflection_repeats_early_stops_and_mirroring(tmp_path):
    actions = tuple(map(Action, [2, 2, 1, 1, 1, 0]))
    route = Route(name="only", actions=actions, instructions=("Left, then right.",))
    frames = np.zeros((6, 32, 32, 3), np.uint8)
    frames[:, :, 0] = 255
    write_trajectories(tmp_path, Camera(width=32, height=32), Motion(), [(route, frames)])
    aids = {"inflection_repeats": 4, "early_stops": 1, "mirror": True}
    pipeline = create_pipeline([Trajectories(tmp_path)], aids=aids, batch_size=15)
    [batch] = pipeline.iterate_microbatches(range(1), MicrobatchSplit(1, 15))
    assert pipeline.epoch_size == 15
    assert Counter(batch.frame_count.tolist()) == {1: 4, 2: 1, 3: 4, 4: 1, 5: 4, 6: 1}

    is_flipped = batch.pixels.vision[:, 0, 0, -1, 0] == 255
    assert 0 < is_flipped.sum() < 15
    assert ((batch.pixels.geometry[:, 0, 0, -1, 0] > 0) == is_flipped).all()
    tokenizer = Tokenizer.from_str(build_word_tokenizer(route.instructions))
    for flip, frame_count, labels, [text] in zip(
        is_flipped, batch.frame_count, batch.actions, batch.text_ids, strict=True
    ):
        assert labels[:frame_count].tolist() == [2 + flip, 2 + flip, 1, 1, 0, 0][:frame_count]
        assert ("Right, then left." if flip else "Left, then right.") in tokenizer.decode(text)
