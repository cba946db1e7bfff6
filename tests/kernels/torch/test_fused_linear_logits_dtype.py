"""With `logits_dtype=torch.float32`, a 16-bit fused layer does not round its logits."""

import pytest

from torch_support import DEVICE, GPU_IF_AVAILABLE, compute_with_gradients, disable_cpu_kernels, make_normal, torch

import softwarp.torch as F  # isort: skip
from softwarp.torch.fused_linear import matmul  # isort: skip

pytestmark = GPU_IF_AVAILABLE
CLASSES = 19
TARGET = torch.tensor([18, -100, 0, 8, 7], device=DEVICE)


def make_layer(dtype=torch.bfloat16):
    """Return an input, a weight and a bias whose logits are near 200, where the spacing of bfloat16 is 1."""
    x = make_normal(len(TARGET), 3, dtype=dtype)
    return x, make_normal(CLASSES, 3, dtype=dtype, seed=1), (make_normal(CLASSES).detach() + 200).to(x).requires_grad_()


def compute_cross_entropy(x, matrix, bias, **options):
    return F.linear_cross_entropy(x, matrix, TARGET, linear_bias=bias, **options)


def compute_statistics(x, matrix, bias, **options):
    return torch.stack(F.linear_token_stats(x, matrix, TARGET, linear_bias=bias, **options)[:2])


def compute_log_probs(x, matrix, bias, **options):
    return F.linear_gather_log_softmax(x, matrix, torch.stack([TARGET, TARGET.roll(1)], 1), linear_bias=bias, **options)


def compute_distillation(x, matrix, bias, **options):
    return F.linear_distillation_loss(x, matrix, x, matrix.flip(0), linear_bias=bias, teacher_bias=bias, **options)


FUNCTIONS = compute_cross_entropy, compute_statistics, compute_log_probs, compute_distillation


def assert_matches_float32_layer(function, layer, reference_function=None):
    """Assert that the result has the accuracy of float32, and the gradients that of their own 16 bits."""
    result, *gradients = compute_with_gradients(function, *layer, logits_dtype=torch.float32)
    float32_layer = [tensor.detach().float().requires_grad_() for tensor in layer]
    with disable_cpu_kernels():
        expected, *expected_gradients = compute_with_gradients(reference_function or function, *float32_layer)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        tolerance = 2**-7 * expected_gradient.abs().max().item()
        torch.testing.assert_close(gradient.float(), expected_gradient, rtol=0, atol=tolerance)


@pytest.mark.gpu
def test_fused_linear_float32_logits_get_a_16_bit_gradient_from_compiled_kernels():
    for function in FUNCTIONS:
        assert_matches_float32_layer(function, make_layer())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_fused_linear_float32_logits_match_a_float32_layer_in_every_schedule(function, method):
    assert_matches_float32_layer(function, make_layer())


def test_fused_linear_default_logits_dtype_rounds_the_logits():
    layer = make_layer()
    error = compute_statistics(*layer) - compute_statistics(*layer, logits_dtype=torch.float32)
    assert error.abs().max() > 0.05


def test_fused_linear_float32_logits_keep_16_bit_factors_in_every_product(method, monkeypatch):
    factor_dtypes = []
    multiply = matmul._multiply_matrices

    def record_product(left, right, out, accumulate):
        factor_dtypes.append((left.dtype, right.dtype))
        multiply(left, right, out, accumulate)

    monkeypatch.setattr(matmul, "_multiply_matrices", record_product)
    compute_with_gradients(compute_cross_entropy, *make_layer(), logits_dtype=torch.float32)
    assert len(factor_dtypes) >= 3
    assert set(factor_dtypes) == {(torch.bfloat16, torch.bfloat16)}


def test_fused_linear_float32_logits_do_not_overflow_float16():
    x = torch.full((len(TARGET), 8), 128.0, dtype=torch.float16, device=DEVICE)
    loss = compute_cross_entropy(x, x[:1].expand(CLASSES, 8), None, logits_dtype=torch.float32)
    torch.testing.assert_close(loss, torch.tensor(CLASSES, device=DEVICE).log())


def test_fused_linear_float32_logits_match_a_float32_layer_under_autocast():
    layer = [tensor.detach().float().requires_grad_() for tensor in make_layer()]
    function = torch.autocast(DEVICE, torch.bfloat16)(compute_cross_entropy)
    assert_matches_float32_layer(function, layer, compute_cross_entropy)


def test_fused_linear_float32_logits_match_a_float32_layer_when_compiled():
    torch.compiler.reset()
    compiled = torch.compile(compute_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_matches_float32_layer(compiled, make_layer(), compute_cross_entropy)


def test_fused_linear_float32_logits_are_not_rounded_for_a_tensor_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x, matrix, bias = (tensor.detach() for tensor in make_layer())
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = compute_cross_entropy(x, TwoTensor(matrix, matrix.clone()), bias, logits_dtype=torch.float32)
    torch.testing.assert_close(actual.a, compute_cross_entropy(x, matrix, bias, logits_dtype=torch.float32))


def test_float32_logits_dtype_leaves_a_float64_layer_unchanged():
    layer = make_layer(torch.float64)
    actual = compute_cross_entropy(*layer, logits_dtype=torch.float32)
    torch.testing.assert_close(actual, compute_cross_entropy(*layer), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("logits_dtype", "error", "message"),
    [
        ("float32", TypeError, "logits_dtype must be a torch.dtype or None, not 'float32'"),
        (torch.float16, ValueError, "logits_dtype must be torch.float32 or .* torch.bfloat16, not torch.float16"),
    ],
)
def test_fused_losses_reject_an_invalid_logits_dtype(logits_dtype, error, message):
    for function in FUNCTIONS:
        with pytest.raises(error, match=message):
            function(*make_layer(), logits_dtype=logits_dtype)
