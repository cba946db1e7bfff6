"""Compares `softwarp.torch` with PyTorch's own functions."""

import inspect
from functools import partial
from importlib import import_module

import numpy as np
import pytest

from torch_support import (
    DEVICE,
    GPU_IF_AVAILABLE,
    assert_same_results,
    compute_with_gradients,
    make_labels,
    make_normal,
    torch,
)

import softwarp.torch as F  # isort: skip

functional = torch.nn.functional
pytestmark = GPU_IF_AVAILABLE

OPINFO_NAMES = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "nn.functional.relu": "relu",
    "nn.functional.silu": "silu",
    "nn.functional.logsigmoid": "logsigmoid",
    "logsumexp": "logsumexp",
    "nn.functional.cross_entropy": "cross_entropy",
    "nn.functional.binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
}
LABELS = make_labels(5, 3)
WEIGHT = make_normal(5).detach().abs()
PROBABILITIES = make_normal(3, 5, seed=3).detach().sigmoid()
EXTRA_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0, "temperature": 0.7}
FUNCTIONS = {
    "softmax": lambda x: F.softmax(x, 0, temperature=0.7),
    "log_softmax": lambda x: F.log_softmax(x, -1, temperature=2),
    "sigmoid": lambda x: F.sigmoid(x, bias=x[0] * 2),
    "relu": lambda x: F.relu(x, bias=x[1] / 3),
    "relu_in_place": lambda x: F.relu(x * 2, inplace=True),
    "silu_in_place": lambda x: F.silu(x * 2, inplace=True, bias=x[2]),
    "logsigmoid": lambda x: F.logsigmoid(x, bias=x[0] * 2),
    "entropy": lambda x: F.softmax_entropy(x, temperature=x[:, 0].exp(), bias=x[1], causal=True),
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS, WEIGHT, **EXTRA_OPTIONS),
    "cross_entropy_soft": lambda x: F.cross_entropy(x, x.cos(), WEIGHT, reduction="none", **EXTRA_OPTIONS),
    "binary": lambda x: F.binary_cross_entropy_with_logits(x, PROBABILITIES, pos_weight=WEIGHT),
    "binary_soft": lambda x: F.binary_cross_entropy_with_logits(x, x.cos(), WEIGHT, pos_weight=WEIGHT),
    "linear": lambda x: F.linear_cross_entropy(x, x[[0, 1, 2, 1, 0]].sin(), LABELS, linear_bias=x[0], **EXTRA_OPTIONS),
    "token_stats": lambda x: sum(F.token_stats(x, LABELS, temperature=x[0, 0].exp())[:2]),
    "distillation": lambda x: F.distillation_loss(x, PROBABILITIES, beta=0.3),
    "parallel": lambda x: F.vocab_parallel_cross_entropy(x, LABELS, class_start=0, num_classes=5, **EXTRA_OPTIONS),
}
LOSSES = list(FUNCTIONS)[8:]


