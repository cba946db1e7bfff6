"""Plans a row operation's launches: it selects a layout, and an access pattern for each array."""

from itertools import starmap

from softwarp.planning.geometry import Geometry
from softwarp.planning.launch_builder import LaunchBuilder
from softwarp.planning.layouts.problem import Footprint, Problem
from softwarp.planning.layouts.selection import choose_layout
from softwarp.planning.layouts.split import choose_segment_length, fit_to_segment, make_split_layout
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.spec.arguments import ABSENT, Partials, RowCall, Segments, make_fast_divisor
from softwarp.spec.dtypes import FLOAT_DTYPES, HALF_DTYPES, get_itemsize
from softwarp.spec.hardware import VECTOR_BYTES
from softwarp.spec.integers import ceil_div, next_power_of_two, round_up
from softwarp.spec.operations import MAX_ENTRIES, RowOperation, get_live_fields
from softwarp.spec.records import make_record
from softwarp.spec.variants import Access, Launch, Layout, Storage, Variant

_MIN_ENTRY_CAPACITY = 4
_PARTIALS_NAMES = "partials", "second_partials", "local_partials"  # of those that a call has, one for each state


def plan_row_launches(plan: Plan, builder: LaunchBuilder, geometry: Geometry) -> list[Launch]:
    if not geometry.row_count or not (geometry.column_count or any(result.element_count for result in plan.results)):
        return []
    first = next(iter(builder.fragment_inputs.values()))
    output = next(iter(builder.outputs.values()), None)
    alignment_operand = output or first  # narrow stores cost more than narrow loads
    problem = _describe_problem(plan, builder, geometry, alignment_operand)
    shard_partials = [plan.caller_operands[name] for name in _PARTIALS_NAMES if name in plan.caller_operands]
    entry_count = builder.entry_shape[geometry.column_axes[0]] if builder.entry_shape else ABSENT
    entry_capacity = max(next_power_of_two(entry_count), _MIN_ENTRY_CAPACITY) if builder.entry_shape and output else 0
    if shard_partials:
        layout = make_split_layout(problem, plan.thresholds)
    else:
        layout = choose_layout(problem, plan.hardware, plan.thresholds)
    if entry_capacity * layout.concurrent_rows > MAX_ENTRIES // (4 if layout.caches_in_shared else 1):
        layout = make_split_layout(problem._replace(inner_size=0), plan.thresholds)  # one row's entries always fit
    segment_length = choose_segment_length(problem, layout, plan.thresholds) if layout.name == "split" else 0
    if segment_length and not shard_partials:
        layout = fit_to_segment(layout, segment_length)

    def describe_storage(name: str, array: Operand) -> Storage:
        if layout.name == "shared_tile" and _is_staged(array, builder):
            return Storage(
                name=name, dtype=array.dtype, access=_choose_tile_access(array, geometry, layout), staged=True
            )
        access = _choose_direct_access(array, alignment_operand, geometry, layout.vector_size)
        if layout.name == "shared_tile" and access is Access.VECTOR:
            access = Access.ELEMENT  # a tile's vectors start at column 0, which may be misaligned
        return Storage(name=name, dtype=array.dtype, access=access)

    variant = Variant(
        operation=builder.operation,
        features=builder.features,
        compute_dtype=plan.compute_dtype,
        layout=layout,
        inputs=tuple(starmap(describe_storage, builder.fragment_inputs.items())),
        outputs=tuple(starmap(describe_storage, builder.outputs.items())),
        entry_capacity=entry_capacity,
    )
    call = RowCall(
        row_count=geometry.row_count,
        column_count=geometry.column_count,
        inputs=make_record(
            "Inputs", {name: geometry.as_matrix(operand) for name, operand in builder.fragment_inputs.items()}
        ),
        output=geometry.as_matrix(output) if output else ABSENT,
        operands=builder.make_operand_record(),
        numbers=builder.make_number_record(plan.compute_dtype),
        causal_end=geometry.get_causal_end() if "causal" in builder.compile_flags else ABSENT,
        column_divisor=make_fast_divisor(geometry.column_count) if layout.name == "shared_tile" else ABSENT,
        entry_count=entry_count,
    )
    row_group_count = ceil_div(geometry.row_count, layout.rows_per_block)
    launch = Launch(variant=variant, block_count=row_group_count * layout.cluster_size, argument=call)
    if layout.name != "split":
        return [launch]
    return _plan_split_launches(plan, launch, segment_length, shard_partials)


