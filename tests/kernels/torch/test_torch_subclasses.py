"""Tests tensors whose values a kernel cannot read directly from their memory, as each tensor argument."""

import pytest

import softwarp as sw
from softwarp.runtime.array_adapters import TorchAdapter
from support import select_combinations
from torch_support import (
    DEVICE,
    GPU_IF_AVAILABLE,
    assert_same_results,
    compute_with_gradients,
    make_example_calls,
    make_labels,
    make_normal,
    torch,
)

import softwarp.torch as F  # isort: skip
from torch.distributed._functional_collectives import AsyncCollectiveTensor  # isort: skip
from torch.testing._internal.two_tensor import TwoTensor  # isort: skip

functional = torch.nn.functional
pytestmark = GPU_IF_AVAILABLE
CALLS = make_example_calls(F)


def make_zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def make_negative_view(tensor):
    return torch._neg_view(-tensor)


def make_freed_view(tensor):
    tensor = tensor.clone()
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)
    return view


def materialize_tensor(tensor):
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait()
    return torch.zeros(tensor.shape).to(tensor) if tensor._is_zerotensor() else tensor.to_dense().resolve_neg()


CONVERSIONS = make_zero_tensor, make_negative_view, AsyncCollectiveTensor


@pytest.mark.parametrize(("name", "convert"), select_combinations(CALLS, CONVERSIONS))
def test_torch_functions_materialize_special_tensor_in_any_argument(name, convert):
    function, tensors, options = CALLS[name]
    for key, tensor in tensors.items():
        is_invalid = (convert is make_zero_tensor and key == "temperature") or (
            convert is make_negative_view and tensor.dtype == torch.bool
        )
        special_tensor = (AsyncCollectiveTensor if is_invalid else convert)(tensor.detach())
        results = [
            compute_with_gradients(function, **tensors | {key: value}, **options)
            for value in (special_tensor, materialize_tensor(special_tensor))
        ]
        torch.testing.assert_close(list(map(materialize_tensor, results[0])), results[1], equal_nan=True)


@pytest.mark.parametrize(("name", "convert"), select_combinations(CALLS, reversed(CONVERSIONS)))
def test_backward_materializes_special_upstream_gradient(name, convert):
    function, tensors, options = CALLS[name]
    leaves = [value for value in tensors.values() if value.requires_grad]
    special_tensor = convert(torch.full_like(function(**tensors, **options), 1.5))
    results = [
        torch.autograd.grad(function(**tensors, **options), leaves, value)
        for value in (special_tensor, materialize_tensor(special_tensor))
    ]
    torch.testing.assert_close(list(map(materialize_tensor, results[0])), results[1])


@pytest.mark.parametrize(
    ("name", "convert"),
    select_combinations(["softmax", "log_softmax", "sigmoid", "relu", "silu", "logsumexp"], CONVERSIONS),
)
def test_double_backward_materializes_special_upstream_gradient(name, convert):
    function, tensors, options = CALLS[name]
    x = tensors["input"]
    result = function(**tensors, **options)
    grad_output = make_normal(*result.shape, seed=4)
    (gradient,) = torch.autograd.grad(result, x, grad_output, create_graph=True)
    special_tensor = convert(x.detach())
    results = [
        torch.autograd.grad(gradient, (x, grad_output), value, retain_graph=True)
        for value in (special_tensor, materialize_tensor(special_tensor))
    ]
    torch.testing.assert_close(list(map(materialize_tensor, results[0])), results[1])


@pytest.mark.parametrize(
    "program",
    [
        lambda module, x: module.softmax(x, 1).sgn(),
        lambda module, x: module.softmax(torch.complex(x, x).conj().imag, 1),
        lambda module, x: module.cross_entropy(torch.complex(x, x).conj().imag, make_labels(5, 3)),
        lambda module, x: module.embedding(make_labels(3, 2), module.softmax(x, 1), sparse=module is F),
        lambda module, x: torch.func.vjp(module.sigmoid, x)[1](x)[0],
    ],
    ids=["zero gradient", "negative view", "negative logits", "sparse gradient", "after a transform"],
)
def test_torch_functions_match_pytorch_on_implicitly_created_special_tensors(program):
    assert_same_results(lambda x: program(F, x), lambda x: program(functional, x), make_normal(3, 5))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "parallel"])
def test_torch_functions_call_only_pytorch_operators_on_unknown_subclass(name, monkeypatch):
    original = TwoTensor.__torch_dispatch__

    def reject_custom_operators(cls, function, *rest):
        assert function.namespace != "softwarp"
        return original(function, *rest)

    monkeypatch.setattr(TwoTensor, "__torch_dispatch__", classmethod(reject_custom_operators))
    function, tensors, options = CALLS[name]
    tensors = {key: tensor.detach() for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        result = function(**tensors | {key: TwoTensor(tensor, tensor.clone())}, **options)
        torch.testing.assert_close(result.a, function(**tensors, **options))


@pytest.mark.parametrize("name", ["cross_entropy", "distillation"])
def test_loss_of_an_unknown_subclass_is_nan_for_a_divisor_of_zero(name):
    function, tensors, options = CALLS[name]
    key, logits = next(iter(tensors.items()))
    subclass = TwoTensor(logits.detach(), logits.detach().clone())
    assert function(**tensors | {key: subclass}, **options, divisor=0).a.isnan()


def test_jagged_tensor_is_accepted_except_by_linear_cross_entropy():
    rows = make_normal(5, 4).detach()
    jagged = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 5], device=DEVICE))
    torch.testing.assert_close(F.softmax(jagged, -1, temperature=2).values(), (rows / 2).softmax(-1))
    torch.testing.assert_close(F.Softmax(-1)(jagged).values(), rows.softmax(-1))
    assert F.relu(jagged, inplace=True) is jagged
    assert rows.min() == 0
    with pytest.raises(TypeError, match="must not be nested"):
        F.linear_cross_entropy(jagged, rows, make_labels(5, 5))


def test_cross_entropy_rejects_meta_target_with_real_logits():
    with pytest.raises(ValueError, match=r"target must be on .* not on meta"):
        F.cross_entropy(make_normal(3, 5), make_labels(5, 3).to("meta"))


@pytest.mark.parametrize(
    "convert", [make_zero_tensor, make_freed_view, AsyncCollectiveTensor, lambda x: AsyncCollectiveTensor(x[1:])]
)
def test_array_functions_reject_tensor_without_storage(convert):
    special_tensor = convert(make_normal(3, 5).detach())
    x = make_normal(*special_tensor.shape).detach()
    calls = [
        lambda: sw.softmax(special_tensor),
        lambda: sw.softmax_backward(x, special_tensor),
        lambda: sw.relu(x, out=special_tensor),
        lambda: TorchAdapter().describe_array(special_tensor),  # as for a CUDA tensor
    ]
    for call in calls:
        with pytest.raises(ValueError, match="no memory of its own"):
            call()


@pytest.mark.needs_gpu
def test_relu_rejects_bias_with_null_address():
    import cupy

    null = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 20, None, device_id=0), 0)
    with pytest.raises(ValueError, match="bias has elements but no memory"):
        sw.relu(cupy.empty((3, 5), "float32"), bias=cupy.ndarray(5, "float32", null))
