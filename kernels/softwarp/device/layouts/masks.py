"""Applies masks. A masked element reads as its input's `padding`, and is stored as `masked_value`."""

from collections.abc import Sequence

from softwarp.device.interface import Coords, Fragment
from softwarp.device.layouts.input_fragments import InputSpec, get_opaque_zero, make_prevent_cse
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing
from softwarp.device.primitives.formats import MASK
from softwarp.device.primitives.instructions import i32, select, u32
from softwarp.device.primitives.types import Float, InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.operations import Output
from softwarp.spec.variants import Variant


def make_mask_steps(
    variant: Variant, fragment: Fragment, specs: Sequence[InputSpec]
) -> tuple[DeviceFunction, DeviceFunction]:
    """Return the device functions `mask_inputs(regs, coords)` and `mask_output(call, regs, coords)`."""
    masks = [spec for spec in specs if spec.dtype == MASK]
    causal = variant.features.is_enabled("causal")
    if not masks and not causal:
        return do_nothing, do_nothing
    items_per_thread = fragment.slots
    vector_item_count = fragment.vector_item_count
    get_item_column = fragment.column_in
    flags_per_word = masks[0].elements_per_word if masks else 0

    @device
    def fill_masked(items: Registers, value: Float, regs: InputFragments, coords: Coords, visible_length: int) -> None:
        for i in range(items_per_thread):
            is_visible = True
            if flags_per_word:
                byte_index = i % flags_per_word if i < vector_item_count else 0
                is_visible = u32(regs.where[i - byte_index] & 0xFF << 8 * byte_index) != 0
            if causal:
                _, base, offset = get_item_column(coords, i)
                is_visible &= i32(offset) < i32(visible_length - (base - coords.start))
            items[i] = select(is_visible, items[i], value)

    def make_mask_input(spec: InputSpec) -> DeviceFunction:
        get_input = spec.make_getter()
        padding = spec.compute_type(spec.padding)
        return device(lambda regs, coords: fill_masked(get_input(regs), padding, regs, coords, coords.visible_length))

    declaration = variant.operation.arrays[variant.output.name] if variant.output else None
    masked_value = fragment.real(declaration.masked_value if isinstance(declaration, Output) else 0)
    prevent_cse = make_prevent_cse(masks)

    @device
    def mask_output(call: RowCall, regs: InputFragments, coords: Coords) -> None:
        zero = get_opaque_zero(call.row_count)  # Otherwise each predicate of `mask_inputs` would occupy a register.
        prevent_cse(regs, zero)
        fill_masked(regs[0], masked_value, regs, coords, i32(coords.visible_length + zero))

    return chain_calls(*(make_mask_input(spec) for spec in specs if spec.dtype != MASK)), mask_output
