"""With every schedule, each loss of the fused layer matches its formula in PyTorch's functions."""

from functools import partial

import pytest

from softwarp.system import driver
from torch_support import DEVICE, assert_same_results, compute_with_gradients, make_labels, make_normal, torch

import softwarp.torch as F  # isort: skip
from softwarp.torch.fused_linear import matmul, schedule  # isort: skip
from softwarp.torch.fused_linear.schedule import Method, Schedule  # isort: skip

functional = torch.nn.functional
pytestmark = pytest.mark.gpu if DEVICE == "cuda" or not driver.is_simulating() else []
ROWS = 5
FEATURES = 3
CLASSES = 19
TARGET = torch.tensor([18, -100, 0, 8, 7], device=DEVICE)  # at the edges of chunks of 8 classes


def make_layer(dtype=torch.float64, features=FEATURES, seed=0):
    x = make_normal(ROWS, features, dtype=dtype, seed=seed)
    return x, make_normal(CLASSES, features, dtype=dtype, seed=seed + 1)


def make_row_temperatures():
    return torch.linspace(0.5, 2, ROWS, dtype=torch.float64, device=DEVICE)


def compute_scaled_logits(x, matrix, bias=None, temperature=1.0, softcap=None):
    z = functional.linear(x, matrix, bias) / torch.as_tensor(temperature, dtype=x.dtype, device=DEVICE).reshape(-1, 1)
    return z if softcap is None else softcap * (z / softcap).tanh()


def compute_reference_loss(x, matrix, target, linear_bias=None, temperature=1.0, softcap=None, **options):
    return functional.cross_entropy(
        compute_scaled_logits(x, matrix, linear_bias, temperature, softcap), target, **options
    )


def compute_reference_stats(x, matrix, target, linear_bias=None, temperature=1.0, softcap=None):
    z = compute_scaled_logits(x, matrix, linear_bias, temperature, softcap)
    is_counted = target != -100
    log_prob = -functional.cross_entropy(z, target, reduction="none")
    entropy = -(z.softmax(1) * z.log_softmax(1)).sum(1)
    return log_prob, entropy * is_counted, z.logsumexp(1) * is_counted, torch.where(is_counted, z.argmax(1), -1)


def compute_reference_distillation(
    x, matrix, teacher_x, teacher_matrix, beta=0.0, temperature=1.0, row_mask=None, **options
):
    q = compute_scaled_logits(x, matrix, options.get("linear_bias"), temperature, options.get("softcap")).softmax(1)
    teacher_layer = teacher_x, teacher_matrix, options.get("teacher_bias")
    p = compute_scaled_logits(*teacher_layer, temperature, options.get("teacher_softcap")).softmax(1)
    m = beta * p + (1 - beta) * q
    mixture_terms = beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()
    losses = {0: p * (p / q).log(), 1: q * (q / p).log()}.get(beta, mixture_terms).sum(1)
    return (losses if row_mask is None else losses[row_mask]).mean()


def stack_statistics(compute_stats, selection=slice(3)):
    return lambda *arguments, **options: torch.stack(compute_stats(*arguments, **options)[selection])


def test_linear_cross_entropy_with_return_stats_matches_pytorch(method):
    x, matrix = make_layer()
    logit_options = {"linear_bias": make_normal(CLASSES), "temperature": make_row_temperatures(), "softcap": 3.0}
    options = logit_options | {"weight": make_normal(CLASSES).detach().abs(), "label_smoothing": 0.1}
    actual = []

    def compute_loss(*arguments, **options):
        value, stats = F.linear_cross_entropy(*arguments, **options, return_stats=True)
        actual.extend(stats)
        return value

    assert_same_results(compute_loss, compute_reference_loss, x, matrix, TARGET, **options)
    torch.testing.assert_close(actual, list(compute_reference_stats(x, matrix, TARGET, **logit_options)))
    assert not any(tensor.requires_grad for tensor in actual)


