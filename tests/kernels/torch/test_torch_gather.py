"""Tests `F.gather_log_softmax`. The cases of `make_example_calls` cover compilation and tensor subclasses."""

from contextlib import nullcontext

import numpy as np
import pytest

from softwarp_harness import references
from support import assert_results_match
from torch_support import (
    DEVICE,
    GPU_IF_AVAILABLE,
    assert_same_results,
    disable_cpu_kernels,
    make_labels,
    make_normal,
    torch,
)

F = pytest.importorskip("softwarp.torch")

pytestmark = GPU_IF_AVAILABLE
IGNORED = -100


def compute_unfused(logits, indices, dim, temperature, softcap):
    z = logits / temperature
    log_p = (z if softcap is None else softcap * (z / softcap).tanh()).log_softmax(dim)
    return log_p.gather(dim, indices.clamp(min=0)) * (indices != IGNORED)


@pytest.mark.parametrize("uses_formulas", [False, True])
@pytest.mark.parametrize(("dim", "softcap"), [(-1, None), (1, 2.0)])
def test_gather_log_softmax_with_repeated_and_ignored_indices_matches_pytorch(dim, softcap, uses_formulas):
    logits = make_normal(2, 3, 5).movedim(-1, dim)
    indices = make_labels(5, 2, 3, 7)
    indices[0, 0] = IGNORED
    indices[1, :, 2] = IGNORED
    temperature = (make_normal(2, 3, 1).detach().abs() + 0.5).movedim(-1, dim).requires_grad_()
    arguments = logits, indices.movedim(-1, dim), dim
    with disable_cpu_kernels() if uses_formulas and DEVICE == "cpu" else nullcontext():
        assert_same_results(F.gather_log_softmax, compute_unfused, *arguments, temperature=temperature, softcap=softcap)


def test_gather_log_softmax_on_cpu_tensors_meets_accuracy_bounds():
    logits = np.float32([[20, 0, -1], [20, 0, -1], [-np.inf, 1, 2], [np.nan, 0, 1]])
    indices = np.array([[0, IGNORED, 0], [0, 1, IGNORED], [0, 0, 2], [IGNORED] * 3])
    grad = np.float32([[1, np.nan, 2], [1, 1e-19, 5], [1, 2, 3], [1, 1, 1]])
    leaf = torch.tensor(logits, requires_grad=True)
    with disable_cpu_kernels():
        log_probs = F.gather_log_softmax(leaf, torch.tensor(indices))
        log_probs.backward(torch.tensor(grad))
    assert_results_match(log_probs.detach().numpy(), references.gather_log_softmax(logits, indices))
    assert_results_match(leaf.grad.numpy(), references.gather_log_softmax_backward(grad, logits, indices))


def test_gather_log_softmax_on_bfloat16_logits_returns_float32():
    logits = make_normal(2, 5, dtype=torch.bfloat16)
    log_probs = F.gather_log_softmax(logits, make_labels(5, 2, 3))
    (grad,) = torch.autograd.grad(log_probs.sum(), logits)
    assert (log_probs.dtype, grad.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_gather_log_softmax_rejects_indices_of_wrong_shape(device):
    with pytest.raises(ValueError, match=r"indices must have shape \(2, 5\) except on axis 1, not \(1, 3\)"):
        F.gather_log_softmax(make_normal(2, 5).to(device), make_labels(5, 1, 3).to(device))
