"""Runs a function of ordinary tensors on the local shards of DTensors.

As in `einsum`, each axis of each tensor has a label, and axes with the same label are sharded in the same way. Each
dimension of the device mesh shards at most one label. An ordinary tensor counts as replicated.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor

from softwarp.spec.integers import ceil_div
from softwarp.spec.operations import Operation, Per, Role, RowOperation
from softwarp.torch.rows import check_per_row_shape, get_reduced_axes
from softwarp.torch.tensors import is_dtensor

type Axes = Sequence[Hashable]
type LocalFunction = Callable[[dict[str, Any]], Sequence[Tensor]]

_ALL_CLASSES = "all classes"
_ENTRIES = "entries"


def call_on_shards(
    function: LocalFunction,
    arguments: dict[str, Any],
    input_axes: Mapping[str, Axes],
    output_axes: Axes,
    *,
    gathered_axes: Axes = (),
    broadcast_names: Collection[str] = (),
    class_axis: Hashable = None,
    has_partial_gradients: bool = False,
) -> list[Tensor]:
    """Call `function` with this rank's shards of `arguments`, and return its outputs as DTensors.

    Parameters
    ----------
    input_axes : mapping
        The axis labels of each tensor argument. The placements of earlier arguments have priority.
    output_axes : sequence
        The labels of each output that is not a scalar. An output is summed over any sharded axis that it lacks.
    gathered_axes : sequence
        The labels that must not be sharded.
    broadcast_names : collection of str
        The arguments that may lack leading axes, or have size 1 on an axis.
    class_axis : optional
        A label that one mesh dimension may shard although no output has it. `function` then also gets the arguments
        `group`, `first_class` and `classes`, and must return the same outputs on every rank of `group`.
    has_partial_gradients : bool
        Whether the gradients of arguments without `class_axis` must be summed over `group`.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    sizes: dict[Hashable, int] = {}
    tensor_axes = {}
    for name, axes in input_axes.items():
        if isinstance(arguments.get(name), Tensor):
            tensor_axes[name] = _match_axes(name, tuple(arguments[name].shape), axes, sizes, name in broadcast_names)
    mesh, sharded_axes = _select_sharded_axes(arguments, tensor_axes, gathered_axes, class_axis)

    def get_placements(axes: Axes, summed_axes: Axes = ()) -> list[Any]:
        """Return the placements. Sharding a label of `summed_axes` outside `axes` gives each rank a partial sum."""
        placements: list[Any] = []
        for axis in sharded_axes:
            if axis is not None and axis in axes:
                placements.append(Shard(list(axes).index(axis)))
            elif axis is not None and axis in summed_axes:
                placements.append(Partial())
            else:
                placements.append(Replicate())
        return placements

    output_sum_axes = [axis for axis in sharded_axes if axis != class_axis]
    gradient_sum_axes = sharded_axes if has_partial_gradients else output_sum_axes
    local_arguments = arguments.copy()
    for name, axes in tensor_axes.items():
        tensor = arguments[name]
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, get_placements(()), run_check=False)
        tensor = tensor.redistribute(mesh, get_placements(axes))
        local_arguments[name] = tensor.to_local(grad_placements=get_placements(axes, gradient_sum_axes))
    if class_axis is not None and class_axis in sharded_axes:
        mesh_dim = sharded_axes.index(class_axis)
        shard_size = ceil_div(sizes[class_axis], mesh.size(mesh_dim))  # as in `torch.chunk`
        local_arguments["group"] = mesh.get_group(mesh_dim)
        local_arguments["first_class"] = min(shard_size * mesh.get_local_rank(mesh_dim), sizes[class_axis])
        local_arguments["classes"] = sizes[class_axis]

    outputs = []
    for local_output in function(local_arguments):
        axes = output_axes if local_output.dim() else ()
        shape = tuple(sizes.get(axis, 1) for axis in axes)  # `keepdims` adds labels that no input has
        stride = tuple(prod(shape[index + 1 :]) for index in range(len(shape)))
        placements = get_placements(axes, output_sum_axes)
        output = DTensor.from_local(
            local_output.contiguous(), mesh, placements, run_check=False, shape=shape, stride=stride
        )
        outputs.append(output.redistribute(mesh, get_placements(axes)))
    return outputs


