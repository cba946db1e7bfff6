"""Plans elementwise launches: it flattens the arrays in one order, and tiles them by periods."""

from itertools import starmap
from math import gcd, lcm, prod
from typing import NamedTuple

from softwarp.ops.activations import ADD_COLUMNS
from softwarp.planning.geometry import Geometry
from softwarp.planning.launch_builder import LaunchBuilder
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.planning.rows import plan_row_launches
from softwarp.planning.sums import attach_sum
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.arguments import ElementCall, PartialVector, SumDestination, Walk, make_fast_divisor
from softwarp.spec.dtypes import get_itemsize
from softwarp.spec.hardware import VECTOR_BYTES
from softwarp.spec.integers import ceil_div, clamp
from softwarp.spec.operations import ElementOperation
from softwarp.spec.records import make_record
from softwarp.spec.variants import Access, Launch, Layout, Storage, SumScope, Variant

_THREADS_PER_SM = 2048  # without a bound, the compiler spends registers that more blocks would put to better use
_ITEMS_PER_THREAD = 32  # loaded at once, from all inputs together
_NO_PARTIAL_VECTOR = PartialVector(start_index=0, position=-1)


class _Tiling(NamedTuple):
    layout: Layout
    period: int  # in elements
    strip_count: int
    slab_count: int
    iteration_count: int


def plan_elementwise_launches(plan: Plan, builder: LaunchBuilder, column_count: int = 0) -> list[Launch]:
    """Return the launch, or none for an empty array. The period is a multiple of `column_count`.

    A block reads a broadcast optional input, such as a bias, once for several periods.
    """
    # Narrow stores cost more than narrow loads, so an output determines the order and the alignment.
    alignment_operand = builder.outputs.get("out") or next(iter(builder.outputs.values()), plan.first_input)
    if not alignment_operand.element_count:
        return []
    order = alignment_operand.axis_order
    optional = [
        declared.name
        for declared in builder.operation.fragment_inputs
        if declared.optional and declared.name in builder.fragment_inputs
    ]
    repeats = {
        name: length
        for name in optional
        if (length := _get_repeat_length(builder.fragment_inputs[name].merge_dimensions(order)))
    }
    streamed = [operand for name, operand in builder.fragment_inputs.items() if name not in repeats]

    max_itemsize = max(operand.itemsize for operand in (*streamed, *builder.outputs.values()))
    vector_size = VECTOR_BYTES // max_itemsize if alignment_operand.is_dense(order) else 1
    head_offset = alignment_operand.misalignment_bytes // alignment_operand.itemsize % vector_size
    width_factor = get_itemsize(plan.compute_dtype) // get_itemsize(plan.first_input.compute_dtype)  # 2 if promoted
    stream_count = len(streamed) * width_factor
    tiling = _choose_tiling(
        alignment_operand.element_count + head_offset,
        vector_size,
        stream_count,
        max([column_count, *repeats.values()]),
        plan.thresholds,
    )

    def describe_storage(name: str, array: Operand) -> Storage:
        if name in repeats:
            access = Access.PERIODIC
        elif array.is_dense(order):
            same_alignment = array.misalignment_bytes // array.itemsize % vector_size == head_offset
            access = Access.VECTOR if same_alignment else Access.ELEMENT
        else:
            access = Access.STRIDED
        return Storage(name=name, dtype=array.dtype, access=access)

    variant = Variant(
        operation=builder.operation,
        features=builder.features,
        compute_dtype=plan.compute_dtype,
        layout=tiling.layout,
        inputs=tuple(starmap(describe_storage, builder.fragment_inputs.items())),
        outputs=tuple(starmap(describe_storage, builder.outputs.items())),
    )
    partial_starts = dict.fromkeys(
        end // vector_size * vector_size
        for end in (head_offset, head_offset + alignment_operand.element_count)
        if end % vector_size
    )
    partial_vectors = [
        PartialVector(start_index=start - head_offset, position=start % tiling.period) for start in partial_starts
    ]
    call = ElementCall(
        element_count=alignment_operand.element_count,
        head_offset=head_offset,
        period=tiling.period,
        strip_count=make_fast_divisor(tiling.strip_count),
        iteration_count=tiling.iteration_count,
        partial_vectors=(*partial_vectors, _NO_PARTIAL_VECTOR, _NO_PARTIAL_VECTOR)[:2],
        inputs=make_record(
            "Inputs", {name: operand.as_vector(order) for name, operand in builder.fragment_inputs.items()}
        ),
        outputs=tuple(output.as_vector(order) for output in builder.outputs.values()),
        numbers=builder.make_number_record(plan.compute_dtype),
    )
    return [Launch(variant=variant, block_count=tiling.strip_count * tiling.slab_count, argument=call)]


