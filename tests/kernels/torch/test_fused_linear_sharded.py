"""A fused layer whose weight is sharded by class over two gloo ranks matches the unsharded one, and gathers nothing."""

from functools import partial
from unittest import mock

import pytest

from torch_support import disable_cpu_kernels, force_method, make_labels, make_normal, run_on_ranks, torch

import softwarp.torch as F  # isort: skip
from softwarp.torch.fused_linear.schedule import Method  # isort: skip
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh  # isort: skip

ROWS = 5
CLASSES = 17  # in chunks of 8 classes, the second rank's last chunk is empty
CLASS_SHARDED_NAMES = "linear_weight", "linear_bias", "teacher_weight"


def stack_statistics(**arguments):
    return torch.stack(F.linear_token_stats(**arguments), 1)


def add_statistics_to_loss(**arguments):
    loss, stats = F.linear_cross_entropy(**arguments, return_stats=True)
    return loss + stats.entropy + stats.argmax


def list_calls(row_count=ROWS, class_count=CLASSES, feature_count=3):
    """Return (function, tensors) for each fused function."""
    layer = {
        "input": make_normal(row_count, feature_count),
        "linear_weight": make_normal(class_count, feature_count, seed=1),
        "linear_bias": make_normal(class_count),
    }
    target = make_labels(class_count, row_count)
    target[1] = -100
    teacher = {
        "teacher_input": make_normal(row_count, feature_count, seed=2).detach(),
        "teacher_weight": make_normal(class_count, feature_count, seed=3).detach(),
        "row_mask": target >= 0,
    }
    weighted_target = {"target": target, "weight": make_normal(class_count, seed=4).detach().abs()}
    indices = make_labels(class_count, row_count, 4)
    indices[1] = -100
    indices[0, 0] = -100
    calls = [
        (F.linear_gather_log_softmax, layer | {"indices": indices}),
        (partial(add_statistics_to_loss, label_smoothing=0.1, z_loss=0.01), layer | weighted_target),
        (partial(stack_statistics, softcap=3.0), layer | {"target": target}),
    ]
    for beta in (0, 0.3, 1):
        calls.append((partial(F.linear_distillation_loss, beta=beta, softcap=3.0), layer | teacher))
    return [(function, {name: tensor.cpu() for name, tensor in tensors.items()}) for function, tensors in calls]


def distribute_arguments(mesh, tensors, **placements):
    """Shard the weights and the bias by class on the last mesh dimension, and other tensors as `placements` states."""
    placements = dict.fromkeys(CLASS_SHARDED_NAMES, [Replicate()] * (mesh.ndim - 1) + [Shard(0)]) | placements
    return {
        name: distribute_tensor(tensor.detach(), mesh, placements[name]).requires_grad_(tensor.requires_grad)
        if name in placements
        else tensor
        for name, tensor in tensors.items()
    }


def compute_result_and_gradients(function, tensors):
    result = function(**tensors)
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return result, *torch.autograd.grad(result.square().sum(), leaves)


def assert_matches_unsharded(mesh, function, tensors, reference_function=None, tolerance=None, **placements):
    actual = compute_result_and_gradients(function, distribute_arguments(mesh, tensors, **placements))
    assert actual[2].placements[-1] == Shard(0)
    with disable_cpu_kernels():
        expected = compute_result_and_gradients(reference_function or function, tensors)
    actual = [value.full_tensor() if hasattr(value, "placements") else value for value in actual]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{function}: {text}")


def check_every_schedule(mesh):
    for method in Method:
        with force_method(method):
            for function, tensors in list_calls():
                assert_matches_unsharded(mesh, function, tensors)


def check_special_cases(mesh):
    temperature = torch.linspace(0.5, 2, ROWS, dtype=torch.float64, requires_grad=True)
    for function, tensors in list_calls():
        assert_matches_unsharded(mesh, function, tensors | {"temperature": temperature})
    for function, tensors in list_calls(class_count=1):  # the second rank has no class
        assert_matches_unsharded(mesh, function, tensors)
    function, tensors = list_calls()[-2]
    float32_student = {name: tensor.float() for name, tensor in tensors.items() if tensor.requires_grad}
    assert_matches_unsharded(mesh, function, tensors | float32_student, tolerance=1e-5)


def check_placements(mesh):
    mesh_2d = init_device_mesh("cpu", (1, 2))
    for function, tensors in list_calls()[:2]:
        assert_matches_unsharded(mesh, function, tensors, input=[Shard(0)])
        assert_matches_unsharded(mesh_2d, function, tensors, input=[Shard(0), Replicate()])


def check_memory_limit(mesh):
    """The shards are uneven, so a schedule from each rank's own shapes would give mismatched collectives."""
    for function, tensors in list_calls()[:3]:
        with pytest.raises(ValueError, match="need at least") as error:
            function(**distribute_arguments(mesh, tensors), memory_limit=0)
        min_limit = int(str(error.value).split()[-1])
        for limit in (min_limit, min_limit + 200):
            assert_matches_unsharded(mesh, partial(function, memory_limit=limit), tensors, function)


def check_different_batches_are_rejected(mesh, rank):
    function, tensors = list_calls()[1]
    arguments = distribute_arguments(mesh, tensors)
    with pytest.raises(ValueError, match=r"need the same rows: got row counts \[5, 5\] and label checksums"):
        function(**arguments | {"target": tensors["target"].roll(rank)})
    with pytest.raises(ValueError, match=r"got row counts \[5, 4\]"):
        function(**arguments | {"input": tensors["input"][rank:], "target": tensors["target"][rank:]})


def check_allocations_and_collectives(mesh):
    """Profile calls whose whole logits are as large as their whole weight."""
    size = 64
    class_count = 2001
    for function, tensors in list_calls(row_count=size, class_count=class_count, feature_count=size):
        arguments = distribute_arguments(mesh, tensors)
        with (
            mock.patch("softwarp.torch.cpu.chunks.CHUNK_ELEMENTS", 2**14),
            torch.profiler.profile(profile_memory=True, record_shapes=True) as profile,
        ):
            compute_result_and_gradients(function, arguments)
        events = profile.events()
        max_bytes = max(event.cpu_memory_usage for event in events if event.name.startswith("aten::"))
        assert 0.49 < max_bytes / tensors["linear_weight"].nbytes < 0.51
        collectives = [(event.name, event.input_shapes[0]) for event in events if event.name.startswith("gloo:")]
        large_collectives = [(name, shape) for name, shape in collectives if torch.Size(shape).numel() > 9 * size]
        assert large_collectives == [("gloo:all_reduce", [size, size])]


def check_rank(rank, rank_count):
    """Use the CPU formulas. The tests of DTensors also shard the weight, with kernels and under `torch.compile`."""
    mesh = init_device_mesh("cpu", (rank_count,))
    with disable_cpu_kernels():
        check_every_schedule(mesh)
        check_special_cases(mesh)
        check_placements(mesh)
        check_memory_limit(mesh)
        check_different_batches_are_rejected(mesh, rank)
        check_allocations_and_collectives(mesh)


def test_fused_functions_keep_a_class_sharded_weight_sharded(tmp_path):
    run_on_ranks(check_rank, 2, tmp_path)