def _match_axes(name: str, shape: tuple[int, ...], axes: Axes, sizes: dict[Hashable, int], broadcasts: bool) -> Axes:
    """Return the label of each axis of `shape`, or None where it is broadcast, and record new labels in `sizes`.

    The global shape is checked, so that every rank raises the same error.
    """
    labels = list(axes[max(len(axes) - len(shape), 0) :] if broadcasts else axes)
    if len(labels) != len(shape):
        raise ValueError(f"{name} must have {len(labels)} dimensions, not shape {shape}")
    for index, size in enumerate(shape):
        expected_size = sizes.setdefault(labels[index], size)
        if size != expected_size:
            if not (broadcasts and size == 1):
                raise ValueError(f"{name} must have size {expected_size} on axis {index}, not shape {shape}")
            labels[index] = None
    return labels


def _select_sharded_axes(
    arguments: dict[str, Any], tensor_axes: Mapping[str, Axes], gathered_axes: Axes, class_axis: Hashable
) -> tuple[Any, list[Hashable]]:
    """Return the device mesh, and the label that each of its dimensions shards, or None if it replicates."""
    from torch.distributed.tensor import Shard

    dtensors = {name: arguments[name] for name in tensor_axes if is_dtensor(arguments[name])}
    mesh = next(iter(dtensors.values())).device_mesh
    sharded_axes: list[Hashable] = [None] * mesh.ndim
    for name, tensor in dtensors.items():
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} must be on the same device mesh as the other DTensors, not {tensor.device_mesh}")
        for mesh_dim, placement in enumerate(tensor.placements):
            axis = tensor_axes[name][placement.dim] if type(placement) is Shard else None
            is_repeated_class_axis = axis == class_axis and axis in sharded_axes
            if sharded_axes[mesh_dim] is None and axis not in gathered_axes and not is_repeated_class_axis:
                sharded_axes[mesh_dim] = axis
    return mesh, sharded_axes


def call_operation_on_shards(
    function: LocalFunction, operation: Operation, arguments: dict[str, Any], shards_classes: bool = False
) -> list[Tensor]:
    """Apply `call_on_shards` with the axes that `operation` declares. Rows are gathered unless `shards_classes`."""
    first_input = arguments[operation.inputs[0].name]
    all_axes: list[Hashable] = list(range(first_input.dim()))
    reduced_axes: Axes = ()
    if isinstance(operation, RowOperation):
        reduced_axes = get_reduced_axes(first_input, arguments["axis"])
        if operation.soft_target_operation and arguments["target"].shape == first_input.shape:
            operation = operation.soft_target_operation
            shards_classes = False
    row_axes = [axis for axis in all_axes if axis not in reduced_axes]
    keepdims_axes = [f"reduced {axis}" if axis in reduced_axes else axis for axis in all_axes]
    entry_axes = [_ENTRIES if axis in reduced_axes else axis for axis in all_axes]

    input_axes: dict[str, Axes] = {}
    broadcast_names = []
    for declared_input in operation.inputs:
        name = declared_input.name
        tensor = arguments.get(name)
        if not isinstance(tensor, Tensor):
            continue
        if declared_input.per is Per.ELEMENT:
            input_axes[name] = all_axes
            if declared_input.role in (Role.BROADCAST, Role.MASK):
                broadcast_names.append(name)
        elif declared_input.per is Per.COLUMN:
            input_axes[name] = reduced_axes or all_axes[-1:]
        elif declared_input.per is Per.ENTRY:
            input_axes[name] = entry_axes
        elif declared_input.per is Per.CLASS:
            input_axes[name] = [_ALL_CLASSES]
        elif declared_input.per is Per.CALL or (declared_input.role is Role.VALUES and not tensor.dim()):
            input_axes[name] = ()
        elif declared_input.role is Role.VALUES:
            check_per_row_shape(name, tensor, first_input, arguments["axis"])
            input_axes[name] = keepdims_axes if tensor.dim() == len(all_axes) else row_axes
        else:
            input_axes[name] = row_axes

    gathered_axes = [_ALL_CLASSES, _ENTRIES, *([] if shards_classes else reduced_axes)]
    if arguments.get("causal"):  # the mask depends on the global index of each row
        gathered_axes += all_axes[-2:]
    output_axes = keepdims_axes if arguments.get("keepdims") else row_axes
    return call_on_shards(
        function,
        arguments,
        input_axes,
        {Per.ELEMENT: all_axes, Per.ENTRY: entry_axes}.get(operation.outputs[0].per, output_axes),
        gathered_axes=gathered_axes,
        broadcast_names=broadcast_names,
        class_axis=reduced_axes[0] if shards_classes else None,
    )