@pytest.mark.parametrize("name", OPINFO_NAMES)
def test_torch_functions_match_pytorch_on_opinfo_samples(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    sample_count = 0
    for info in (entry for entry in op_db if entry.name == name):
        for sample in info.sample_inputs(DEVICE, torch.float64, requires_grad=True):
            operands = sample.noncontiguous() if sample_count % 2 else sample
            assert_same_results(
                getattr(F, OPINFO_NAMES[name]), info.op, operands.input, *operands.args, **operands.kwargs
            )
            sample_count += 1
    assert sample_count


@pytest.mark.parametrize("name", sorted({*OPINFO_NAMES.values(), "linear_cross_entropy"} - {"logsumexp", "logsigmoid"}))
def test_signature_starts_with_pytorch_parameters(name):
    original = getattr(functional, name, None) or pytest.skip(f"PyTorch {torch.__version__} has no {name}")
    actual, expected = (
        [(entry.name, entry.kind, entry.default) for entry in inspect.signature(function).parameters.values()]
        for function in (getattr(F, name), original)
    )
    assert actual[: len(expected)] == expected
    assert F.gelu is functional.gelu


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_functions_pass_gradcheck(name):
    assert torch.autograd.gradcheck(FUNCTIONS[name], make_normal(3, 5), fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivative_passes_gradgradcheck_or_raises_for_losses(name):
    function = FUNCTIONS[name]
    x = make_normal(3, 5)
    if name in LOSSES:
        (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            gradient.square().sum().backward()
    else:
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    with pytest.raises(RuntimeError, match="jvp"):
        torch.func.hessian(lambda x: function(x).square().sum())(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        function(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_pass_opcheck_with_recorded_arguments(name):
    calls = []

    class RecordingMode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "softwarp":
                calls.append((function, arguments))
            return function(*arguments, **keywords or {})

    def copy_as_leaf(argument, differentiable):
        return argument.detach().requires_grad_(differentiable) if torch.is_tensor(argument) else argument

    with RecordingMode():
        compute_with_gradients(FUNCTIONS[name], make_normal(5, 3).T)
    assert len(calls) >= 2
    for call_index, (function, arguments) in enumerate(calls):
        torch.library.opcheck(
            function,
            [copy_as_leaf(value, call_index == argument_index == 0) for argument_index, value in enumerate(arguments)],
        )


def test_torch_functions_compiled_with_fullgraph_match_eager():
    def sum_all_functions(x):
        return sum(function(x).square().sum() for function in FUNCTIONS.values()) + F.gelu(x).sum()

    assert_same_results(
        torch.compile(sum_all_functions, fullgraph=True, backend="aot_eager"), sum_all_functions, make_normal(3, 5)
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_cross_entropy_under_vmap_of_grad_matches_pytorch():
    x = make_normal(2, 3, 5)
    results = [
        torch.func.vmap(torch.func.grad(lambda x, module=module: module.cross_entropy(module.relu(x), LABELS)))(x)
        for module in (F, functional)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, False), (torch.bfloat16, True), (torch.float32, True)])
def test_torch_functions_match_pytorch_dtypes_and_strides(dtype, autocast):
    calls = [
        lambda module, x: module.softmax(x, 1),
        lambda module, x: module.log_softmax(x, 1, dtype=torch.float32),
        lambda module, x: module.sigmoid(x),
        lambda module, x: module.relu(x),
        lambda module, x: module.silu(x),
        lambda module, x: module.cross_entropy(x, LABELS),
        lambda module, x: module.cross_entropy(x, PROBABILITIES.float()),
        lambda module, x: module.binary_cross_entropy_with_logits(x, PROBABILITIES.to(dtype)),
        lambda module, x: module.binary_cross_entropy_with_logits(x, PROBABILITIES.float()),
    ]
    x = make_normal(5, 3, dtype=dtype).T
    with torch.autocast(DEVICE, dtype if dtype.itemsize == 2 else torch.bfloat16, enabled=autocast):
        for call in calls:
            assert_same_results(partial(call, F), partial(call, functional), x, tolerance=4 * torch.finfo(dtype).eps)
            assert call(F, x).stride() == call(functional, x).stride()


@pytest.mark.parametrize("function", [F.cross_entropy, F.binary_cross_entropy_with_logits])
@pytest.mark.parametrize(
    ("dtype", "logit_offset", "scale"), [(torch.float16, 20, 2.0**15), (torch.bfloat16, 1.7, 1.37)]
)
def test_scaled_16_bit_loss_rounds_gradient_once(function, dtype, logit_offset, scale):
    x = (make_normal(3, 5).detach() - logit_offset * (torch.arange(5, device=DEVICE) > 0)).to(dtype).requires_grad_()
    target = torch.eye(5, device=DEVICE)[[0, 0, 0]]
    x_float64 = x.detach().double().requires_grad_()
    (function(x, target) * scale).backward()
    (getattr(functional, function.__name__)(x_float64, target.double()) * scale).backward()
    assert x.grad.any()
    assert torch.equal(x.grad, x_float64.grad.to(dtype))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x, LABELS, WEIGHT, **EXTRA_OPTIONS),
        lambda x: F.cross_entropy(x, LABELS, return_stats=True)[0],
        lambda x: F.cross_entropy(x, PROBABILITIES.float(), **EXTRA_OPTIONS),
        lambda x: F.binary_cross_entropy_with_logits(x, PROBABILITIES.float(), pos_weight=WEIGHT),
        lambda x: F.distillation_loss(x, PROBABILITIES.float(), beta=0.3, row_mask=LABELS != LABELS[0]),
    ],
    ids=["labels", "with_stats", "probabilities", "binary", "distillation"],
)
def test_loss_gradient_is_bitwise_equal_for_wrong_and_correct_prediction(loss):
    """The first step recomputes its gradient in backward, and the second has it from the forward pass."""
    x = make_normal(3, 5, dtype=torch.float32)
    assert torch.equal(*(torch.autograd.grad(loss(x) * 0.37, x)[0] for _ in range(2)))


def test_cross_entropy_second_backward_recomputes_modified_gradient():
    x = make_normal(3, 5)
    loss = F.cross_entropy(x, LABELS)
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    expected = first.clone()
    first.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), (expected,))


