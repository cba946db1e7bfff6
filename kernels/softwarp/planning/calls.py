"""Matches a call's arrays with the operation's declaration, and plans its results and launches."""

from collections.abc import Mapping
from functools import partial

from softwarp.ops.losses import DIVISOR
from softwarp.planning import checks, losses
from softwarp.planning.elements import plan_column_sum_launches, plan_elementwise_launches
from softwarp.planning.geometry import Geometry
from softwarp.planning.launch_builder import LaunchBuilder
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.planning.rows import plan_row_launches
from softwarp.planning.sums import plan_loss_sum, plan_term_launch
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.arguments import EarlyExitCall
from softwarp.spec.hardware import Hardware
from softwarp.spec.operations import ElementOperation, Input, Operation, Output, Per, Role, RowOperation
from softwarp.spec.options import Integer
from softwarp.spec.settings import StaticOptions, get_number_names
from softwarp.spec.states import NO_INDEX
from softwarp.spec.variants import Launch, SumScope


def plan_call(
    static_options: StaticOptions, operands: Mapping[str, Operand], hardware: Hardware, thresholds: Thresholds
) -> Plan:
    """Check `operands`, which start with the operation's first input, and return the plan of the call."""
    operation = static_options.operation
    for array in operands.values():
        checks.check_dtype(array.name, array.dtype)
        checks.check_aligned(array)

    plan = Plan(operands, hardware, thresholds)
    if any(
        operands[declared.name].dtype in declared.promoted_by
        for declared in operation.inputs
        if declared.name in operands
    ):
        plan.compute_dtype = "float64"  # the dtypes of the results still follow the first input
    plan.number_count = len(get_number_names(operation))
    builder = LaunchBuilder(operation, compile_flags=set(static_options.compile_flags))
    for option in operation.options:
        if isinstance(option, Integer):
            builder.integers[option.name] = static_options.fixed[option.name]
        elif option.name in operands and not (option is DIVISOR and "weight" in operands):  # weights may have any sum
            plan.host_checks[option.name] = partial(checks.check_option_values, option)

    if isinstance(operation, RowOperation):
        _plan_rows(plan, builder, operation, static_options)
    elif isinstance(operation, ElementOperation):
        _plan_elements(plan, builder, operation, static_options)
    else:
        _plan_count(plan, builder)
    if predicted := operands.get("predicted_grad_output"):
        plan.launches = [_add_early_exit(plan, launch, operands["grad_output"], predicted) for launch in plan.launches]
    return plan


def _plan_rows(plan: Plan, builder: LaunchBuilder, operation: RowOperation, static_options: StaticOptions) -> None:
    first_input = plan.first_input
    if operation.soft_target_operation and plan.caller_operands["target"].shape == first_input.shape:
        operation = operation.soft_target_operation
        builder.operation = operation
        builder.compile_flags -= static_options.operation.derived_flags.keys() - operation.derived_flags.keys()
        if "return_stats" in builder.compile_flags:
            raise ValueError("return_stats needs labels as the target, not probabilities")
    reduced_axes = checks.normalize_axes(first_input, static_options.fixed["axis"])
    has_classes = any(
        declared.per in (Per.COLUMN, Per.CLASS) or declared.role is Role.LABELS for declared in operation.inputs
    )
    geometry = Geometry.from_operand(first_input, reduced_axes, columns_in_c_order=has_classes)
    if "causal" in builder.compile_flags and (
        len(first_input.shape) < 2 or reduced_axes != (len(first_input.shape) - 1,)
    ):
        raise ValueError(
            f"causal needs the last axis of at least two dimensions, "
            f"not axis {reduced_axes} of shape {first_input.shape}"
        )
    if "classes" in builder.integers and builder.integers["classes"] is None:
        builder.integers["classes"] = geometry.column_count
    if any(declared.per is Per.SEGMENT and name in plan.caller_operands for name, declared in operation.arrays.items()):
        builder.compile_flags.add("sharded")
    reduction = static_options.fixed.get("reduction", "none")

    for declared in operation.inputs:
        array = plan.caller_operands.get(declared.name)
        if declared.copy_of:
            original, feature = declared.copy_of
            array = (array or plan.caller_operands.get(original)) if feature in builder.compile_flags else None
        if array:
            _add_row_input(plan, builder, geometry, declared, array, reduction)

    total = None
    for output in _select_outputs(plan, builder):
        dtype = output.dtype or first_input.compute_dtype
        if output.per is Per.ELEMENT:
            builder.outputs[output.name] = _add_element_result(
                plan, operation, output, static_options.fixed.get("dtype")
            )
        elif output.per is Per.ENTRY:
            result = plan.add_result(output.name, builder.entry_shape, dtype)
            builder.vectors[output.name] = dtype, geometry.as_matrix(result)
        elif output.per is Per.SEGMENT:
            plan.add_result(output.name, plan.caller_operands[output.name].shape, plan.compute_dtype)
        elif output.per is Per.CALL:
            builder.add_vector(output.name, plan.add_result(output.name, (), losses.get_count_dtype(plan, builder)), ())
        elif output.per is Per.LOSS and reduction != "none":
            total = plan.add_result(output.name, (), dtype)
        else:
            shape = geometry.keepdims_shape if static_options.fixed.get("keepdims") else geometry.row_shape
            builder.add_vector(
                output.name, geometry.broadcast_to_rows(plan.add_result(output.name, shape, dtype)), geometry.row_axes
            )
    if "argmax" in builder.vectors and builder.integers["classes"] >= NO_INDEX:
        raise ValueError(f"logits must have fewer than 2^30 classes for statistics, not {builder.integers['classes']}")

    is_small = losses.is_small_loss(plan, geometry)
    count_launches = losses.plan_mean(plan, builder, geometry, reduction, has_total=total is not None)
    launches = count_launches + plan_row_launches(plan, builder, geometry)
    if total:
        launches = plan_loss_sum(plan, launches, builder, geometry.row_count, is_small, total)
    plan.launches = _mark_overlapped(launches)


