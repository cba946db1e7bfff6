"""Compares masks, biases, temperatures, statistics and distillation with their definitions in PyTorch."""

from functools import partial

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
from softwarp.torch import losses, op_registration  # isort: skip
from softwarp.torch.tensors import DispatchPath  # isort: skip
from torch.testing._internal.two_tensor import TwoTensor  # isort: skip

functional = torch.nn.functional
pytestmark = GPU_IF_AVAILABLE
inf = torch.inf
LABELS = torch.tensor([4, -100, 0], device=DEVICE)
DEFINITIONS = {
    "softmax": lambda z, dim: z.softmax(dim),
    "log_softmax": lambda z, dim: z.log_softmax(dim),
    "logsumexp": lambda z, dim: z.logsumexp(dim),
    "softmax_entropy": lambda z, dim: -(z.softmax(dim) * z.log_softmax(dim)).sum(dim),
}


def make_temperatures(*shape):
    return (make_normal(*shape, seed=7).detach().abs() + 0.5).requires_grad_()


def make_both_paths(function):
    """Return `function`, and a wrapper that forces the decomposition which an unknown tensor subclass gets."""

    def call_decomposition(*arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            for module in (op_registration, losses):
                patch.setattr(module, "is_eager", lambda *tensors: False)
            patch.setattr(op_registration, "select_dispatch_path", lambda *tensors: DispatchPath.DECOMPOSITION)
            return function(*arguments, **options)

    return function, call_decomposition


@pytest.mark.parametrize(("dim", "shape"), [(-1, ()), (1, (2, 4)), (0, (1, 3, 4))])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_softmax_family_with_learned_temperature_and_bias_matches_reference(name, dim, shape):
    def compute_reference(x, dim, temperature, bias):
        return DEFINITIONS[name](x / (temperature.unsqueeze(dim) if len(shape) == 2 else temperature) + bias, dim)

    for function in make_both_paths(getattr(F, name)):
        assert_same_results(
            function,
            compute_reference,
            make_normal(2, 3, 4),
            dim,
            temperature=make_temperatures(*shape),
            bias=make_normal(3, 1, seed=1) * make_normal(4),
        )


@pytest.mark.parametrize("name", DEFINITIONS)
def test_softmax_family_ignores_excluded_elements(name):
    """Row 0 is fully masked, row 1 has a masked NaN and row 2 has a logit of -inf. `causal` also applies."""
    x = make_normal(4, 5).detach()
    x[1, 0] = x[1, 4] = torch.nan
    x[2, 1] = -inf
    where = torch.ones(4, 5, dtype=torch.bool, device=DEVICE)
    where[0] = where[1, 0] = False
    is_included = where.tril(1) & (x != -inf)
    leaves = {"input": x.requires_grad_(), "temperature": make_temperatures(4), "bias": make_normal(5)}

    def compute_reference(input, temperature, bias):
        rows = [
            DEFINITIONS[name](input[index, is_included[index]] / temperature[index] + bias[is_included[index]], 0)
            for index in (1, 2, 3)
        ]
        return torch.cat([row.reshape(-1) for row in rows])

    for function in make_both_paths(partial(getattr(F, name), dim=-1, where=where, causal=True)):
        result = function(**leaves)
        is_nonempty = is_included if result.dim() == 2 else is_included.any(1)
        assert (result[~is_nonempty] == (-inf if name.startswith("log") else 0)).all()
        assert_same_results(
            lambda function=function, is_nonempty=is_nonempty, **arguments: function(**arguments)[is_nonempty],
            compute_reference,
            **leaves,
        )


@pytest.mark.parametrize("name", DEFINITIONS)
def test_softmax_family_with_where_true_gives_no_nan_for_fully_masked_row(name):
    x = torch.full((1, 3), -inf, device=DEVICE, requires_grad=True)
    for function in make_both_paths(getattr(F, name)):
        result, gradient = compute_with_gradients(function, x, -1, where=True)
        assert (result == (-inf if name.startswith("log") else 0)).all()
        assert gradient.isfinite().all()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_softmax_family_with_all_options_passes_gradgradcheck(name):
    where = make_normal(3, 4, seed=5) > -1

    def compute_finite_result(x, temperature, bias):
        result = getattr(F, name)(x, -1, temperature=temperature, where=where, bias=bias, causal=True)
        return torch.where(result == -inf, 0, result)

    leaves = make_normal(3, 4), make_temperatures(3), make_normal(4)
    assert torch.autograd.gradgradcheck(compute_finite_result, leaves, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize(("dim", "keepdim"), [((0, 2), False), ([1], True), (None, False)])
def test_logsumexp_over_several_axes_matches_pytorch(dim, keepdim):
    def compute_reference(x, temperature):
        return torch.logsumexp(x / temperature, (0, 1, 2) if dim is None else dim, keepdim)

    assert_same_results(
        partial(F.logsumexp, dim=dim, keepdim=keepdim),
        compute_reference,
        make_normal(2, 3, 4),
        temperature=make_temperatures(),
    )


@pytest.mark.parametrize(
    "function",
    [
        partial(F.softmax, dim=-1),
        F.softmax_entropy,
        partial(F.cross_entropy, target=LABELS),
        partial(F.vocab_parallel_cross_entropy, target=LABELS, class_start=0, num_classes=5),
        lambda x, **options: F.token_stats(x, LABELS, **options).log_prob,
        lambda x, **options: F.distillation_loss(x, x.detach().flip(-1), **options),
    ],
)
def test_temperature_gradient_is_invariant_to_large_logit_offset(function):
    x = (make_normal(3, 5, dtype=torch.float32).detach() * 4).round() / 4
    temperature = torch.tensor(0.7, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(
        *(compute_with_gradients(function, value, temperature=temperature) for value in (x + 2**20, x))
    )


def scale_and_cap(x, temperature, softcap):
    z = x / temperature.reshape(-1, 1)
    return z if softcap is None else softcap * (z / softcap).tanh()


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (LABELS, {}),
        (LABELS, {"softcap": 2.0, "label_smoothing": 0.1}),
        (make_normal(3, 5).detach().sigmoid().requires_grad_(), {"softcap": 2.0}),
    ],
)
def test_cross_entropy_with_row_temperatures_and_divisor_matches_reference(target, options):
    def compute_reference(x, target, temperature, divisor, softcap=None, **other_options):
        return (
            functional.cross_entropy(scale_and_cap(x, temperature, softcap), target, reduction="sum", **other_options)
            / divisor
        )

    divisor = torch.tensor(7, device=DEVICE) if options else 7
    for function in make_both_paths(F.cross_entropy):
        assert_same_results(
            function,
            compute_reference,
            make_normal(3, 5),
            target,
            temperature=make_temperatures(3),
            divisor=divisor,
            **options,
        )


def test_cross_entropy_temperature_gradient_skips_masked_logits_and_ignored_rows():
    x = make_normal(3, 5).detach()
    x[:, 2] = -inf
    x[1] = torch.nan
    temperature = make_temperatures()
    expected = compute_with_gradients(
        lambda t: functional.cross_entropy(x[::2, [0, 1, 3, 4]] / t, LABELS.new_tensor([3, 0])), temperature
    )
    torch.testing.assert_close(compute_with_gradients(F.cross_entropy, x, LABELS, temperature=temperature), expected)


def compute_reference_stats(x, temperature, softcap=None):
    z = scale_and_cap(x, temperature, softcap)
    log_prob = -functional.cross_entropy(z, LABELS, reduction="none")
    return torch.stack([log_prob, DEFINITIONS["softmax_entropy"](z, 1), z.logsumexp(1)]) * (LABELS >= 0)


@pytest.mark.parametrize(("used_indices", "softcap"), [([0], None), ([1], None), ([0, 1, 2], None), ([0, 2], 2.0)])
def test_token_stats_with_unused_outputs_matches_reference(used_indices, softcap):
    x = make_normal(3, 5)
    for function in make_both_paths(partial(F.token_stats, target=LABELS, dim=0, softcap=softcap)):

        def compute_actual(x, temperature, function=function):
            stats = function(x.T, temperature=temperature)
            assert stats.argmax.tolist() == torch.where(LABELS >= 0, x.argmax(1), -1).tolist()
            return torch.stack([stats[index] for index in used_indices])

        assert_same_results(
            compute_actual,
            lambda x, temperature: compute_reference_stats(x, temperature, softcap)[used_indices],
            x,
            make_temperatures(3),
        )


@pytest.mark.parametrize(
    "loss",
    [*make_both_paths(F.cross_entropy), partial(F.vocab_parallel_cross_entropy, class_start=0, num_classes=5)],
    ids=["kernels", "decomposition", "parallel"],
)
def test_cross_entropy_with_return_stats_matches_token_stats(loss):
    x = make_normal(3, 5)
    stats = loss(x, LABELS, return_stats=True)[1]
    torch.testing.assert_close(stats, F.token_stats(x, LABELS))
    assert not any(value.requires_grad for value in stats)
    assert_same_results(
        lambda x: loss(x, LABELS, return_stats=True, divisor=4)[0], lambda x: functional.cross_entropy(x, LABELS) / 2, x
    )


def test_float16_logits_give_documented_result_dtypes():
    x = (make_normal(3, 5).detach() * 2e4).half().requires_grad_()
    min_indices = x.argmin(1)
    exact = functional.cross_entropy(x.float(), min_indices, reduction="sum")
    assert F.cross_entropy(x, min_indices, reduction="sum") == inf
    for loss in (F.cross_entropy, partial(F.vocab_parallel_cross_entropy, class_start=0, num_classes=5)):
        torch.testing.assert_close(loss(x, min_indices, reduction="sum", dtype=torch.float32), exact)
    assert [value.dtype for value in F.token_stats(x, LABELS)] == [torch.float32] * 3 + [torch.int64]
    for function in (F.logsumexp, F.softmax_entropy, partial(F.distillation_loss, teacher_logits=x.float())):
        assert [function(x).dtype, function(x, dtype=torch.float32).dtype] == [torch.float16, torch.float32]
    with torch.autocast(DEVICE, torch.float16):
        assert F.distillation_loss(x, x).dtype == torch.float32


@pytest.mark.parametrize(("beta", "reduction"), [(0, "mean"), (1, "none"), (0.3, "sum")])
@pytest.mark.parametrize(("softcap", "teacher_softcap"), [(None, None), (1.5, None), (None, 0.8), (1.5, 0.8)])
def test_distillation_loss_matches_reference_and_gives_teacher_no_gradient(beta, reduction, softcap, teacher_softcap):
    teacher = make_normal(3, 5, seed=4)
    row_mask = LABELS >= 0

    def compute_reference(x, temperature):
        q = scale_and_cap(x, temperature, softcap).softmax(1)
        p = scale_and_cap(teacher.detach(), temperature, teacher_softcap).softmax(1)
        m = beta * p + (1 - beta) * q
        weights = (beta, 1 - beta) if 0 < beta < 1 else (1, 1)  # for beta of 0 or 1, one term is 0
        row_losses = (weights[0] * p * (p / m).log() + weights[1] * q * (q / m).log()).sum(1) * row_mask
        return row_losses if reduction == "none" else row_losses.sum() / (2 if reduction == "mean" else 1)

    loss = partial(F.distillation_loss, teacher_logits=teacher, beta=beta, row_mask=row_mask, reduction=reduction)
    loss = partial(loss, softcap=softcap, teacher_softcap=teacher_softcap)
    for function in make_both_paths(loss):
        assert_same_results(function, compute_reference, make_normal(3, 5), temperature=make_temperatures(3))
    loss(make_normal(3, 5)).sum().backward()
    assert teacher.grad is None


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_temperature_gradient_under_vmap_matches_loop_over_samples():
    def sum_statistics(x, temperature):
        attention = F.softmax(x, -1, temperature=temperature, causal=True)
        stats = F.token_stats(attention, LABELS, temperature=temperature)
        return (stats.log_prob + F.softmax_entropy(x, temperature=temperature)).sum()

    x = make_normal(2, 3, 5).detach()
    temperature = make_temperatures()
    actual = torch.func.vmap(torch.func.grad(sum_statistics, 1), (0, None))(x, temperature.detach())
    torch.testing.assert_close(
        actual, torch.stack([torch.autograd.grad(sum_statistics(value, temperature), temperature)[0] for value in x])
    )
    summed = torch.func.vmap(sum_statistics, (0, None))(x, temperature).sum()
    torch.testing.assert_close(torch.autograd.grad(summed, temperature)[0], actual.sum())


def test_module_registers_temperature_as_parameter_or_buffer():
    loss_module = F.CrossEntropyLoss(temperature=torch.nn.Parameter(make_temperatures().detach()))
    loss_module(make_normal(3, 5), make_labels(5, 3)).backward()
    assert [value.grad is not None for value in loss_module.parameters()] == [True]
    assert F.Softmax(1, temperature=torch.ones(3)).half().temperature.dtype == torch.float16


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda x: F.softmax(x, 1, where=torch.ones_like(x)), TypeError, "where must be boolean"),
        (lambda x: F.softmax(x, 1, where=[True] * 5), TypeError, "where must be a tensor"),
        (lambda x: F.log_softmax(x, 0, causal=True), ValueError, "causal needs the last axis"),
        (lambda x: F.logsumexp(x, temperature=x[0].abs()), ValueError, "temperature must have shape"),
        (lambda x: F.softmax_entropy(x, dtype=torch.int64), TypeError, "dtype must be a floating"),
        (lambda x: F.token_stats(x, x), ValueError, "target must be integer labels"),
        (lambda x: F.cross_entropy(x, x, return_stats=True), ValueError, "return_stats needs labels"),
        (lambda x: F.cross_entropy(x, LABELS, reduction="sum", divisor=2), ValueError, "divisor needs the reduction"),
        (lambda x: F.cross_entropy(x, LABELS, divisor=make_normal()), ValueError, "with respect to divisor"),
        (lambda x: F.cross_entropy(x, LABELS, z_loss=make_normal()), TypeError, "z_loss must be a number"),
        (lambda x: F.distillation_loss(x, x[0]), ValueError, "teacher_logits must have the shape"),
        (lambda x: F.distillation_loss(x, x, beta=2), ValueError, "beta must be from 0 to 1"),
        (lambda x: F.distillation_loss(x, x, softcap=0), ValueError, "^softcap must be positive"),
        (lambda x: F.distillation_loss(x, x, teacher_softcap=-1), ValueError, "teacher_softcap must be positive"),
    ],
)
def test_kernels_and_decompositions_reject_invalid_options(invalid_call, error, message):
    x = make_normal(3, 5).detach()
    for value in (x, TwoTensor(x, x.clone())):
        with pytest.raises(error, match=message):
            invalid_call(value)
