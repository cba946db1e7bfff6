"""Counts the passes over the logits that a loss and its backward function make."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

from softwarp.planning.thresholds import override_thresholds
from softwarp.runtime.execute import execute
from softwarp.system import driver
from support import SPECIALIZED, record_simulation
from torch_support import DEVICE, make_labels, make_normal, torch

import softwarp.torch as F  # isort: skip
from softwarp.torch import grad_prediction, losses, op_registration  # isort: skip

pytestmark = pytest.mark.gpu if not driver.is_simulating() else []
SHAPE = 2, 4096
# Each thread reads the label and the prediction, and those bytes must be negligible.
FEW_THREADS = SPECIALIZED._replace(small_block_threads=32, block_threads=32, min_blocks=1)
SENTINEL = 4096.0  # no gradient in these tests has this value
LABELS = make_labels(5, 2)
PROBABILITIES = make_normal(*SHAPE, seed=2).detach().sigmoid().bfloat16()
LOSSES = {  # each loss, with the number of arrays of the logits' size that it reads
    "cross_entropy": (partial(F.cross_entropy, target=LABELS), 1),
    "with_stats": (lambda x: F.cross_entropy(x, LABELS, return_stats=True)[0], 1),
    "binary": (partial(F.binary_cross_entropy_with_logits, target=PROBABILITIES), 2),
    "distillation": (partial(F.distillation_loss, teacher_logits=PROBABILITIES), 2),
}


@pytest.fixture(autouse=True)
def reset_predictions(monkeypatch):
    monkeypatch.setattr(grad_prediction, "_histories", {})
    monkeypatch.setattr(grad_prediction, "_free_buffers", {})
    with override_thresholds(FEW_THREADS) if driver.is_simulating() else nullcontext():
        yield


def make_logits(dtype=torch.bfloat16):
    return make_normal(*SHAPE, dtype=dtype)


def count_passes(run_step, x, *arguments):
    """Count the arrays of the size of `x` that kernels read or write. The simulator's count of bytes must agree."""
    pass_counts = []

    def execute_and_count(operation, **operands):
        may_exit_early = "predicted_grad_output" in operands
        if may_exit_early:  # only the device knows whether the kernel returns early, and then it leaves `out` unchanged
            predicted_gradient = operands["out"].clone()
            operands["out"].fill_(SENTINEL)
        results = execute(operation, **operands)
        if may_exit_early and (operands["out"] == SENTINEL).all():
            operands["out"].copy_(predicted_gradient)
        else:
            inputs = [value for name, value in operands.items() if name != "out"]
            pass_counts.append(sum(torch.is_tensor(value) and value.numel() == x.numel() for value in inputs + results))
        return results

    x.grad = None
    with (
        mock.patch.object(losses, "get_executor", return_value=execute_and_count),
        mock.patch.object(op_registration, "get_executor", return_value=execute_and_count),
        record_simulation() if driver.is_simulating() else nullcontext() as record,
    ):
        run_step(x, *arguments)
    if record:
        assert record.bytes_moved / x.nbytes == pytest.approx(sum(pass_counts), rel=0.1)
    return sum(pass_counts)


def backpropagate_scaled_loss(x, scale):
    (F.cross_entropy(x, LABELS) * scale).backward()


@pytest.mark.parametrize("name", LOSSES)
def test_scaled_loss_reads_inputs_once_from_second_step_with_identical_gradient(name):
    loss, input_count = LOSSES[name]
    x = make_logits()

    def run_step(x):
        (loss(x) / 3).backward()

    assert count_passes(run_step, x) == 2 * (input_count + 1)
    recomputed = x.grad
    assert count_passes(run_step, x) == input_count + 1
    assert torch.equal(x.grad, recomputed)
    assert torch.equal(x, make_logits())


@pytest.mark.parametrize(
    ("run_step", "dtype", "expected"),
    [
        (lambda x: F.cross_entropy(x, LABELS).backward(), torch.bfloat16, [2, 2]),
        (lambda x: F.cross_entropy(x, LABELS, divisor=torch.tensor(7)).backward(), torch.bfloat16, [2, 2]),
        (lambda x: (F.cross_entropy(x, LABELS, reduction="sum") / torch.tensor(7)).backward(), torch.bfloat16, [4, 2]),
        (
            lambda x: torch.amp.GradScaler(DEVICE).scale(F.cross_entropy(x, LABELS, dtype=torch.float32)).backward(),
            torch.float16,
            [4, 2],
        ),
        (lambda x: F.cross_entropy(x, LABELS, reduction="none").sum().backward(), torch.bfloat16, [3, 3]),
        (lambda x: sum(F.token_stats(x, LABELS)[:3]).sum().backward(), torch.bfloat16, [3, 3]),
    ],
    ids=["unscaled", "divisor", "token count", "scaler", "none", "token_stats"],
)
def test_scaled_loss_first_two_steps_make_documented_number_of_passes(run_step, dtype, expected):
    assert [count_passes(run_step, make_logits(dtype)) for _ in range(2)] == expected