def _plan_split_launches(
    plan: Plan, unsplit_launch: Launch, segment_length: int, shard_partials: list[Operand]
) -> list[Launch]:
    """Return the launches of the split layout. `unsplit_launch` has one block for each group of rows.

    If rows are sharded over GPUs, the call is only one reduction or only the final launch.
    """
    variant, row_group_count, call = unsplit_launch
    operation = variant.operation
    assert isinstance(operation, RowOperation)
    states = operation.get_live_states(variant.features)
    segment_count = max(ceil_div(call.column_count, segment_length), 1)
    if shard_partials:
        states_per_row = shard_partials[0].shape[0]
        partials = list(map(_describe_partials, shard_partials))
    else:
        states_per_row = segment_count
        partials = [_add_partials(plan, state, variant, call.row_count, segment_count) for state in states]

    def make_launch(name: str, length: int, blocks_per_row: int) -> Launch:
        segments = Segments(
            per_row=states_per_row,
            length=length,
            blocks_per_row=make_fast_divisor(blocks_per_row),
            last_block=row_group_count * blocks_per_row - 1,
            partials=tuple(partials),
        )
        stage_variant = variant._replace(layout=variant.layout._replace(name=name))
        return Launch(
            variant=stage_variant,
            block_count=row_group_count * blocks_per_row,
            argument=call._replace(segments=segments),
        )

    reduction_names = "split_fold", "split_refold"
    if local_partials := plan.caller_operands.get("local_partials"):
        length = round_up(ceil_div(call.column_count, local_partials.shape[0]), variant.layout.capacity)
        return [make_launch(reduction_names[len(partials) - 1], length, local_partials.shape[0])]
    reductions = [make_launch(name, segment_length, segment_count) for name in reduction_names[: len(states)]]
    finish = make_launch("split_finish", segment_length, segment_count if variant.output else 1)
    return [finish] if shard_partials else [*reductions, finish]


def _describe_partials(states: Operand) -> Partials:
    """Return the kernel argument for a caller's array of shape (segments, fields, rows)."""
    segment_stride, field_stride, row_stride = states.strides
    return Partials(
        address=states.address, row_stride=row_stride, segment_stride=segment_stride, field_stride=field_stride
    )


def _add_partials(plan: Plan, state: type, variant: Variant, row_count: int, segment_count: int) -> Partials:
    """Add scratch memory for partial states, ordered so that adjacent threads read adjacent states."""
    field_count = len(get_live_fields(state, variant.features))
    if variant.layout.column_major:
        scratch = plan.add_scratch((field_count, segment_count, row_count), plan.compute_dtype)
        field_stride, segment_stride, row_stride = scratch.strides
    else:
        scratch = plan.add_scratch((field_count, row_count, segment_count), plan.compute_dtype)
        field_stride, row_stride, segment_stride = scratch.strides
    return Partials(
        address=scratch.address, row_stride=row_stride, segment_stride=segment_stride, field_stride=field_stride
    )


def _is_staged(array: Operand, builder: LaunchBuilder) -> bool:
    """Return whether `array` passes through a shared tile. A broadcast input is read directly, from the cache."""
    return array is next(iter(builder.fragment_inputs.values())) or not array.is_broadcast