def test_cross_entropy_backward_raises_after_in_place_change_to_logits():
    x = make_normal(3, 5) * 1
    loss = F.cross_entropy(x, LABELS)
    F.relu(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("make_array", [np.array, list], ids=["numpy", "list"])
@pytest.mark.parametrize(
    "function",
    [
        partial(F.cross_entropy, target=LABELS),
        partial(F.cross_entropy, target=LABELS, reduction="none"),
        partial(F.softmax, dim=1),
        F.logsumexp,
        lambda x, temperature: F.token_stats(x, LABELS, temperature=temperature).log_prob,
        partial(F.distillation_loss, teacher_logits=PROBABILITIES),
        partial(F.vocab_parallel_cross_entropy, target=LABELS, class_start=0, num_classes=5),
    ],
    ids=["mean", "none", "softmax", "logsumexp", "token_stats", "distillation", "parallel"],
)
def test_backward_ignores_changes_to_a_host_temperature(function, make_array):
    def modify_after_forward(x):
        temperature = make_array([1.0, 2.0, 3.0])
        result = function(x, temperature=temperature)
        temperature[0] = 9.0
        return result

    assert_same_results(
        modify_after_forward, partial(function, temperature=make_array([1.0, 2.0, 3.0])), make_normal(3, 5)
    )


@pytest.mark.parametrize(
    ("function", "name", "make_value"),
    [
        (partial(F.cross_entropy, target=LABELS), "divisor", lambda: np.array(3.0)),
        (partial(F.cross_entropy, target=LABELS), "ignore_index", lambda: np.array(LABELS[0].item())),
        (
            lambda x, **options: F.linear_cross_entropy(
                x, PROBABILITIES[[0, 1, 2, 1, 0]], LABELS, reduction="sum", **options
            ),
            "weight",
            lambda: np.ones(5),
        ),
    ],
    ids=["divisor", "ignore_index", "weight"],
)
def test_backward_ignores_changes_to_other_host_arrays(function, name, make_value):
    def modify_after_forward(x):
        value = make_value()
        result = function(x, **{name: value})
        value += 7
        return result

    assert_same_results(modify_after_forward, partial(function, **{name: make_value()}), make_normal(3, 5))


def test_relu_in_place_on_leaf_raises_before_writing():
    x = make_normal(3, 5)
    with pytest.raises(RuntimeError, match="leaf"):
        F.relu(x, inplace=True)
    assert x.min() < 0


@pytest.mark.parametrize(
    ("name", "arguments", "target"),
    [
        ("Softmax", {"dim": 0}, ()),
        ("LogSoftmax", {"dim": 1}, ()),
        ("Sigmoid", {}, ()),
        ("ReLU", {}, ()),
        ("SiLU", {}, ()),
        ("LogSigmoid", {}, ()),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": int(LABELS[0]), "label_smoothing": 0.2}, (LABELS,)),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHT, "reduction": "sum"}, (PROBABILITIES,)),
    ],
)
def test_modules_match_pytorch_modules(name, arguments, target):
    assert_same_results(getattr(F, name)(**arguments), getattr(torch.nn, name)(**arguments), make_normal(3, 5), *target)


def test_modules_apply_additional_options():
    assert_same_results(
        F.CrossEntropyLoss(**EXTRA_OPTIONS), partial(F.cross_entropy, **EXTRA_OPTIONS), make_normal(3, 5), LABELS
    )
    assert_same_results(F.Softmax(1, temperature=3), lambda x: torch.softmax(x / 3, 1), make_normal(3, 5))


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda x: F.softmax(x.long(), 0), TypeError, "input must have a floating"),
        (lambda x: F.softmax(x, 2), ValueError, "out of range"),
        (lambda x: F.cross_entropy(x, LABELS[:2]), ValueError, "target must be labels"),
        (lambda x: F.cross_entropy(x, x.long()), TypeError, "target shaped like"),
        (lambda x: F.cross_entropy(x, LABELS, x[0]), ValueError, "with respect to weight"),
        (lambda x: F.cross_entropy(x, LABELS, reduction="avg"), ValueError, "reduction"),
        (lambda x: F.linear_cross_entropy(x, x.T, LABELS), ValueError, "linear_weight must have shape"),
        (lambda x: F.linear_cross_entropy(x, x.float(), LABELS), TypeError, "linear_weight must be"),
        (lambda x: F.linear_cross_entropy(x, x, LABELS[:2]), ValueError, "target must be labels"),
        (
            lambda x: F.vocab_parallel_cross_entropy(x, LABELS, class_start=0, num_classes=9),
            ValueError,
            "num_classes=9",
        ),
    ],
)
def test_torch_functions_raise_descriptive_errors_for_invalid_arguments(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call(make_normal(3, 5))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs PyTorch on a GPU")
def test_cross_entropy_in_cuda_graph_on_side_stream_matches_eager():
    def compute_loss(x):
        return F.cross_entropy(F.relu(x), LABELS) * 3

    graphed = torch.cuda.make_graphed_callables(compute_loss, (make_normal(3, 5, seed=5),))
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in (1, 1, 2):
            assert_same_results(
                *(lambda x, module=module, scale=scale: module(x) * scale for module in (graphed, compute_loss)),
                make_normal(3, 5),
            )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_functions_under_checkpoint_match_eager_and_store_no_gradient(name):
    checkpointed = partial(import_module("torch.utils.checkpoint").checkpoint, FUNCTIONS[name], use_reentrant=False)
    assert_same_results(checkpointed, FUNCTIONS[name], make_normal(3, 5))
    assert not hasattr(checkpointed(make_normal(3, 5)).grad_fn, "fused_state")


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:size_average and reduce")
def test_torch_functions_accept_deprecated_and_tensor_valued_options():
    def pass_tensor_options(module, x):
        return module.cross_entropy(x, LABELS, ignore_index=LABELS[0], label_smoothing=torch.tensor(0.125))

    def pass_deprecated_options(module, x):
        return module.cross_entropy(module.softmax(x), LABELS, size_average=False) + module.cross_entropy(
            x, LABELS, reduce=False
        )

    assert_same_results(partial(pass_tensor_options, F), partial(pass_tensor_options, functional), make_normal(3, 5))
    assert_same_results(
        torch.compile(partial(pass_deprecated_options, F), fullgraph=True, backend="eager"),
        partial(pass_deprecated_options, functional),
        make_normal(3, 5),
    )
    assert F.relu(make_normal(3, 5).detach().to_sparse()).is_sparse


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["ReLU", "SiLU"])
def test_in_place_activation_returns_input_object(name, mode):
    x = make_normal(3, 5) * 1
    with mode():
        assert getattr(F, name)(inplace=True)(x) is x
    torch.testing.assert_close(x, getattr(torch.nn, name)()(make_normal(3, 5)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, PROBABILITIES, ignore_index=1),
        lambda x: F.CrossEntropyLoss(ignore_index=0)(x, PROBABILITIES),
        lambda x: F.linear_cross_entropy(x, make_normal(5, 5), PROBABILITIES, ignore_index=1),
    ],
)
def test_cross_entropy_rejects_ignore_index_with_probabilities(call):
    with pytest.raises(ValueError, match="ignore_index is for labels"):
        call(make_normal(3, 5))


@pytest.mark.parametrize("scale", [1e-40, 3e38])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, **options: F.linear_cross_entropy(x, make_normal(5, 5, dtype=x.dtype), LABELS, **options),
        partial(F.vocab_parallel_cross_entropy, target=LABELS, class_start=0, num_classes=5),
    ],
    ids=["linear", "parallel"],
)
def test_mean_loss_is_invariant_to_class_weight_scale(loss, smoothing, scale):
    scaled_loss, unit_loss = (partial(loss, weight=torch.full((5,), value, device=DEVICE)) for value in (scale, 1.0))
    assert_same_results(scaled_loss, unit_loss, make_normal(3, 5, dtype=torch.float32), label_smoothing=smoothing)