def _add_row_input(
    plan: Plan, builder: LaunchBuilder, geometry: Geometry, declared: Input, array: Operand, reduction: str
) -> None:
    name = declared.name
    if declared.per is Per.ELEMENT:
        builder.fragment_inputs[name] = checks.check_element_input(declared, array, plan.first_input)
    elif declared.per is Per.COLUMN:
        checks.check_shape(array, (geometry.column_count,), "one value for each class")
        builder.fragment_inputs[name] = array.spread_over(plan.first_input.shape, geometry.column_axes)
    elif declared.per is Per.ENTRY:
        _check_entry_input(plan, builder, geometry, declared, array)
        builder.entry_shape = array.shape
        builder.vectors[name] = array.dtype, geometry.as_matrix(array)
    elif declared.per is Per.CLASS:
        checks.check_shape(array, (builder.integers["classes"],), "one value for each class")
        builder.add_vector(name, array, (0,))
    elif declared.per is Per.CALL:
        checks.check_shape(array, (), "the shape of a number")
        builder.add_vector(name, array, ())
    elif declared.per is not Per.SEGMENT:
        _check_per_row_input(plan, builder, geometry, declared, array, reduction)
        builder.add_vector(name, geometry.broadcast_to_rows(array), geometry.row_axes)


def _check_entry_input(plan: Plan, builder: LaunchBuilder, geometry: Geometry, declared: Input, array: Operand) -> None:
    if declared.role is Role.LABELS:
        checks.check_indices(array.name, array.shape, array.dtype, geometry.shape, geometry.column_axes)
        limits = builder.integers["classes"], builder.integers["ignore_index"]
        plan.host_checks[array.name] = partial(checks.check_label_values, array.name, *limits)
    else:
        checks.check_shape(array, builder.entry_shape, "one value for each index")


def _check_per_row_input(
    plan: Plan, builder: LaunchBuilder, geometry: Geometry, declared: Input, array: Operand, reduction: str
) -> None:
    if declared.role is Role.LABELS:
        builder.compile_flags.add("has_labels")
        takes_probabilities = getattr(builder.operation, "soft_target_operation", None)
        checks.check_labels(array, geometry.row_shape, plan.first_input.shape if takes_probabilities else None)
        limits = builder.integers["classes"], builder.integers["ignore_index"]
        plan.host_checks[array.name] = partial(checks.check_label_values, array.name, *limits)
    elif declared.role is Role.MASK:
        checks.check_mask(array)
        checks.check_shape(array, geometry.row_shape, "one value for each row")
    elif declared.per is Per.LOSS and array.shape:
        checks.check_shape(array, geometry.row_shape if reduction == "none" else (), "the shape of the loss")
    elif array.shape not in ((), geometry.row_shape, geometry.keepdims_shape):
        raise ValueError(
            f"{array.name} must have shape (), or one value for each row in shape {geometry.row_shape} "
            f"or {geometry.keepdims_shape}, not {array.shape}"
        )


