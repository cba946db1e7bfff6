"""CPU tensors must launch no kernel when neither the simulator nor the emulator is requested."""

from functools import partial

import numpy as np
import pytest

from softwarp_harness import references
from softwarp_harness.cases import as_result_tuple
from softwarp_harness.references.accuracy import assert_within_tolerance
from support import inf, nan, run_python
from torch_support import compute_with_gradients, disable_cpu_kernels, make_example_calls, torch

import softwarp.torch as F  # isort: skip
from softwarp.torch.cpu import chunks  # isort: skip

CALLS = make_example_calls(F)
SPECIAL_ROWS = [
    [20, 0, -inf],
    [-inf, 0, 1],
    [1e8, 1e8, 1e8 - 8],
    [3e38, -3e38, 0],
    [0, -40, -120],
    [-inf, -inf, -inf],
    [0, inf, 1],
    [0, nan, 1],
    [nan, nan, inf],
]
LOGITS = np.float32(SPECIAL_ROWS)
LABELS = np.array([0, 2, 1, 0, 1, 0, 0, 0, -100])
ROW_MASK = LABELS >= 0


@pytest.fixture
def formulas():
    with disable_cpu_kernels():
        yield


def move_to_cpu(tensors):
    return {name: tensor.detach().cpu().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}


def make_leaf(array):
    return torch.tensor(array, requires_grad=True)


def assert_matches_reference(tensors, expected_results):
    for tensor, expected in zip(tensors, as_result_tuple(expected_results), strict=True):
        assert_within_tolerance(tensor.detach().numpy(), expected)


def test_cpu_tensors_neither_start_cuda_nor_import_numba():
    code = """
import sys, torch, softwarp.torch as F
from softwarp.system.driver import is_gpu_present
logits = torch.randn(256, 50257, requires_grad=True)
labels = torch.randint(50257, (256,))
loss = F.cross_entropy(logits, labels)
loss.backward()
torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, labels))
assert not is_gpu_present.cache_info().misses and not torch.cuda.is_initialized() and "numba" not in sys.modules
"""
    process = run_python(code, NUMBA_ENABLE_CUDASIM=None, SOFTWARP_EMULATOR=None)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", CALLS)
def test_cpu_formulas_match_kernels_across_chunks(name, monkeypatch):
    function, tensors, options = CALLS[name]
    expected = compute_with_gradients(function, **tensors, **options)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 10)
    with disable_cpu_kernels():
        actual = compute_with_gradients(function, **move_to_cpu(tensors), **options)
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


@pytest.mark.parametrize("name", ["cross_entropy", "masked_softmax", "linear"])
def test_compiled_cpu_function_matches_eager_function(name, formulas):
    function, tensors, options = CALLS[name]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    actual, expected = (
        compute_with_gradients(variant, **move_to_cpu(tensors), **options) for variant in (compiled, function)
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "softmax_entropy"])
@pytest.mark.parametrize("options", [{}, {"temperature": 3.0}, {"where": np.array([True, False, True])}], ids=str)
def test_softmax_family_has_documented_special_values(name, options, formulas):
    tensor_options = {key: torch.tensor(value) if key == "where" else value for key, value in options.items()}
    actual = getattr(F, name)(torch.tensor(LOGITS), -1, **tensor_options)
    assert_matches_reference([actual], getattr(references, name)(LOGITS, **options))


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_softmax_with_a_bias_is_finite_when_z_overflows(temperature, formulas):
    logits = torch.full((2,), -1.7e308, dtype=torch.float64)
    assert F.softmax(logits, -1, temperature=temperature, bias=logits).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_saturated_softmax_keeps_its_gradient(name, formulas):
    logits = make_leaf(np.float32([[20, 0, -1]]))
    upstream = np.float32([[1, 0, 0]])
    result = getattr(F, name)(logits, -1)
    expected = getattr(references, f"{name}_backward")(upstream, result.detach().numpy())
    assert_matches_reference(torch.autograd.grad(result, logits, torch.tensor(upstream)), expected)