@pytest.mark.parametrize("method", [Method.ONE_CHUNK, Method.ROWS_RECOMPUTED, Method.CLASSES], indirect=True)
@pytest.mark.parametrize("selection", [slice(3), slice(1), slice(1, 2)], ids=["all", "log_prob", "entropy"])
def test_linear_token_stats_matches_pytorch_for_each_subset_of_gradients(method, selection):
    functions = (stack_statistics(function, selection) for function in (F.linear_token_stats, compute_reference_stats))
    assert_same_results(*functions, *make_layer(), TARGET, linear_bias=make_normal(CLASSES), temperature=0.7)


@pytest.mark.parametrize("softcaps", [{}, {"softcap": 1.5}, {"softcap": 1.5, "teacher_softcap": 0.8}])
def test_linear_distillation_loss_with_mask_and_biases_matches_pytorch(softcaps, method):
    teacher = (tensor.detach() for tensor in make_layer(features=4, seed=5))
    options = {"linear_bias": make_normal(CLASSES), "teacher_bias": make_normal(CLASSES, seed=3).detach(), "beta": 0.3}
    options |= {"row_mask": TARGET >= 0, "temperature": make_row_temperatures()} | softcaps
    assert_same_results(F.linear_distillation_loss, compute_reference_distillation, *make_layer(), *teacher, **options)


def test_linear_cross_entropy_gives_equal_gradients_in_a_second_backward(method):
    leaves = make_layer()
    loss = F.linear_cross_entropy(*leaves, TARGET)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first)
    torch.testing.assert_close(first, torch.autograd.grad(compute_reference_loss(*leaves, TARGET), leaves))


def test_linear_cross_entropy_saves_no_uninitialised_memory(method):
    saved_tensors = []
    torch.use_deterministic_algorithms(True, warn_only=True)  # `empty` then fills its result with NaN
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda packed: packed):
            F.linear_cross_entropy(*make_layer(), TARGET.clamp(min=0), linear_bias=make_normal(CLASSES))
    finally:
        torch.use_deterministic_algorithms(False)
    assert saved_tensors
    assert not any(tensor.isnan().any() for tensor in saved_tensors)


def test_linear_cross_entropy_under_autocast_leaves_float32_gradients_unrounded(method):
    rounded = [tensor.detach().bfloat16().float().requires_grad_() for tensor in make_layer()]
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = compute_with_gradients(F.linear_cross_entropy, *rounded, TARGET)
    torch.testing.assert_close(
        actual, compute_with_gradients(compute_reference_loss, *rounded, TARGET), rtol=0.02, atol=0.01
    )
    assert (actual[2] != actual[2].bfloat16()).any()


def test_linear_cross_entropy_differentiates_a_per_row_temperature(method):
    temperature = make_row_temperatures().requires_grad_()
    assert_same_results(
        F.linear_cross_entropy, compute_reference_loss, *make_layer(), TARGET, temperature=temperature, softcap=3.0
    )


