"""Tests `vocab_parallel_cross_entropy` in separate processes, on gloo over loopback."""

from functools import partial

import pytest

from torch_support import assert_same_results, disable_cpu_kernels, make_labels, make_normal, run_on_ranks, torch

import softwarp.torch as F  # isort: skip

SHARD_BOUNDARIES = {2: [0, 4, 11], 3: [0, 1, 1, 11]}  # uneven, and one shard is empty


def check_rank(rank, rank_count):
    start, end = SHARD_BOUNDARIES[rank_count][rank : rank + 2]
    full_logits = make_normal(2, 3, 11).detach().cpu()
    target = make_labels(11, 2, 3).cpu()
    target[0, 0] = -100
    shard = full_logits[..., start:end].clone().requires_grad_()
    sharded_loss = partial(F.vocab_parallel_cross_entropy, target=target, class_start=start, num_classes=11)

    def compute_unsharded_loss(shard, **options):
        logits = torch.cat([full_logits[..., :start], shard, full_logits[..., end:]], -1)
        return F.cross_entropy(logits.movedim(-1, 1), target, **options)

    weight = torch.linspace(1, 2, 11, dtype=torch.float64)
    for options in (
        {},
        {"reduction": "none", "label_smoothing": 0.1, "temperature": 2.0},
        {"reduction": "sum", "weight": weight, "z_loss": 0.1, "softcap": 2.0},
        {"weight": weight, "label_smoothing": 0.1},
        {"temperature": torch.linspace(1, 2, 6, dtype=torch.float64).view(2, 3).requires_grad_(), "divisor": 7},
    ):
        assert_same_results(sharded_loss, compute_unsharded_loss, shard, **options)
    for softcap in (None, 2.0):
        stats = sharded_loss(shard, softcap=softcap, return_stats=True)[1]
        torch.testing.assert_close(stats, F.token_stats(full_logits, target, softcap=softcap))
    if rank_count == 2:
        assert_same_results(
            torch.compile(sharded_loss, fullgraph=True, backend="aot_eager"), compute_unsharded_loss, shard
        )

    is_last_rank = rank == rank_count - 1
    for inconsistent_options in (
        {"class_start": start - is_last_rank},
        {"num_classes": 11 + is_last_rank},
        {"class_start": 0},
    ):
        loss = sharded_loss(shard, **inconsistent_options)
        assert loss.isnan()
        assert torch.autograd.grad(loss, shard)[0][1].isnan().all()

    single_rank_group = [torch.distributed.new_group([member_rank]) for member_rank in range(rank_count)][rank]
    assert sharded_loss(full_logits, class_start=0, group=single_rank_group).item() == pytest.approx(
        compute_unsharded_loss(shard).item()
    )


def check_rank_without_kernels(rank, rank_count):
    with disable_cpu_kernels():
        check_rank(rank, rank_count)


@pytest.mark.parametrize("rank_count", SHARD_BOUNDARIES)
def test_vocab_parallel_cross_entropy_on_cpu_matches_unsharded_loss(rank_count, tmp_path):
    run_on_ranks(check_rank_without_kernels, rank_count, tmp_path)


@pytest.mark.parametrize("rank_count", SHARD_BOUNDARIES)
def test_vocab_parallel_cross_entropy_with_kernels_matches_unsharded_loss(rank_count, tmp_path):
    run_on_ranks(check_rank, rank_count, tmp_path)