@pytest.mark.parametrize("target", [LABELS, np.eye(3, dtype="float32")[LABELS.clip(0)]], ids=["labels", "soft"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"softcap": 30.0, "z_loss": 0.01}], ids=str)
def test_cross_entropy_has_documented_special_values(target, options, formulas):
    logits = make_leaf(LOGITS)
    losses = F.cross_entropy(logits, torch.tensor(target), reduction="none", **options)
    expected = references.cross_entropy_with_grad(LOGITS, target, reduction="none", **options)
    assert_matches_reference([losses, *torch.autograd.grad(losses.sum(), logits)], expected)


def test_token_stats_has_documented_special_values(formulas):
    logits = make_leaf(LOGITS)
    stats = F.token_stats(logits, torch.tensor(LABELS))
    assert_matches_reference(stats, references.token_stats(LOGITS, LABELS))
    gradients = torch.autograd.grad((stats.log_prob + stats.entropy).sum(), logits)
    assert_matches_reference(gradients, references.token_stats_backward(LOGITS, LABELS, 1.0, 1.0))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation_of_equal_logits_is_exactly_zero(beta, formulas):
    logits = make_leaf(LOGITS[[0, 1, 2, 4, 8]])
    loss = F.distillation_loss(logits, logits, beta=beta, row_mask=torch.tensor(ROW_MASK[[0, 1, 2, 4, 8]]))
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("name", ["sigmoid", "relu", "silu", "log_sigmoid"])
def test_activation_has_documented_special_values(name, formulas):
    values = np.float32([-inf, -120, -60, 0, 20, 89, inf, nan])
    x = make_leaf(values)
    result = getattr(F, name.replace("_", ""))(x)
    saved = result.detach().numpy() if name in ("sigmoid", "relu") else values
    expected = getattr(references, name)(values), getattr(references, f"{name}_backward")(np.ones_like(values), saved)
    assert_matches_reference([result, *torch.autograd.grad(result.sum(), x)], expected)


def test_binary_loss_has_documented_special_values(formulas):
    values = np.float32([-20, -inf, -120, 20, inf])
    target = np.float32([0, 0, 1, 1, 1])
    logits = make_leaf(values)
    losses = F.binary_cross_entropy_with_logits(logits, torch.tensor(target), reduction="none")
    expected = references.binary_cross_entropy_with_grad(values, target, reduction="none")
    assert_matches_reference([losses, *torch.autograd.grad(losses.sum(), logits)], expected)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": torch.tensor([0, 3])}, IndexError, "label 3, which is out of range for 3 classes"),
        ({"temperature": torch.tensor([1.0, -2.0])}, ValueError, "temperature must be positive.*not -2.0"),
        ({"weight": torch.ones(2)}, ValueError, r"weight must have one value for each class, \(3,\)"),
    ],
    ids=["label", "temperature", "weight"],
)
def test_cross_entropy_rejects_invalid_arguments(arguments, error, message, is_compiled, formulas):
    compile_function = partial(torch.compile, fullgraph=True, backend="aot_eager")
    function = compile_function(F.cross_entropy) if is_compiled else F.cross_entropy
    with pytest.raises(error, match=message):
        function(torch.zeros(2, 3), **{"target": torch.tensor([0, 1])} | arguments)


def test_linear_cross_entropy_allocates_less_than_the_logits(formulas):
    hidden = torch.randn(1024, 8, requires_grad=True)
    weight = torch.randn(4096, 8, requires_grad=True)
    memory_limit = 2_000_000  # the logits take 16.8 MB
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        F.linear_cross_entropy(hidden, weight, torch.arange(1024), memory_limit=memory_limit).backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak_bytes = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
    assert memory_limit / 2 < peak_bytes < memory_limit + 6 * chunks.CHUNK_ELEMENTS * 4
