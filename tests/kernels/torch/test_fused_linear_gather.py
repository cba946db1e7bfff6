"""`linear_gather_log_softmax` matches a linear layer followed by PyTorch's `log_softmax` and `gather`."""

import pytest

from softwarp.system import driver
from torch_support import (
    DEVICE,
    assert_same_results,
    compute_with_gradients,
    disable_cpu_kernels,
    make_labels,
    make_normal,
    torch,
)

import softwarp.torch as F  # isort: skip

functional = torch.nn.functional
CLASSES = 19
# The indices repeat and lie at the edges of chunks of 8 classes. One row is ignored.
INDICES = torch.tensor([[18, 0, 18], [-100, -100, -100], [7, 8, -100], [15, 16, 16], [3, 3, 3]], device=DEVICE)
GPU_OR_EMULATOR = pytest.mark.gpu if DEVICE == "cuda" or not driver.is_simulating() else lambda function: function


def make_layer(dtype=torch.float64, features=16):
    """Return an input and a weight. With the default feature count, ignored rows are not dropped."""
    return make_normal(len(INDICES), features, dtype=dtype), make_normal(CLASSES, features, dtype=dtype, seed=1)


def compute_reference(x, matrix, indices, linear_bias=None, temperature=1.0, softcap=None, ignore_index=-100):
    z = functional.linear(x, matrix, linear_bias) / temperature
    z = z if softcap is None else softcap * (z / softcap).tanh()
    is_counted = indices != ignore_index
    return z.log_softmax(-1).gather(-1, indices.long() * is_counted) * is_counted


def make_options():
    temperature = torch.linspace(0.5, 2, len(INDICES), dtype=torch.float64, device=DEVICE).unsqueeze(1)
    return {"linear_bias": make_normal(CLASSES), "temperature": temperature.requires_grad_(), "softcap": 3.0}


@GPU_OR_EMULATOR
def test_linear_gather_log_softmax_matches_pytorch_in_every_schedule(method):
    assert_same_results(F.linear_gather_log_softmax, compute_reference, *make_layer(), INDICES, **make_options())


def test_linear_gather_log_softmax_formulas_match_pytorch_in_every_schedule(method):
    with disable_cpu_kernels():
        assert_same_results(F.linear_gather_log_softmax, compute_reference, *make_layer(), INDICES, **make_options())


def test_linear_gather_log_softmax_drops_ignored_rows_and_keeps_the_batch_axes(method):
    indices = make_labels(CLASSES, 2, 2, CLASSES + 2).to(torch.uint8)
    indices[0] = 2
    layer = make_normal(2, 2, 3), make_layer(features=3)[1]
    assert_same_results(F.linear_gather_log_softmax, compute_reference, *layer, indices, ignore_index=2)


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (3,)], ids=["no rows", "no indices", "unbatched"])
def test_linear_gather_log_softmax_matches_pytorch_on_empty_and_unbatched_indices(shape, method):
    layer = make_normal(*shape[:-1], 16), make_layer()[1]
    assert_same_results(F.linear_gather_log_softmax, compute_reference, *layer, make_labels(CLASSES, *shape))


def test_linear_gather_log_softmax_supports_masked_classes_and_nan_in_ignored_rows(method):
    x, matrix = make_layer()
    bias = torch.zeros(CLASSES, dtype=torch.float64, device=DEVICE)
    bias[:8] = -torch.inf  # a whole chunk
    indices = INDICES.where(INDICES >= 8, -100)
    nan_x = x.detach().index_fill(0, torch.tensor([1], device=DEVICE), torch.nan).requires_grad_()
    actual = compute_with_gradients(F.linear_gather_log_softmax, nan_x, matrix, indices, linear_bias=bias)
    expected = compute_with_gradients(compute_reference, x, matrix, indices, linear_bias=bias.clamp(min=-1e4))
    torch.testing.assert_close(actual, expected)


def test_linear_gather_log_softmax_keeps_the_accuracy_of_a_confident_row(method):
    x = torch.ones(1, 1, device=DEVICE)
    matrix = torch.zeros(CLASSES, 1, device=DEVICE)
    matrix[9] = 30
    log_prob = F.linear_gather_log_softmax(x, matrix.requires_grad_(), torch.tensor([[9]], device=DEVICE))
    log_prob.backward()
    other_probability = (CLASSES - 1) * torch.tensor(-30.0, device=DEVICE).exp()
    torch.testing.assert_close((-log_prob[0, 0], matrix.grad[9, 0]), (other_probability,) * 2, rtol=1e-4, atol=0)


def test_linear_gather_log_softmax_matches_pytorch_for_a_tensor_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x, matrix = (tensor.detach() for tensor in make_layer())
    actual = F.linear_gather_log_softmax(x, TwoTensor(matrix, matrix.clone()), INDICES, softcap=3.0)
    torch.testing.assert_close(actual.a, compute_reference(x, matrix, INDICES, softcap=3.0))


def test_linear_gather_log_softmax_reports_a_cpu_index_out_of_range(method):
    x, matrix = (tensor.cpu() for tensor in make_layer())
    with pytest.raises(IndexError, match="indices holds the label 19, which is out of range for 19 classes"):
        F.linear_gather_log_softmax(x, matrix, INDICES.cpu().where(INDICES.cpu() != 7, CLASSES))


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([[0]] * 5, TypeError, "indices must be a tensor, not list"),
        (INDICES.float(), TypeError, "indices must have an integer dtype, not torch.float32"),
        (INDICES > 0, TypeError, "indices must have an integer dtype, not bool"),
        (INDICES[:, 0], ValueError, r"indices must have shape \(5, 19\) except on axis 1, not \(5,\)"),
        (make_labels(CLASSES, 5, 1025), ValueError, "at most 1024 on axis 1, not 1025"),
    ],
)
def test_linear_gather_log_softmax_rejects_invalid_indices(indices, error, message):
    with pytest.raises(error, match=message):
        F.linear_gather_log_softmax(*make_layer(), indices)
