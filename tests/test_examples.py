"""These tests check each example's claim on a shorter run, with NumPy arrays because the emulator has no cuBLAS."""

from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from matplotlib.image import imread

from softwarp.planning.thresholds import Thresholds, override_thresholds
from support import FEW_THREADS, SPECIALIZED

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _use_one_thread_per_row():
    """Avoid the generic kernels, whose several threads per row take twice as long to simulate."""
    with override_thresholds(SPECIALIZED._replace(**FEW_THREADS) if FEW_THREADS else Thresholds()):
        yield


@pytest.fixture
def load_example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    return import_module


def assert_report_has_text_and_plot(example, capsys, *results, expected_text):
    example.report_results(*results)
    printed, plot = capsys.readouterr().out, Path(f"{example.__name__}.png").resolve()
    assert expected_text in printed
    assert str(plot) in printed
    assert imread(plot)[..., :3].std() > 0


def test_classifier_example_reaches_held_out_accuracy(load_example, capsys):
    example = load_example("classifier")
    results = example.run_experiment(np, epochs=4)
    linear, relu = results["Softmax regression"], results["ReLU network"]
    assert linear.confusion.sum() == relu.confusion.sum() == 450
    assert linear.accuracy >= 0.94
    assert relu.accuracy >= 0.96
    assert_report_has_text_and_plot(example, capsys, results, expected_text=f"{relu.accuracy:.1%}")


def test_vanishing_gradients_example_shrinks_gradients_with_sigmoid_only(load_example, capsys):
    example = load_example("vanishing_gradients")
    results = example.run_experiment(np, hidden_layers=4, epochs=1)
    sigmoid, relu = results["Sigmoid"], results["ReLU"]
    assert (np.diff(sigmoid.gradient_norms) > 0).all()
    assert sigmoid.gradient_norm_ratio < 0.05
    assert 0.3 < relu.gradient_norm_ratio < 3
    assert sigmoid.final_loss == pytest.approx(np.log(10), abs=0.1)
    assert relu.final_loss < 1.9
    assert_report_has_text_and_plot(example, capsys, results, expected_text=f"{relu.final_loss:.3f}")


def test_maximum_entropy_example_has_equal_entropy_and_cross_entropy_at_optimum(load_example, capsys):
    example = load_example("maximum_entropy")
    fit = example.fit_regression(np, sample_count=200)
    assert fit.accuracy < 0.9  # on separable data both entropies would tend to 0, and agree trivially
    assert fit.max_moment_error < 1e-7
    assert abs(fit.entropies[0] - fit.cross_entropies[0]) > 0.1
    assert fit.entropies[-1] == pytest.approx(fit.cross_entropies[-1], abs=1e-6)
    assert -fit.log_likelihood == pytest.approx(fit.cross_entropies[-1], abs=1e-12)
    assert fit.mixture_entropies[1:].max() < fit.entropies[-1]

    boltzmann = example.compute_boltzmann(np, steps=5)
    assert boltzmann.probabilities[0] == pytest.approx([1, 0, 0, 0])
    assert boltzmann.probabilities[-1] == pytest.approx(np.divide(example.DEGENERACIES, 16), abs=0.01)
    assert (np.diff(boltzmann.entropies) > 0).all()
    mean_energies = boltzmann.probabilities @ example.ENERGIES
    assert boltzmann.entropies == pytest.approx(
        boltzmann.log_partitions + mean_energies / boltzmann.temperatures, abs=1e-12
    )
    assert_report_has_text_and_plot(example, capsys, fit, boltzmann, expected_text=f"{fit.entropies[-1]:.10f}")


def test_language_model_example_matches_pytorch_loss_curve(load_example, capsys):
    pytest.importorskip("torch")
    example = load_example("language_model")
    curves = example.run_experiment(steps=15)
    for curve in curves.values():
        assert curve == pytest.approx(curves["PyTorch"], abs=1e-4)
        assert curve[-1] < 0.8 * curve[0]
    assert_report_has_text_and_plot(example, capsys, curves, expected_text=f"{curves['PyTorch'][-1]:.4f}")


@pytest.mark.needs_gpu
@pytest.mark.filterwarnings("error:.*keeps its logits")
def test_fine_tuning_example_with_patch_matches_unpatched_loss_curve(load_example, capsys):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    example = load_example("fine_tuning")
    try:
        transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} is unavailable: {error}")
    with mock.patch("softwarp.transformers.loss.cross_entropy", side_effect=AssertionError("the loss was not fused")):
        curves = example.run_experiment(steps=2)
    unpatched, patched = curves.values()
    assert len(unpatched) == 2
    assert patched == pytest.approx(unpatched, rel=1e-4)
    assert_report_has_text_and_plot(example, capsys, curves, expected_text=f"{unpatched[-1]:.4f}")
