"""These functions convert a flat row or column index to an address, for any shape and strides."""

from softwarp.device.lowering.calls import device
from softwarp.device.primitives.instructions import i32, i64, multiply_high, pin_address
from softwarp.spec.arguments import FastDivisor, Matrix, Vector, Walk


@device
def fast_divmod(index: int, divisor: FastDivisor) -> tuple[int, int]:
    """Return the quotient and remainder by multiplication, because a 64-bit division takes over 100 instructions."""
    quotient = multiply_high(2 * index, divisor.multiplier) >> divisor.shift
    return quotient, index - quotient * divisor.value


@device
def get_byte_offset(dimensions: Walk, index: int) -> int:
    offset = 0
    for k in range(len(dimensions) - 1):
        index, coordinate = fast_divmod(index, dimensions[k].size)
        offset += coordinate * dimensions[k].stride
    return offset + index * dimensions[-1].stride


@device
def get_element_address(vector: Vector, index: int) -> int:
    return vector.address + get_byte_offset(vector.dimensions, index)


@device
def get_row_address(matrix: Matrix, row_index: int) -> int:
    return matrix.address + get_byte_offset(matrix.rows, row_index)


@device
def get_strided_address(address: int, dimensions: Walk, base_index: int, constant_offset: int) -> int:
    """Return the address of index `base_index + constant_offset`.

    With a single dimension, each additional `constant_offset` from the same `base_index` costs one instruction.
    """
    if len(dimensions) > 1:
        return address + get_byte_offset(dimensions, base_index + constant_offset)
    stride = i64(i32(dimensions[0].stride))  # The planner adds a second dimension if the stride exceeds 32 bits.
    return pin_address(address + base_index * stride) + constant_offset * stride


@device
def get_matrix_address(matrix: Matrix, row_index: int, column: int) -> int:
    return get_row_address(matrix, row_index) + get_byte_offset(matrix.columns, column)