def _plan_elements(
    plan: Plan, builder: LaunchBuilder, operation: ElementOperation, static_options: StaticOptions
) -> None:
    first_input = plan.first_input
    reduction = static_options.fixed.get("reduction", "none")
    for declared in operation.fragment_inputs:
        if not (array := plan.caller_operands.get(declared.name)):
            continue
        if declared.per is Per.ELEMENT:
            builder.fragment_inputs[declared.name] = checks.check_element_input(declared, array, first_input)
            continue
        if declared.per is Per.COLUMN:
            _check_along_last_axis(array, first_input)
        elif array.shape:
            checks.check_shape(array, first_input.shape if reduction == "none" else (), "the shape of the loss")
        builder.fragment_inputs[declared.name] = array.broadcast_to(first_input.shape)

    total = None
    column_sums = None
    for output in _select_outputs(plan, builder):
        if output.per is Per.ELEMENT:
            builder.outputs[output.name] = _add_element_result(plan, operation, output, None)
        elif output.per is Per.COLUMN:
            _check_along_last_axis(plan.caller_operands[output.name], first_input)
            column_sums = plan.add_result(output.name, first_input.shape[-1:], first_input.compute_dtype)
        elif reduction == "none":
            builder.outputs[output.name] = plan.add_result(
                output.name, first_input.shape, first_input.compute_dtype, first_input.axis_order
            )
        else:
            total = plan.add_result(output.name, (), first_input.compute_dtype)

    if reduction == "mean":
        builder.compile_flags.add("divide_by_size")
    if column_sums:
        plan.launches = _mark_overlapped(plan_column_sum_launches(plan, builder, operation, column_sums))
        return
    launches = plan_elementwise_launches(plan, builder)
    if total:
        is_small = plan.is_small(first_input.element_count, plan.thresholds.one_launch_elements)
        launches = plan_loss_sum(plan, launches, builder, first_input.element_count, is_small, total)
    plan.launches = _mark_overlapped(launches)


def _plan_count(plan: Plan, builder: LaunchBuilder) -> None:
    """Plan the launch that computes only the divisor of a mean."""
    rows = plan.caller_operands.get("target") or plan.caller_operands["row_mask"]
    builder.add_vector(rows.name, rows, rows.axis_order)
    if rows.name == "target":
        builder.compile_flags.add("has_labels")
    if weight := plan.caller_operands.get("weight"):
        checks.check_shape(weight, (builder.integers["classes"],), "one value for each class")
        builder.add_vector("weight", weight, (0,))
    builder.integers["classes"] = builder.integers["classes"] or 0
    plan.launches = [
        plan_term_launch(plan, builder, rows.element_count, plan.add_result("count", (), plan.compute_dtype))
    ]


def _select_outputs(plan: Plan, builder: LaunchBuilder) -> list[Output]:
    """Return the outputs that the call's flags and arrays enable."""
    return [
        output
        for output in builder.operation.outputs
        if output.only_with in (None, *builder.compile_flags, *plan.caller_operands)
    ]


def _add_element_result(plan: Plan, operation: Operation, output: Output, dtype: str | None) -> Operand:
    first_input = plan.first_input
    in_place_roles = Role.VALUES, Role.LIKE_FIRST_INPUT
    in_place_inputs = [
        declared.name
        for declared in operation.inputs
        if declared.per is Per.ELEMENT and declared.role in in_place_roles
    ]
    return plan.add_result(
        output.name, first_input.shape, dtype or first_input.result_dtype, first_input.axis_order, in_place_inputs
    )


def _check_along_last_axis(vector: Operand, array: Operand) -> None:
    if not array.shape:
        raise ValueError(f"{vector.name} must match the last axis of {array.name}, but that has shape ()")
    checks.check_shape(vector, array.shape[-1:], f"one value for each column of {array.name}")


def _mark_overlapped(launches: list[Launch]) -> list[Launch]:
    if len(launches) < 2:
        return launches
    return [launch._replace(variant=launch.variant._replace(overlapped=True)) for launch in launches]


def _add_early_exit(plan: Plan, launch: Launch, actual: Operand, predicted: Operand) -> Launch:
    """Return `launch` with an early exit if `actual` equals `predicted` on the device.

    The grid shrinks to one wave of blocks that loop over the work, so that the exit is cheap.
    """
    checks.check_shape(actual, (), "the shape of a number")
    variant, block_count, call = launch
    layout = variant.layout._replace(barrier_exchange=variant.layout.cluster_size > 1)  # an mbarrier is used once
    wave_blocks = min(
        plan.hardware.multiprocessor_count * max(layout.threads_per_sm // layout.threads_per_block, 1),
        plan.thresholds.early_exit_blocks,
    )
    launched_blocks = min(block_count, max(wave_blocks // layout.cluster_size, 1) * layout.cluster_size)
    return Launch(
        variant=variant._replace(layout=layout, overlapped=False, early_exit_dtypes=(actual.dtype, predicted.dtype)),
        block_count=block_count if variant.sum_scope is SumScope.GRID else launched_blocks,  # the ticket counts blocks
        argument=EarlyExitCall(
            left_address=actual.address, right_address=predicted.address, block_count=block_count, call=call
        ),
    )