@pytest.mark.parametrize("beta", [0, 1])
def test_linear_distillation_loss_includes_the_teacher_in_the_temperature_gradient(beta):
    teacher = (tensor.detach() for tensor in make_layer(seed=5))
    temperature = torch.tensor(1.5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert_same_results(
        F.linear_distillation_loss,
        compute_reference_distillation,
        *make_layer(),
        *teacher,
        beta=beta,
        temperature=temperature,
    )


def test_linear_cross_entropy_with_a_masked_class_has_a_finite_temperature_gradient():
    x, matrix = make_layer()
    temperature = make_row_temperatures().unsqueeze(1).requires_grad_()
    bias = torch.zeros(CLASSES + 1, dtype=torch.float64, device=DEVICE)
    bias[-1] = -torch.inf
    masked = F.linear_cross_entropy(
        x, torch.cat([matrix, matrix[:1]]), TARGET, linear_bias=bias, temperature=temperature
    )
    losses = masked, compute_reference_loss(x, matrix, TARGET, temperature=temperature)
    torch.testing.assert_close(*(torch.autograd.grad(loss, temperature) for loss in losses))


def test_linear_distillation_loss_accepts_another_teacher_dtype_and_detaches_the_teacher():
    student = make_layer(torch.float32)
    teacher = [
        tensor.detach().mul(2).round().bfloat16().requires_grad_() for tensor in make_layer(seed=5)
    ]  # exact logits
    loss = F.linear_distillation_loss(*student, *teacher)
    loss.backward()
    torch.testing.assert_close(loss, compute_reference_distillation(*student, *(tensor.float() for tensor in teacher)))
    assert teacher[0].grad is teacher[1].grad is None


def test_class_chunks_accumulate_the_input_gradient_in_float32(monkeypatch):
    destinations = []
    multiply = matmul._multiply_matrices
    monkeypatch.setattr(schedule, "select_schedule", lambda *_: Schedule(Method.CLASSES, 8))
    monkeypatch.setattr(
        matmul, "_multiply_matrices", lambda *arguments: (destinations.append(arguments[2:]), multiply(*arguments))
    )
    compute_with_gradients(F.linear_cross_entropy, *make_layer(torch.bfloat16), TARGET)
    assert {out.dtype for out, accumulate in destinations if accumulate} == {torch.float32}


@pytest.mark.parametrize("loss", ["cross_entropy", "token_stats", "distillation"])
def test_fused_losses_drop_ignored_rows_before_the_matrix_products(loss, monkeypatch):
    row_counts = set()
    compute = matmul.compute_logits
    monkeypatch.setattr(
        matmul, "compute_logits", lambda *arguments: (row_counts.add(len(arguments[0].input)), compute(*arguments))[1]
    )
    target = torch.tensor([-100, 3, -100, -100, 18], device=DEVICE)
    x, matrix = make_layer()
    options = {"temperature": make_row_temperatures()}
    if loss == "cross_entropy":
        assert_same_results(
            F.linear_cross_entropy, compute_reference_loss, x, matrix, target, reduction="none", **options
        )
    elif loss == "token_stats":
        assert_same_results(
            stack_statistics(F.linear_token_stats),
            stack_statistics(compute_reference_stats),
            x,
            matrix,
            target,
            **options,
        )
        actual, expected = (function(x, matrix, target) for function in (F.linear_token_stats, compute_reference_stats))
        assert actual.argmax.equal(expected[3])
    else:
        teacher = (tensor.detach() for tensor in make_layer(seed=5))
        assert_same_results(
            F.linear_distillation_loss, compute_reference_distillation, x, matrix, *teacher, row_mask=target >= 0
        )
    assert row_counts == {2}


def make_fused_loss(name, target):
    """Return a function of the input, the weight and the bias that ignores the rows whose `target` is -100."""
    if name == "cross_entropy":
        return lambda x, matrix, bias: F.linear_cross_entropy(x, matrix, target, linear_bias=bias)
    if name == "token_stats":
        return lambda x, matrix, bias: sum(F.linear_token_stats(x, matrix, target, linear_bias=bias)[:3])
    return lambda x, matrix, bias: F.linear_distillation_loss(
        x, matrix, x, matrix.flip(0), linear_bias=bias, row_mask=target >= 0
    )


def assert_ignored_row_adds_nothing(function, dtype=torch.float64, requires_input_grad=True):
    """Assert that NaN in the ignored row 1 changes no result. The input is too wide for that row to be dropped."""
    x, matrix = make_layer(dtype, features=16)
    corrupted = x.detach().clone()
    corrupted[1, ::2] = torch.nan
    corrupted[1, 1::2] = torch.inf
    actual, expected = (
        compute_with_gradients(
            function, input.requires_grad_(requires_input_grad), matrix, make_normal(CLASSES, dtype=dtype)
        )
        for input in (corrupted, x.detach())
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "distillation"])
@pytest.mark.parametrize("requires_input_grad", [True, False])
def test_fused_loss_is_unaffected_by_non_finite_ignored_row_to_any_gradient(name, requires_input_grad, method):
    assert_ignored_row_adds_nothing(make_fused_loss(name, TARGET), requires_input_grad=requires_input_grad)


def test_fused_loss_is_unaffected_by_non_finite_ignored_row_under_autocast(method):
    function = torch.autocast(DEVICE, torch.bfloat16)(make_fused_loss("cross_entropy", TARGET))
    assert_ignored_row_adds_nothing(function, torch.float32)


