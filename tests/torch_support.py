"""Supports the tests of `softwarp.torch`. Importing this module skips them if PyTorch is not installed."""

import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest

from softwarp.planning import thresholds
from softwarp.system import driver

torch = pytest.importorskip("torch")

DEVICE = "cuda" if torch.cuda.is_available() and not driver.is_simulating() else "cpu"
# In the emulator, tensors stay on the CPU and each case compiles kernels that other tests have covered.
GPU_IF_AVAILABLE = pytest.mark.gpu if DEVICE == "cuda" else []


def make_normal(*shape, dtype=torch.float64, seed=0):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed + len(shape)))
    return values.to(DEVICE, dtype).requires_grad_()


def make_labels(class_count, *shape):
    return torch.randint(class_count, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def compute_with_gradients(function, *arguments, **options):
    """Return the result and, for a random upstream gradient, the gradient of each argument that requires one."""
    result = function(*arguments, **options)
    leaves = [value for value in (*arguments, *options.values()) if getattr(value, "requires_grad", False)]
    grad_output = make_normal(*result.shape, seed=9).detach().to(result)
    return result, *(torch.autograd.grad(result, leaves, grad_output) if leaves else ())


def assert_same_results(function, reference_function, *arguments, tolerance=None, **options):
    actual = compute_with_gradients(function, *arguments, **options)
    expected = compute_with_gradients(reference_function, *arguments, **options)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)


@contextmanager
def disable_cpu_kernels():
    """Compute CPU tensors as if neither the simulator nor the emulator were requested, and fail if a kernel runs."""
    with mock.patch.dict(os.environ, NUMBA_ENABLE_CUDASIM="0", SOFTWARP_EMULATOR=""):
        with mock.patch(
            "softwarp.runtime.execute.execute_on_host", side_effect=AssertionError("a kernel ran on the CPU")
        ):
            yield


def force_method(method):
    """Return a context in which the fused layer uses `method`, or `ROWS_RECOMPUTED` if a call does not support it."""
    from softwarp.torch.fused_linear import schedule
    from softwarp.torch.fused_linear.schedule import Method, Schedule

    requested = Method(method)

    def select_schedule(problem, limit, max_chunk_rows):
        allowed = [Method.ONE_CHUNK, *schedule._list_chunked_methods(problem, None)]
        selected = requested if requested in allowed else Method.ROWS_RECOMPUTED
        return Schedule(selected, 8 if selected is Method.CLASSES else 2)

    return mock.patch.object(schedule, "select_schedule", select_schedule)


def run_on_ranks(function, rank_count, rendezvous_directory):
    """Call `function(rank, rank_count)` in each process of a gloo group on loopback. Forking avoids the imports."""
    method = "fork" if driver.is_simulating() and not torch.backends.cuda.is_built() else "spawn"
    arguments = function, rank_count, rendezvous_directory, thresholds.THRESHOLDS
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_ENABLE_CUDASIM", "1")  # otherwise each rank compiles its kernels on a GPU host
        torch.multiprocessing.start_processes(_run_rank, arguments, rank_count, start_method=method)


def _run_rank(rank, function, rank_count, rendezvous_directory, tuning_thresholds):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{rendezvous_directory}/rendezvous", timedelta(minutes=5), rank_count, rank
    )
    with thresholds.override_thresholds(tuning_thresholds):
        function(rank, rank_count)
    torch.distributed.destroy_process_group()


def make_example_calls(module):
    """Return (function, tensor arguments, other options) for each function of `module`, by name."""
    x = make_normal(3, 5)
    labels = make_labels(5, 3)
    weight = make_normal(5).detach().abs()
    probabilities = make_normal(3, 5, seed=3).detach().sigmoid()
    extra_options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0, "temperature": 0.7}
    layer = {"input": x, "linear_weight": make_normal(5, 5), "linear_bias": make_normal(5)}
    binary_operands = {"input": x, "target": probabilities, "weight": weight, "pos_weight": weight * 2}
    temperature = (make_normal(3, seed=7).detach().abs() + 0.5).requires_grad_()
    masked_operands = {
        "input": x,
        "temperature": temperature,
        "bias": make_normal(5),
        "where": make_normal(3, 5, seed=5) > -1,
    }
    distillation_operands = {"logits": x, "teacher_logits": probabilities, "row_mask": labels != labels[0]}
    distillation_options = {"beta": 0.3, "temperature": 0.7, "softcap": 2.0, "teacher_softcap": 3.0}

    def stack_token_stats(input, target, **options):
        return torch.stack(module.token_stats(input, target, **options)[:3], 1)

    def stack_linear_token_stats(**arguments):
        return torch.stack(module.linear_token_stats(**arguments)[:3], 1)

    teacher = {
        "teacher_input": probabilities,
        "teacher_weight": make_normal(5, 5, seed=4).detach(),
        "row_mask": labels != labels[0],
    }
    return {
        "softmax": (module.softmax, {"input": x}, {"dim": 1, "temperature": 0.7}),
        "masked_softmax": (module.softmax, masked_operands, {"dim": 1, "causal": True}),
        "logsumexp": (module.logsumexp, {"input": x, "temperature": temperature}, {"dim": 1, "keepdim": True}),
        "softmax_entropy": (module.softmax_entropy, masked_operands, {}),
        "token_stats": (stack_token_stats, {"input": x, "target": labels}, {"temperature": 0.7, "softcap": 2.0}),
        "distillation": (module.distillation_loss, distillation_operands, distillation_options),
        "gather": (
            module.gather_log_softmax,
            {"logits": x, "indices": make_labels(5, 3, 4), "temperature": temperature},
            {"softcap": 2.0},
        ),
        "silu": (module.silu, {"input": x, "bias": make_normal(5)}, {}),
        "log_softmax": (module.log_softmax, {"input": x}, {"dim": 1, "temperature": 0.7}),
        "sigmoid": (module.sigmoid, {"input": x, "bias": make_normal(5)}, {}),
        "relu": (module.relu, {"input": x, "bias": make_normal(5)}, {}),
        "cross_entropy": (module.cross_entropy, {"input": x, "target": labels, "weight": weight}, extra_options),
        "soft": (
            module.cross_entropy,
            {"input": x, "target": probabilities.clone().requires_grad_(), "weight": weight},
            extra_options,
        ),
        "binary": (module.binary_cross_entropy_with_logits, binary_operands, {}),
        "linear": (module.linear_cross_entropy, layer | {"target": labels, "weight": weight}, extra_options),
        "linear_token_stats": (
            stack_linear_token_stats,
            layer | {"target": labels, "temperature": temperature},
            {"softcap": 2.0},
        ),
        "linear_gather": (
            module.linear_gather_log_softmax,
            layer | {"indices": make_labels(5, 3, 4), "temperature": temperature},
            {"softcap": 2.0},
        ),
        "linear_distillation": (module.linear_distillation_loss, layer | teacher, distillation_options),
        "parallel": (
            module.vocab_parallel_cross_entropy,
            {"logits": x, "target": labels, "weight": weight},
            extra_options | {"class_start": 0, "num_classes": 5},
        ),
    }