def test_backward_after_correct_prediction_is_one_launch_that_reads_two_scalars():
    with override_thresholds(FEW_THREADS._replace(small_bytes=0, early_exit_blocks=1)):
        with record_simulation():  # only the simulator counts bytes, so these are CPU tensors on any machine
            loss = F.cross_entropy(
                make_normal(9, 512, dtype=torch.float32).cpu().detach().requires_grad_(), make_labels(5, 9).cpu()
            )
        with record_simulation() as record:
            loss.backward()
    (launch,) = record.launches
    assert launch.block_count == 1
    assert record.bytes_moved <= 8 * launch.variant.layout.threads_per_block


def test_cross_entropy_recomputes_gradient_only_when_scale_changes():
    assert [count_passes(backpropagate_scaled_loss, make_logits(), scale) for scale in (1, 2, 2)] == [2, 4, 2]


def test_zero_upstream_gradient_of_the_other_sign_is_recomputed():
    x = make_logits()
    assert [count_passes(backpropagate_scaled_loss, x, scale) for scale in (0.0, 0.0, -0.0)] == [4, 2, 4]
    signs = x.grad.signbit()
    assert count_passes(backpropagate_scaled_loss, x, -0.0) == 2
    assert torch.equal(x.grad.signbit(), signs)


def test_losses_with_different_order_or_class_count_have_separate_predictions():
    def run_step(x):
        sum(F.cross_entropy(x, LABELS) * scale for scale in (2, 3)).backward()
        (F.cross_entropy(x.view(1, -1), LABELS[:1]) * 5).backward()  # another class count

    x = make_logits()
    count_passes(run_step, x)
    recomputed = x.grad
    assert count_passes(run_step, x) == 3 * 2
    assert torch.equal(x.grad, recomputed)


def test_grad_output_prediction_is_kept_when_batch_size_changes():
    def backpropagate_loss(x):
        (F.cross_entropy(x, make_labels(5, len(x))) * 3).backward()

    batches = [make_normal(row_count, SHAPE[1], dtype=torch.bfloat16) for row_count in (2, 1)]
    assert [count_passes(backpropagate_loss, x) for x in batches] == [4, 2]


def test_loss_without_backward_leaves_predictions_correct_from_third_step():
    def run_step(x):
        sum(F.cross_entropy(x, LABELS) * scale for scale in (2, 3)).backward()
        F.cross_entropy(x, LABELS)  # it is only logged, but shifts the order of the next step's losses

    assert [count_passes(run_step, make_logits()) for _ in range(3)][-1] == 3 * 2


@pytest.mark.parametrize("separated_by", ["threads", "streams"])
def test_losses_on_different_threads_or_streams_have_separate_predictions(separated_by, monkeypatch):
    def count_passes_in_pool(index, pool):
        monkeypatch.setattr(
            grad_prediction, "_get_stream", lambda device_index: index if separated_by == "streams" else 0
        )
        return pool.submit(count_passes, backpropagate_scaled_loss, make_logits(), index + 2).result()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = first, second if separated_by == "threads" else first
        assert [count_passes_in_pool(index, pools[index]) for index in (0, 1, 0, 1)] == [4, 4, 2, 2]


def test_grad_output_prediction_is_unchanged_between_forward_and_backward():
    """The caller modifies its upstream tensor, and another loss updates the history, between the two passes."""
    x = make_normal(2, 5)
    (unscaled_gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(x, LABELS), x)
    scale = torch.tensor(2.0, dtype=x.dtype, device=DEVICE)
    pending = []
    for _ in range(4):
        pending.append(F.cross_entropy(x, LABELS))
        if len(pending) == 2:
            scale.data += 1
            torch.testing.assert_close(torch.autograd.grad(pending.pop(0), x, scale)[0], unscaled_gradient * scale)


def test_captured_loss_updates_its_prediction_buffer_on_each_replay(monkeypatch):
    x = make_logits()
    backpropagate_scaled_loss(x, 1)
    buffer = grad_prediction._free_buffers[x.get_device(), x.dtype][-1]
    monkeypatch.setattr(grad_prediction, "_is_capturing", lambda tensor: True)
    counts = [count_passes(backpropagate_scaled_loss, x, 3)]
    assert grad_prediction._captured_buffers[-1] is buffer
    grad_prediction._free_buffers[x.get_device(), x.dtype].append(buffer)  # a replay has the same addresses
    counts.append(count_passes(backpropagate_scaled_loss, x, 3))
    grad_prediction._free_buffers.clear()
    counts.append(count_passes(backpropagate_scaled_loss, x, 3))
    assert counts == [4, 2, 3]


@pytest.mark.parametrize("scale", [1e-40, 1e37, -1.0])
def test_cross_entropy_gradient_is_invariant_to_extreme_class_weight_sum(scale):
    x = make_normal(2, 5, dtype=torch.float32)
    actual, expected = (
        torch.autograd.grad(F.cross_entropy(x, LABELS, weight=torch.full((5,), value, device=DEVICE)) * 3, x)
        for value in (scale, 1.0)
    )
    torch.testing.assert_close(actual, expected)
