"""Plans how a mean over rows computes its divisor. `ops/losses.py` lists the strategies."""

from softwarp.ops.losses import COUNT_ROWS, MAX_INT8_CLASSES
from softwarp.planning.geometry import Geometry
from softwarp.planning.launch_builder import LaunchBuilder
from softwarp.planning.plan import Plan
from softwarp.planning.sums import plan_term_launch
from softwarp.spec.dtypes import get_itemsize
from softwarp.spec.variants import Launch


def is_small_loss(plan: Plan, geometry: Geometry) -> bool:
    """Return whether the main kernel reduces the loss itself, in which case every block reads every label."""
    return plan.is_small(geometry.row_count, plan.thresholds.one_launch_rows)


def get_count_dtype(plan: Plan, builder: LaunchBuilder) -> str:
    """Return the dtype of a mean's divisor. A sum of class weights may exceed the range of float32."""
    return "float64" if "weight" in builder.vectors else plan.compute_dtype


def plan_mean(plan: Plan, builder: LaunchBuilder, geometry: Geometry, reduction: str, has_total: bool) -> list[Launch]:
    """Set the flag of the mean's strategy, and return the launch that counts the rows, if one is needed."""
    if builder.features.is_enabled("divisor"):
        if reduction != "mean":
            raise ValueError(f"divisor needs the reduction 'mean', not {reduction!r}")
        return []
    if reduction != "mean":
        return []
    count_operands = {name: builder.vectors[name] for name in COUNT_ROWS.arrays if name in builder.vectors}
    needs_divisor_first = "weight" in count_operands or not builder.compile_flags.isdisjoint(
        {"with_grad", "return_count"}
    )
    if not count_operands or not geometry.row_count:
        builder.compile_flags.add("divide_by_size")
    elif is_small_loss(plan, geometry) and "sharded" not in builder.compile_flags:
        builder.compile_flags.add("count_in_block")
    elif has_total and not needs_divisor_first:
        builder.compile_flags.add("count_in_sum")
    else:
        count_builder = LaunchBuilder(
            COUNT_ROWS, compile_flags=builder.compile_flags & {"has_labels"}, vectors=count_operands
        )
        return [_plan_count_launch(plan, builder, geometry.row_count, count_builder)]
    return []


def _plan_count_launch(plan: Plan, builder: LaunchBuilder, row_count: int, count_builder: LaunchBuilder) -> Launch:
    count_builder.integers = {option.name: builder.integers.get(option.name, 0) for option in COUNT_ROWS.options}
    label_dtype, _ = count_builder.vectors.get("target", ("int8", None))
    fits_int8 = count_builder.integers["classes"] <= MAX_INT8_CLASSES
    if get_itemsize(label_dtype) > 2 and fits_int8 and plan.input_bytes >= plan.thresholds.generic_bytes:
        # With so few classes, a second read of the wide labels is a significant part of the traffic.
        int8_labels = plan.add_scratch((row_count,), "int8")
        count_builder.add_vector("int8_labels", int8_labels, (0,))
        builder.add_vector("target", int8_labels, (0,))
        builder.compile_flags.add("reads_int8_labels")
    divisor = plan.add_scratch((), get_count_dtype(plan, builder))
    builder.add_vector("divisor", divisor, ())
    return plan_term_launch(plan, count_builder, row_count, divisor)
