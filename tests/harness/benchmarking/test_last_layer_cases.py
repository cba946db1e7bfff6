"""Tests the cases of the fused last layer and of the language model's training step, and their peers."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

from softwarp.system import driver
from softwarp_harness.benchmarking import measure, validation
from softwarp_harness.cases import Case
from softwarp_harness.implementations import PEERS, SOFTWARP, Implementation
from softwarp_harness.implementations.interchange import to_host, to_library
from softwarp_harness.implementations.staging import bind_inputs
from softwarp_harness.tracking.timed_cases import list_timed_series

STEP_SHAPE = 3, 7, 24
requires_torch_device = pytest.mark.usefixtures("skip_without_torch_device")


@pytest.fixture
def skip_without_torch_device():
    torch = pytest.importorskip("torch")
    if not driver.is_simulating() and not torch.cuda.is_available():
        pytest.skip("PyTorch cannot use this GPU")


def test_list_timed_series_has_the_shapes_of_the_last_layer_variants():
    assert list_timed_series("linear_cross_entropy_ignored")["bfloat16", "8192x128256"].shape == (8192, 128256)
    assert list_timed_series("language_model_step")["bfloat16", "16x1024x50257"].shape == (16, 1024, 50257)
    assert ("bfloat16", "8192x128256") in list_timed_series("linear_gather_log_softmax")
    case = list_timed_series("linear_cross_entropy_768")["bfloat16", "16384x50257"]
    assert case._replace(shape=(2, 50257)).make_inputs()[1].shape == (50257, 768)


@pytest.mark.needs_gpu
def test_make_device_inputs_ignores_nine_of_ten_rows_even_if_it_would_repeat_rows(monkeypatch):
    monkeypatch.setattr(measure, "_MAX_GENERATED_ELEMENTS", 0)
    *_, labels = measure.make_device_inputs(Case("linear_cross_entropy_ignored", "float32", (45, 10)))
    assert np.flatnonzero(to_host(labels) != -100).tolist() == [0, 10, 20, 30, 40]


@pytest.mark.gpu
@requires_torch_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        ("linear_cross_entropy_ignored", (45, 24)),
        ("linear_gather_log_softmax", STEP_SHAPE),
        ("language_model_step", STEP_SHAPE),
    ],
)
def test_measure_case_accepts_softwarp_and_pytorch_when_validating_one_row_at_a_time(
    operation, shape, dtype, monkeypatch
):
    monkeypatch.setattr(validation, "_CHUNK_ELEMENTS", 1)
    outcomes = measure.measure_case(Case(operation, dtype, shape), [SOFTWARP, PEERS["PyTorch"]], False).outcomes
    assert [outcome.status for outcome in outcomes.values()] == ["ok", "ok"], outcomes


@pytest.mark.gpu
@requires_torch_device
@pytest.mark.skipif(not find_spec("trl"), reason="TRL is not installed")
@pytest.mark.parametrize(
    "operation",
    ["linear_cross_entropy_ignored", "linear_token_stats", "linear_distillation_loss", "language_model_step"],
)
def test_measure_case_accepts_trl(operation):
    outcome = measure.measure_case(Case(operation, "float32", STEP_SHAPE), [PEERS["TRL"]], False).outcomes["TRL"]
    assert outcome.status == "ok", outcome.note


@requires_torch_device
@pytest.mark.parametrize("detached_index", [0, 1])
def test_measure_case_rejects_a_step_whose_head_halves_a_gradient(detached_index):
    from softwarp_harness.implementations.language_model import make_language_model_step
    from softwarp_harness.implementations.peers.pytorch import compute_linear_loss

    def compute_faulty_loss(*tensors):
        tensors = list(tensors)
        tensors[detached_index] = (tensors[detached_index] + tensors[detached_index].detach()) / 2
        return compute_linear_loss(*tensors)

    faulty = Implementation("faulty", "torch", lambda operation: make_language_model_step(compute_faulty_loss))
    measurement = measure.measure_case(Case("language_model_step", "bfloat16", STEP_SHAPE), [faulty], False)
    assert measurement.outcomes["faulty"].status == "wrong"


def test_language_model_step_lowers_the_loss_and_leaves_its_inputs_unchanged():
    pytest.importorskip("torch")
    case = Case("language_model_step", "float32", STEP_SHAPE)
    arrays = case.make_inputs()
    tensors = list(map(partial(to_library, library="torch"), arrays))
    run_step = bind_inputs(PEERS["PyTorch"].get_function(case.operation), tensors)
    first_loss, second_loss = (run_step()[0] for _ in range(2))
    assert second_loss < first_loss
    np.testing.assert_equal(arrays, case.make_inputs())
