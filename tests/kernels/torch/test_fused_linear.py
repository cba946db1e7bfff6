"""`linear_cross_entropy` matches a linear layer followed by PyTorch's loss."""

from types import SimpleNamespace

import pytest

from torch_support import DEVICE, GPU_IF_AVAILABLE, assert_same_results, make_labels, make_normal, torch

import softwarp.torch as F  # isort: skip

functional = torch.nn.functional
pytestmark = GPU_IF_AVAILABLE
THREE_ROW_CHUNKS = SimpleNamespace(batch_chunk_size=3)


def compute_unfused_loss(x, matrix, target, linear_bias=None, options=None, **settings):
    logits = torch.tensordot(x, matrix, ([-1], [-1]))
    return functional.cross_entropy(logits if linear_bias is None else logits + linear_bias, target, **settings)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("positions", [(), (2,)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_linear_cross_entropy_in_row_chunks_matches_pytorch(reduction, positions, is_soft):
    target = make_normal(7, 5, *positions).detach().softmax(1) if is_soft else make_labels(5, 7, *positions)
    settings = {"reduction": reduction, "weight": make_normal(5).detach().abs(), "label_smoothing": 0.1}
    settings |= {"linear_bias": make_normal(5, *positions), "options": THREE_ROW_CHUNKS} | (
        {} if is_soft else {"ignore_index": 2}
    )
    assert_same_results(
        F.linear_cross_entropy,
        compute_unfused_loss,
        make_normal(7, 4),
        make_normal(5, *positions, 4),
        target,
        **settings,
    )


@pytest.mark.parametrize(
    "target", [make_labels(5, 0), make_labels(1, 4) - 100, make_labels(5)], ids=["empty", "ignored", "unbatched"]
)
def test_linear_cross_entropy_matches_pytorch_on_empty_ignored_and_unbatched_targets(target):
    assert_same_results(
        F.linear_cross_entropy, compute_unfused_loss, make_normal(*target.shape, 4), make_normal(5, 4), target
    )


def test_linear_cross_entropy_matches_pytorch_with_a_frozen_weight_and_two_batch_axes():
    def compute_flattened_loss(x, matrix, target):
        return compute_unfused_loss(x.flatten(0, 1), matrix, target.flatten())

    assert_same_results(
        F.linear_cross_entropy,
        compute_flattened_loss,
        make_normal(2, 3, 4),
        make_normal(5, 4).detach(),
        make_labels(5, 2, 3),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear_cross_entropy_accumulates_in_float32_and_scales_before_rounding(dtype):
    """A 16-bit sum of these terms would accumulate rounding errors, and in float16 each term would underflow."""
    x, target = torch.ones(31, 1, dtype=dtype, device=DEVICE), make_labels(1, 31)
    matrix = torch.tensor([[10], [-10]], dtype=dtype, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, dtype):
        loss = F.linear_cross_entropy(x, matrix, target, reduction="sum", options=SimpleNamespace(batch_chunk_size=1))
    (loss * 2.0**20).backward()
    assert loss.dtype == torch.float32
    total = (31 * torch.tensor(2.0611536e-9 * 2**20).to(dtype).double()).to(dtype).item()
    assert matrix.grad[:, 0].tolist() == [-total, total]


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="PyTorch has this module from 2.13")
def test_linear_cross_entropy_loss_module_matches_pytorchs_module():
    module, torch_module = (
        namespace.LinearCrossEntropyLoss(4, 5, bias=True, device=DEVICE) for namespace in (F, torch.nn)
    )
    module.load_state_dict(torch_module.state_dict())
    assert_same_results(module, torch_module, make_normal(7, 4, dtype=torch.float32), make_labels(5, 7))


def test_exported_linear_cross_entropy_accepts_a_dynamic_row_count():
    class Head(torch.nn.Module):
        def forward(self, x, matrix, target):
            return F.linear_cross_entropy(x, matrix, target)

    dynamic_rows, matrix = {0: torch.export.Dim("rows")}, make_normal(5, 4).detach()
    program = torch.export.export(
        Head(),
        (make_normal(3, 4).detach(), matrix, make_labels(5, 3)),
        dynamic_shapes=(dynamic_rows, None, dynamic_rows),
    )
    assert_same_results(program.module(), compute_unfused_loss, make_normal(7, 4).detach(), matrix, make_labels(5, 7))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", [[], [-100], [-100, 1]], ids=["empty", "ignored", "one ignored"])
def test_linear_cross_entropy_gives_ignored_rows_no_gradient_for_an_infinite_upstream(target, reduction, dtype):
    target = torch.tensor(target, dtype=torch.int64, device=DEVICE)
    x, matrix, bias = (make_normal(*shape, dtype=dtype) for shape in ((len(target), 3), (2, 3), (2,)))
    loss = F.linear_cross_entropy(x, matrix, target, linear_bias=bias, reduction=reduction)
    (loss.sum() / (target >= 2).sum()).backward()
    assert not x.grad[target < 0].any()
    for gradient in (matrix.grad, bias.grad):
        assert not (gradient.isfinite() if 1 in target else gradient).any()