def _describe_problem(plan: Plan, builder: LaunchBuilder, geometry: Geometry, alignment_operand: Operand) -> Problem:
    assert isinstance(builder.operation, RowOperation)
    inputs = list(builder.fragment_inputs.values())
    first_input = inputs[0]
    matrix = geometry.as_matrix(alignment_operand)
    inner_rows = matrix.rows[0]
    is_contiguous = alignment_operand.is_dense(geometry.column_axes)
    offsets = [
        alignment_operand.misalignment_bytes,
        geometry.column_count * alignment_operand.itemsize,
        *(dimension.stride for dimension in matrix.rows if geometry.row_count > 1),
    ]
    column_major = (
        not is_contiguous and geometry.row_count > 1 and abs(inner_rows.stride) < abs(matrix.columns[0].stride)
    )

    def count_raw_bytes(operand: Operand) -> int:
        """Return the register bytes per element before upcasting. Only vector loads keep elements packed."""
        is_vectorized = (
            _choose_direct_access(operand, alignment_operand, geometry, VECTOR_BYTES // alignment_operand.itemsize)
            is Access.VECTOR
        )
        if operand.dtype in FLOAT_DTYPES or operand.name == "where":
            return operand.itemsize if is_contiguous and is_vectorized else max(operand.itemsize, 4)
        return get_itemsize(plan.compute_dtype)

    field_count = sum(len(get_live_fields(state, builder.features)) for state in builder.operation.states)
    raw_bytes = sum(map(count_raw_bytes, inputs))
    live_bytes = builder.operation.count_live_fragments(builder.features) * get_itemsize(plan.compute_dtype)
    mask_bytes = count_raw_bytes(builder.fragment_inputs["where"]) if "where" in builder.fragment_inputs else 0
    staged = [operand for operand in inputs if _is_staged(operand, builder)]
    footprint = Footprint(
        operation=builder.operation.name,
        dtype=first_input.dtype,
        has_output=bool(builder.outputs),
        register_bytes=max(live_bytes + mask_bytes, raw_bytes),
        state_field_count=field_count,
        prefers_direct_loads="causal" in builder.compile_flags or len(staged) < len(inputs),
    )
    itemsize = alignment_operand.itemsize
    is_16_bit = all(operand.dtype in HALF_DTYPES and count_raw_bytes(operand) == 2 for operand in inputs)
    return Problem(
        footprint=footprint,
        row_count=geometry.row_count,
        column_count=geometry.column_count,
        itemsize=itemsize,
        input_bytes=first_input.element_count * first_input.itemsize,
        raw_bytes=raw_bytes,
        tile_bytes=sum(operand.itemsize for operand in staged) + (itemsize if itemsize != first_input.itemsize else 0),
        is_contiguous=is_contiguous,
        ragged=is_contiguous and any(offset % VECTOR_BYTES for offset in offsets),
        inner_size=inner_rows.size.value if column_major else 0,
        is_single_pass=not builder.outputs and len(builder.operation.get_live_states(builder.features)) == 1,
        has_costly_reduction=field_count >= 6 or "softcap" in builder.compile_flags,
        is_16_bit=is_16_bit and itemsize == 2,
        has_entries=bool(builder.entry_shape),
    )


def _choose_direct_access(array: Operand, alignment_operand: Operand, geometry: Geometry, vector_size: int) -> Access:
    if not array.is_dense(geometry.column_axes):
        return Access.STRIDED
    # Vectors start where `alignment_operand` is aligned, so every row of `array` must have the same misalignment.
    elements_per_access = min(vector_size, VECTOR_BYTES // array.itemsize)
    offsets = [
        (array.strides[axis], alignment_operand.strides[axis])
        for axis in geometry.row_axes
        if alignment_operand.shape[axis] > 1
    ]
    offsets.append((array.misalignment_bytes, alignment_operand.misalignment_bytes))
    same_alignment = all(
        (offset // array.itemsize - aligned_offset // alignment_operand.itemsize) % elements_per_access == 0
        for offset, aligned_offset in offsets
    )
    return Access.VECTOR if same_alignment else Access.ELEMENT


def _choose_tile_access(array: Operand, geometry: Geometry, layout: Layout) -> Access:
    if layout.column_major:
        inner_rows, *outer_rows = array.merge_dimensions(geometry.row_axes)
        outer_strides = [dimension.stride for dimension in (*outer_rows, *array.merge_dimensions(geometry.column_axes))]
        offsets = [array.misalignment_bytes, inner_rows.size.value * inner_rows.stride, *outer_strides]
        aligned = inner_rows.stride == array.itemsize and not any(offset % VECTOR_BYTES for offset in offsets)
        return Access.VECTOR if aligned else Access.STRIDED
    if not array.is_dense(geometry.row_axes + geometry.column_axes):
        return Access.STRIDED
    return Access.ELEMENT if array.misalignment_bytes else Access.VECTOR
