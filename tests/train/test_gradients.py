"""The training loss and its gradients: against the authors' code, and against inference."""

import functools

import jax
import numpy as np
import pytest

from adageo_jax.converters.names import map_tensor_names
from adageo_jax.core.actions import Action
from adageo_jax.models.navigator import create_abstract_navigator
from adageo_jax.train import features
from adageo_jax.train.input_pipeline.batch import collate_windows
from tests.support.recordings import OracleCase
from tests.support.training import GradientCalculator

CASE = OracleCase("train")
TEXTS = [CASE.instruction, "Go left.", "Walk past the table and stop next to the sofa."]


@pytest.fixture(scope="module")
def calculator(checkpoint):
    return GradientCalculator(checkpoint, dtype="float32")


def pad_microbatch(window):
    """Adds an unlabeled window, so that all these tests share one compiled shape."""
    return [window, window._replace(suffixes=[])]


@pytest.mark.slow
def test_loss_and_gradients_match_oracle(calculator):
    window = calculator.create_window(
        CASE.frames, [CASE.instruction], Action[CASE.metadata["target_action"]]
    )
    [totals], gradients = calculator.compute_gradients([pad_microbatch(window)], 3, 128)
    assert totals.label_count == 4
    np.testing.assert_allclose(totals.loss / totals.label_count, CASE.expected["loss"], atol=2e-5)

    tensor_names = map_tensor_names(create_abstract_navigator(calculator.metadata.model))
    recorded = {key.removeprefix("grad_norm/") for key in CASE.expected if "grad_norm/" in key}
    assert {tensor_names[name].name for name in gradients} == recorded and len(recorded) == 147
    compared_count = 0
    for name, gradient in gradients.items():
        norm = CASE.expected[f"grad_norm/{tensor_names[name].name}"]
        np.testing.assert_allclose(np.linalg.norm(gradient.ravel()), norm, 2e-4, err_msg=name)
        if (key := f"grad/{tensor_names[name].name}") in CASE.expected:
            expected = tensor_names[name].to_jax(CASE.expected[key])
            np.testing.assert_allclose(
                gradient, expected, 0, 2e-4 * abs(expected).max(), err_msg=name
            )
            compared_count += 1
    assert compared_count == 13


@pytest.mark.slow
def test_shared_frames_equal_separate_samples(calculator):
    """The second window has padded frames and a padded instruction."""
    samples = [(CASE.frames, TEXTS, Action.TURN_RIGHT), (CASE.frames[:3], TEXTS[1:], Action.STOP)]
    singles = [
        calculator.create_window(frames, [text], action)
        for frames, texts, action in samples
        for text in texts
    ]
    microbatches = singles[:2], singles[2:4], pad_microbatch(singles[4])
    single_totals, expected = calculator.compute_gradients(microbatches, 3, 128)
    [totals], gradients = calculator.compute_gradients(
        [[calculator.create_window(*sample) for sample in samples]], 3, 128
    )

    assert totals.sample_counts.tolist() == [2, 0, 0, 3] and totals.label_count == 3 * 4 + 2 * 3
    np.testing.assert_allclose(totals.loss, sum(single.loss for single in single_totals), 1e-5)
    for name, gradient in gradients.items():
        tolerance = 2e-4 * abs(expected[name]).max()
        np.testing.assert_allclose(gradient, expected[name], 0, tolerance, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU scans over frames")
def test_scanned_features_equal_batched_features(calculator, monkeypatch):
    windows = [
        calculator.create_window(CASE.frames[:count], TEXTS, Action.STOP) for count in (9, 4)
    ]
    batch = collate_windows(windows, calculator.metadata.model, calculator.prompt, 3, 128)
    batched, _ = calculator.functions.compute_features(
        None, calculator.trained, calculator.frozen, batch
    )
    monkeypatch.setattr(features, "_MAX_SMALL_FRAME_PATCHES", 0)
    monkeypatch.delattr(features, "_run_batched_vggt")
    mesh = calculator.functions.batch_sharding.mesh
    scanned = jax.jit(
        functools.partial(features.compute_window_features, calculator.partition, mesh)
    )(calculator.frozen, batch)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), scanned, batched)
