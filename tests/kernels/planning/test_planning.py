"""These tests check plans without running them, so they cover inputs of any size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.device.primitives.addressing import fast_divmod
from softwarp.ops.softmax import SOFTMAX, SOFTMAX_BACKWARD
from softwarp.planning.operands import compute_dense_strides
from softwarp.runtime.array_adapters import ArrayAdapter
from softwarp.runtime.cubins import get_arg_types
from softwarp.runtime.dispatch import make_plan
from softwarp.runtime.dry_run import collect_launches
from softwarp.spec.arguments import make_fast_divisor
from softwarp.spec.hardware import Hardware
from softwarp.spec.settings import resolve_settings
from support import FLOATS, LAYOUTS, force_layout, record_simulation

H100, A100 = Hardware((9, 0), 132), Hardware((8, 0), 108)


def make_test_plan(shape, dtype, hardware=H100, axis=-1, operation=SOFTMAX):
    dtype = np.dtype(dtype)
    signature = shape, compute_dense_strides(shape, dtype.itemsize, range(len(shape))), dtype, None, 0
    signatures = {declared.name: signature for declared in operation.inputs if not declared.optional}
    return make_plan(resolve_settings(operation, {"axis": axis}).static_options, ArrayAdapter(), signatures, hardware)


@pytest.mark.parametrize(
    ("shape", "hardware", "names", "cluster"),
    [
        ((1 << 20, 10), H100, ["shared_tile"], 1),
        ((4096, 256), H100, ["register"], 1),
        ((4096, 50257), H100, ["register"], 8),
        ((4096, 229376), H100, ["register"], 16),
        ((4096, 262208), H100, ["packed_register"], 16),
        ((4096, 50257), A100, ["packed_register"], 1),
        ((4096, 128256), A100, ["packed_register"], 1),
        ((8, 128256), H100, ["register"], 16),
        ((1, 1_000_000), H100, ["split_fold", "split_finish"], 1),
    ],
)
def test_planner_selects_expected_layout_and_cluster_size(shape, hardware, names, cluster):
    layouts = [launch.variant.layout for launch in make_test_plan(shape, "bfloat16", hardware).launches]
    assert ([layout.name for layout in layouts], layouts[0].cluster_size) == (names, cluster)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [
        sw.softmax,
        lambda x: sw.cross_entropy_with_grad(x[:2], [0, 0], reduction="none"),
        lambda x: sw.cross_entropy_with_grad(x[:2], x[:2], reduction="none"),
    ],
    ids=["softmax", "labels", "probabilities"],
)
def test_force_layout_selects_the_named_layout(function, layout):
    with force_layout(layout) as (width, arrange), record_simulation() as record:
        function(arrange(np.zeros((15, width), np.float32)))
    variant, _, call = record.launches[0]
    assert (
        "cluster" if variant.layout.cluster_size > 1 else variant.layout.name.removesuffix("_fold")
    ) == layout.removeprefix("strided_")
    assert variant.layout.column_major == layout.startswith("strided")
    assert "split" not in layout or call.segments.per_row > 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: sw.softmax(x),
        lambda x: sw.softmax(x[None], causal=True, where=np.empty(x.shape, bool)),
        lambda x: sw.softmax_backward(x, x),
        lambda x: sw.cross_entropy_with_grad(x, np.empty(len(x), int)),
        lambda x: sw.relu(x, bias=x[0]),
    ],
    ids=["softmax", "masked", "backward", "loss", "bias"],
)
def test_planner_uses_at_most_ten_kernels_for_small_inputs_up_to_4096_columns(call, rows, dtype):
    with collect_launches() as launches:
        for cols in [*range(1, 70), *range(70, 4097, 61), 4096]:
            call(np.empty((rows, cols), dtype))
    assert len({(launch.variant, repr(get_arg_types(launch.argument))) for launch in launches}) <= 10


def test_planner_uses_one_cluster_launch_for_a_single_vocabulary_row():
    (launch,) = make_test_plan((1, 128256), "bfloat16").launches
    assert launch.block_count == launch.variant.layout.cluster_size == 16


@pytest.mark.parametrize(("shape", "blocks"), [((64, 1000), 32), ((8, 128256), 128), ((1, 4096), 2)])
def test_planner_launches_one_block_per_4_kib_of_small_input(shape, blocks):
    assert make_test_plan(shape, "bfloat16").launches[-1].block_count >= blocks


sizes = st.integers(0, 33).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@given(sizes, sizes, st.sampled_from(FLOATS), st.sampled_from([H100, A100]), st.sampled_from([0, 1]), st.booleans())
def test_plan_covers_any_input_within_hardware_limits(rows, cols, dtype, hardware, axis, backward):
    shape = (min(rows, (1 << 35) // cols), cols)
    plan = make_test_plan(shape, dtype, hardware, axis, SOFTMAX_BACKWARD if backward else SOFTMAX)
    for variant, blocks, call in plan.launches:
        layout = variant.layout
        assert blocks < 2**31
        assert layout.cluster_size <= hardware.max_cluster_size
        assert blocks >= 128 or plan.results[0].element_count * plan.results[0].itemsize < 4 << 20
        if call.segments:
            assert (
                (call.segments.per_row - 1) * call.segments.length
                < call.column_count
                <= call.segments.per_row * call.segments.length
            )
        else:
            assert blocks // layout.cluster_size * layout.rows_per_block >= call.row_count
            assert layout.unpredicated_vector_count * layout.threads_per_row <= call.column_count // layout.vector_size
            assert (
                layout.rereads_tail
                or call.column_count // layout.vector_size
                <= layout.vectors_per_thread * layout.threads_per_row * layout.chunk_count
            )
        if layout.name == "shared_tile":
            assert sum(layout.get_tile_bytes(storage.itemsize) for storage in variant.tiles) < 48 << 10
    assert sum(scratch.element_count for scratch in plan.scratch_operands) <= max(
        plan.results[0].element_count // 50, 4096
    )


@given(st.integers(0, 2**62), st.integers(1, 2**62))
def test_fast_divisor_matches_divmod(index, value):
    assert fast_divmod(index, make_fast_divisor(value)) == divmod(index, value)