def plan_column_sum_launches(
    plan: Plan, builder: LaunchBuilder, operation: ElementOperation, sums: Operand
) -> list[Launch]:
    """Return launches that also sum the unrounded output over all axes but the last, into `sums`."""
    (output,) = builder.outputs.values()
    last_axis = len(output.shape) - 1
    column_count = sums.element_count
    is_small = plan.is_small(
        output.element_count, min(plan.thresholds.one_launch_elements, column_count * plan.thresholds.max_tile_columns)
    )
    if is_small or output.axis_order[-1] != last_axis:  # one thread group sums each column, which saves a launch
        assert operation.column_operation
        builder.operation = operation.column_operation
        builder.add_vector(sums.name, sums, (0,))
        return plan_row_launches(plan, builder, Geometry.from_operand(output, range(last_axis)))

    (launch,) = plan_elementwise_launches(plan, builder, column_count)
    slab_count = launch.block_count // launch.argument.strip_count.value
    partial_sums = plan.add_scratch(
        (slab_count * launch.argument.period // column_count, column_count), plan.compute_dtype
    )
    sum_builder = LaunchBuilder(ADD_COLUMNS, compile_flags={"loads_scratch"}, fragment_inputs={"sums": partial_sums})
    sum_builder.add_vector(sums.name, sums, (0,))
    main_launch = attach_sum(launch, SumScope.COLUMNS, SumDestination(result=partial_sums.address))
    return [main_launch, *plan_row_launches(plan, sum_builder, Geometry.from_operand(partial_sums, (0,)))]


def _get_repeat_length(dimensions: Walk) -> int:
    """Return the number of elements after which a broadcast array repeats, or 0 if it does not."""
    return 0 if dimensions[-1].stride else prod(dimension.size.value for dimension in dimensions[:-1])


def _choose_tiling(
    element_count: int, vector_size: int, stream_count: int, repeat_length: int, thresholds: Thresholds
) -> _Tiling:
    """Return the tiling of `element_count` elements. Periodic inputs repeat after `repeat_length`, unless it is 0."""
    vectors_per_thread = clamp(_ITEMS_PER_THREAD // (stream_count * vector_size), 2, 4 if vector_size > 1 else 8)
    vector_count = ceil_div(element_count, vector_size)
    min_period = lcm(repeat_length, vector_size) // vector_size

    def make_tiling(periods_per_block: int) -> _Tiling:
        strip_width = thresholds.block_threads // periods_per_block
        period = strip_width
        if repeat_length:
            # Use a multiple of the strip width, or so many strips that the last one's idle lanes are negligible.
            period = min_period * min(
                strip_width // gcd(min_period, strip_width), ceil_div(min(25 * strip_width, vector_count), min_period)
            )
        strip_count = ceil_div(period, strip_width)
        slab_count = ceil_div(vector_count, period * periods_per_block * vectors_per_thread)
        iteration_count = min(strip_count * slab_count // thresholds.min_blocks, 8 // vectors_per_thread)
        iteration_count = clamp(iteration_count, 1, slab_count) if repeat_length else 1
        layout = Layout(
            name="elementwise",
            threads_per_block=thresholds.block_threads,
            threads_per_row=strip_width,
            vector_size=vector_size,
            vectors_per_thread=vectors_per_thread,
            threads_per_sm=_THREADS_PER_SM,
        )
        return _Tiling(
            layout=layout,
            period=period * vector_size,
            strip_count=strip_count,
            slab_count=ceil_div(slab_count, iteration_count),
            iteration_count=iteration_count,
        )

    tiling = make_tiling(thresholds.periods_per_block if repeat_length else 1)
    return tiling if element_count >= tiling.period * tiling.layout.concurrent_rows else make_tiling(1)