def test_fused_loss_is_unaffected_by_non_finite_ignored_row_when_compiled():
    function = make_fused_loss("cross_entropy", TARGET)
    assert_ignored_row_adds_nothing(torch.compile(function, backend="aot_eager", fullgraph=True))


def test_fused_loss_is_unaffected_by_non_finite_ignored_row_for_a_tensor_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x, matrix = make_layer()
    x = x.detach().index_fill(0, torch.tensor([1], device=DEVICE), torch.nan)
    weight = TwoTensor(matrix.detach(), matrix.detach().clone()).requires_grad_()
    (actual,) = torch.autograd.grad(F.linear_cross_entropy(x, weight, TARGET), weight)
    torch.testing.assert_close(
        actual.a, torch.autograd.grad(compute_reference_loss(x.nan_to_num(), matrix, TARGET), matrix)[0]
    )


@pytest.mark.parametrize(
    ("target", "outlier", "options"),
    [
        (TARGET, 0, {"divisor": 0}),
        (TARGET.clamp(max=-100), 0, {"divisor": 0}),
        (TARGET, 3e38, {}),
        (TARGET, 0, {"weight": torch.full((CLASSES,), 1e38, device=DEVICE), "divisor": 1e36}),
        (make_normal(ROWS, CLASSES).detach().softmax(1), 0, {}),
    ],
    ids=["divisor 0", "divisor 0 and no rows", "sum overflows", "weighted loss overflows", "float64 target"],
)
def test_linear_cross_entropy_matches_cross_entropy_on_special_values(target, outlier, options, method):
    bias = torch.zeros(CLASSES, device=DEVICE)
    bias[1] = outlier
    assert_same_results(
        lambda x, matrix: F.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options),
        lambda x, matrix: F.cross_entropy(functional.linear(x, matrix, bias), target, **options),
        *make_layer(torch.float32),
        tolerance=1e-4,
    )


def test_linear_distillation_loss_is_nan_for_a_divisor_of_zero():
    assert F.linear_distillation_loss(*make_layer(), *make_layer(seed=5), divisor=0).isnan()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [False, True])
def test_multiply_accumulates_in_float32_without_out_dtype(dtype, accumulate, monkeypatch):
    monkeypatch.setattr(matmul, "_supports_out_dtype", lambda *_: False)
    monkeypatch.setattr(matmul, "_UPCAST_TILE", 2)
    left = make_normal(5, 7, dtype=dtype).detach()
    right = make_normal(7, 3, dtype=dtype).detach()
    out = torch.full((5, 3), 1.0 if accumulate else torch.nan, device=DEVICE)
    matmul._multiply_matrices(left, right, out, accumulate)
    torch.testing.assert_close(out, left.float() @ right.float() + accumulate)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), [True, False]), ((8, 0), [True, True])])
def test_supports_out_dtype_needs_ampere_for_bfloat16(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    supports_out_dtype = partial(matmul._supports_out_dtype.__wrapped__, torch.device("cuda", 0))
    assert [supports_out_dtype(dtype) for dtype in (torch.float16, torch.bfloat16)] == expected


def test_multiply_accumulates_in_float32_under_allow_fp16_accumulation(monkeypatch):
    settings = torch.backends.cuda.matmul

    def emulate_cuda_addmm(input, left, right, out_dtype, beta, out):
        assert not settings.allow_fp16_accumulation
        out.copy_(left.to(out_dtype) @ right.to(out_dtype))

    if DEVICE == "cpu":
        monkeypatch.setattr(matmul, "_supports_out_dtype", lambda *_: True)
        monkeypatch.setattr(torch, "addmm", emulate_cuda_addmm)
    factor = torch.full((8, 8), 256.0, dtype=torch.float16, device=DEVICE)  # the products overflow float16
    out = torch.empty(8, 8, device=DEVICE)
    settings.allow_fp16_accumulation = True
    try:
        matmul._multiply_matrices(factor, factor, out, accumulate=False)
        assert settings.allow_fp16_accumulation
    finally:
        settings.allow_fp16_accumulation = False
    assert (out == 8 * 256**2).all()


def test_traced_linear_cross_entropy_does_not_specialize_on_ignored_rows():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, matrix = (tensor.detach() for tensor in make_layer())
    traced = make_fx(lambda target: F.linear_cross_entropy(x, matrix, target))(TARGET.clamp(max=-100))
    torch.testing.assert_close(traced(TARGET), compute_reference_loss(x, matrix, TARGET))


def test_compiled_linear_token_stats_reselects_its_schedule_for_a_new_row_count():
    def compute_loss(x, matrix, target):
        return F.linear_token_stats(x, matrix, target, memory_limit=1500).log_prob

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True, dynamic=True)
    x, matrix = make_layer()
    for row_count in (2, 5):  # one chunk, and then chunks of rows
        arguments = x[:row_count].detach().requires_grad_(), matrix, TARGET[:row_count]
        assert_same_results(compiled, lambda *arguments: compute_reference_stats(*arguments)[0], *arguments)


