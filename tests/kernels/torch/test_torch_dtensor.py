"""Compares a call on DTensors, over two gloo ranks, with the same call on full tensors."""

from functools import partial
from inspect import signature
from unittest import mock

import pytest

from torch_support import disable_cpu_kernels, make_example_calls, run_on_ranks, torch

import softwarp.torch as F  # isort: skip
from softwarp.runtime import host  # isort: skip
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh  # isort: skip
from torch.distributed.tensor.parallel import loss_parallel  # isort: skip


def assert_matches_unsharded(mesh, function, tensors, options, placements):
    """Compare the result and the gradients. Only the tensors named in `placements` become DTensors."""
    full_tensors = {key: value.detach().cpu().requires_grad_(value.requires_grad) for key, value in tensors.items()}
    distributed_tensors = full_tensors | {
        key: distribute_tensor(full_tensors[key], mesh, value) for key, value in placements.items()
    }
    keys = [key for key in full_tensors if full_tensors[key].requires_grad]
    result = function(**distributed_tensors, **options)
    expected = function(**full_tensors, **options)
    gradients = torch.autograd.grad(result.square().sum(), [distributed_tensors[key] for key in keys])
    actual_values = [value.full_tensor() if hasattr(value, "placements") else value for value in (result, *gradients)]
    expected_values = expected, *torch.autograd.grad(expected.square().sum(), [full_tensors[key] for key in keys])
    torch.testing.assert_close(
        actual_values, expected_values, equal_nan=True, msg=lambda text: f"{function}, {placements}: {text}"
    )
    return result


def check_every_function(mesh):
    calls = make_example_calls(F)
    del calls["parallel"]
    for function, tensors, options in calls.values():
        first, *others = tensors
        for placement in (Shard(0), Shard(1)):
            assert_matches_unsharded(mesh, function, tensors, options, {first: [placement]})
        assert_matches_unsharded(
            mesh, function, tensors, options, {first: [Replicate()]} | {key: [Shard(0)] for key in others}
        )
        if "reduction" in signature(function).parameters:
            row_placements = {first: [Shard(0)]}
            assert assert_matches_unsharded(
                mesh, function, tensors, options | {"reduction": "none"}, row_placements
            ).placements == (Shard(0),)
            assert assert_matches_unsharded(
                mesh, function, tensors, options | {"reduction": "sum"}, row_placements
            ).placements == (Replicate(),)


def check_cross_entropy(mesh, rank):
    function, tensors, options = make_example_calls(F)["cross_entropy"]
    for placement, local_shape in ((Shard(0), (2 - rank, 5)), (Shard(1), (3, 3 - rank))):
        with (
            mock.patch("softwarp.runtime.execute.execute_on_host", wraps=host.execute_on_host) as calls,
            loss_parallel(),
        ):
            assert_matches_unsharded(mesh, function, tensors, options, {"input": [placement]})
        assert calls.call_args_list[0].args[1]["logits"].shape == local_shape

    with_temperature = tensors | {"temperature": torch.tensor(0.7, dtype=torch.float64, requires_grad=True)}
    for placement in (Shard(0), Shard(1)):
        assert_matches_unsharded(mesh, function, with_temperature, {"divisor": 7}, {"input": [placement]})
        assert_matches_unsharded(
            mesh,
            lambda **arguments: function(**arguments)[0] * function(**arguments)[1].entropy,
            tensors,
            {"return_stats": True},
            {"input": [placement]},
        )

    # The second rank has only an ignored row, and then no row.
    assert_matches_unsharded(
        mesh, function, tensors | {"target": torch.tensor([1, 2, -100])}, {}, {"input": [Shard(0)]}
    )
    assert_matches_unsharded(
        mesh, function, {"input": tensors["input"][:1], "target": torch.tensor([1])}, {}, {"input": [Shard(0)]}
    )
    mesh_2d = init_device_mesh("cpu", (1, 2))
    assert_matches_unsharded(mesh_2d, function, tensors, options, {"input": [Shard(0), Shard(1)]})
    assert_matches_unsharded(mesh_2d, function, tensors, options, {"input": [Shard(1), Shard(0)]})

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for placement in (Shard(0), Shard(1)):
        evenly_sharded = {"input": tensors["input"][:2, :4], "target": torch.tensor([1, 3])}
        assert_matches_unsharded(mesh, compiled, evenly_sharded, {}, {"input": [placement]})

    logits = distribute_tensor(tensors["input"].detach().cpu(), mesh, [Shard(1)])
    labels = tensors["target"].cpu()
    with loss_parallel():
        nll_loss = F.nll_loss(F.log_softmax(logits, 1), labels)
    torch.testing.assert_close(nll_loss.full_tensor(), function(logits, labels).full_tensor())
    with pytest.raises(ValueError, match="target must have size 3"):
        function(logits, labels[:2])
    vocab_parallel_loss = partial(F.vocab_parallel_cross_entropy, class_start=3 * rank, num_classes=5)
    sharded_labels = distribute_tensor(labels, mesh, [Shard(0)])
    torch.testing.assert_close(vocab_parallel_loss(logits.to_local(), sharded_labels), nll_loss.full_tensor())
    with pytest.raises(TypeError, match="use `cross_entropy` for it"):
        vocab_parallel_loss(logits, labels)


def check_compiled_sharded_head(mesh):
    _, tensors, _ = make_example_calls(F)["linear"]
    evenly_sharded = {"input": tensors["input"], "linear_weight": tensors["linear_weight"][:4]}
    compiled = torch.compile(F.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    target = torch.tensor([3, -100, 0])
    assert_matches_unsharded(mesh, compiled, evenly_sharded, {"target": target}, {"linear_weight": [Shard(0)]})


def check_rank(rank, rank_count):
    mesh = init_device_mesh("cpu", (2,))
    check_every_function(mesh)
    check_cross_entropy(mesh, rank)
    check_compiled_sharded_head(mesh)
    with disable_cpu_kernels():
        check_every_function(mesh)


@pytest.mark.timeout(600)  # each rank imports PyTorch and compiles
def test_torch_functions_on_dtensors_match_unsharded_results(tmp_path):
    run_on_ranks(check_rank, 2, tmp_path)
