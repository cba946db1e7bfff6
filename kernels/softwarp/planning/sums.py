"""Plans the sums that reduce a loss. They run on the device, in a deterministic order."""

import secrets

from softwarp.ops.losses import ADD_BLOCKS, LossSum
from softwarp.planning.launch_builder import LaunchBuilder
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.spec.arguments import ABSENT, TICKET_BYTES, SumDestination, TermCall
from softwarp.spec.dtypes import get_itemsize
from softwarp.spec.integers import ceil_div, clamp
from softwarp.spec.operations import get_live_fields
from softwarp.spec.variants import Launch, Layout, SumScope, Variant

_TERM_LAYOUT = Layout("terms", threads_per_block=512, threads_per_row=1, vector_size=1, vectors_per_thread=8)
_FIRST_TICKET = 1 << 61 | secrets.randbits(61)


def plan_term_launch(
    plan: Plan, builder: LaunchBuilder, term_count: int, result: Operand, row_count: int = ABSENT
) -> Launch:
    """Return a launch that sums `term_count` terms into `result`."""
    layout = _TERM_LAYOUT
    launch = Launch(
        variant=Variant(builder.operation, builder.features, compute_dtype=result.dtype, layout=layout),
        block_count=clamp(ceil_div(term_count, layout.threads_per_block * layout.vectors_per_thread), 1, 256),
        argument=TermCall(
            term_count=term_count,
            operands=builder.make_operand_record(),
            numbers=builder.make_number_record(plan.compute_dtype),
        ),
    )
    return _attach_grid_sum(plan, launch, result, row_count)


def plan_loss_sum(
    plan: Plan, launches: list[Launch], builder: LaunchBuilder, row_count: int, is_small: bool, result: Operand
) -> list[Launch]:
    """Return `launches`, extended so that the losses of the last one are summed into `result`."""
    # Counting makes the mean of no rows NaN.
    counts_rows = "count_in_sum" in builder.compile_flags or (
        "divide_by_size" in builder.compile_flags and not launches
    )
    sum_builder = LaunchBuilder(ADD_BLOCKS, compile_flags={"count_in_sum"} if counts_rows else set())
    row_count = row_count if counts_rows else ABSENT
    if launches and is_small and result.dtype == plan.compute_dtype:  # a kernel writes its sum in its compute dtype
        return [*launches[:-1], _attach_grid_sum(plan, launches[-1], result, row_count)]
    sum_count = _count_block_sums(launches[-1]) if launches else 0
    sums = plan.add_scratch(
        (max(sum_count, 1), len(get_live_fields(LossSum, sum_builder.features))), plan.compute_dtype
    )
    sum_builder.add_vector("sums", sums, (0,))
    main_launches = [attach_sum(last, SumScope.BLOCKS, SumDestination(result=sums.address)) for last in launches[-1:]]
    return [*launches[:-1], *main_launches, plan_term_launch(plan, sum_builder, sum_count, result, row_count)]


def attach_sum(launch: Launch, sum_scope: SumScope, destination: SumDestination) -> Launch:
    variant = launch.variant._replace(sum_scope=sum_scope)
    return launch._replace(variant=variant, argument=launch.argument._replace(sum=destination))


def _count_block_sums(launch: Launch) -> int:
    return launch.block_count // launch.variant.layout.cluster_size


def _attach_grid_sum(plan: Plan, launch: Launch, result: Operand, row_count: int) -> Launch:
    """Return `launch` with its sum completed by the last block to finish."""
    field_count = len(get_live_fields(LossSum, launch.variant.features))
    sum_count = _count_block_sums(launch)
    workspace_length = TICKET_BYTES // get_itemsize(result.dtype) + sum_count * field_count
    workspace = (
        plan.add_scratch((workspace_length,), result.dtype) if sum_count > 1 else result
    )  # unused by a single block
    destination = SumDestination(
        result=result.address, row_count=row_count, workspace=workspace.address, first_ticket=_FIRST_TICKET
    )
    return attach_sum(launch, SumScope.GRID, destination)