def test_linear_cross_entropy_applies_divisor_and_dtype():
    x, matrix = make_layer(torch.bfloat16)
    loss = partial(F.linear_cross_entropy, x, matrix, TARGET, dtype=torch.float32)
    total = functional.cross_entropy(functional.linear(x, matrix).float(), TARGET, reduction="sum")
    for divisor in (7, torch.tensor(7, device=DEVICE)):
        torch.testing.assert_close(loss(divisor=divisor), total / 7)
    assert loss(divisor=torch.zeros((), device=DEVICE)).isnan()


def test_linear_token_stats_preserves_the_batch_axes_of_a_strided_input():
    x = make_normal(2, 3, FEATURES)[:, :-1]
    stats = F.linear_token_stats(x, make_layer()[1], make_labels(CLASSES, 2, 2))
    expected = compute_reference_stats(x.flatten(0, 1), make_layer()[1], make_labels(CLASSES, 2, 2).flatten())
    torch.testing.assert_close(list(stats), [tensor.reshape(2, 2) for tensor in expected])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_limit": 100}, ValueError, r"memory_limit is 100 bytes, but 5 rows of 19 classes need at least \d+"),
        ({"memory_limit": "1GB"}, TypeError, "memory_limit must be a number of bytes"),
        ({"memory_limit": float("nan")}, ValueError, "memory_limit must be a number of bytes"),
        ({"temperature": torch.ones(CLASSES)}, ValueError, "temperature must have shape"),
        ({"divisor": 2, "reduction": "sum"}, ValueError, "divisor needs the reduction"),
        ({"divisor": torch.ones(2)}, ValueError, r"divisor must have shape \(\)"),
        ({"divisor": -1}, ValueError, "divisor must be positive"),
        ({"divisor": torch.tensor(-1)}, ValueError, "divisor must be positive"),
        ({"dtype": torch.int32}, TypeError, "dtype must be a floating-point"),
        ({"linear_bias": [0.0]}, TypeError, "linear_bias must be a tensor"),
    ],
)
def test_linear_cross_entropy_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        F.linear_cross_entropy(*make_layer(), TARGET, **options)


def test_fused_losses_reject_invalid_targets_and_teachers():
    x, matrix = make_layer()
    with pytest.raises(ValueError, match="target must be labels of shape"):
        F.linear_token_stats(x, matrix, make_normal(ROWS, CLASSES).detach())
    with pytest.raises(ValueError, match="return_stats needs labels"):
        F.linear_cross_entropy(x, matrix, make_normal(ROWS, CLASSES).detach(), return_stats=True)
    with pytest.raises(ValueError, match=r"must give logits of shape \(5, 19\), not \(5, 18\)"):
        F.linear_distillation_loss(x, matrix, x, matrix[1:])
    with pytest.raises(ValueError, match="teacher_weight must have shape"):
        F.linear_distillation_loss(x, matrix, x[:, 1:], matrix)
    with pytest.raises(TypeError, match="row_mask must be boolean"):
        F.linear_distillation_loss(x, matrix, x, matrix, row_mask=TARGET)
    with pytest.raises(ValueError, match=r"teacher_softcap must be positive, .* not 0"):
        F.linear_distillation_loss(x, matrix, x, matrix, teacher_softcap=0)
