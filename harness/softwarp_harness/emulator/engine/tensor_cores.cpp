// The matrix instructions of a warp: mma, wmma, ldmatrix, stmatrix and movmatrix. When all 32 lanes have arrived,
// lane 0 executes the instruction for the warp, and attributes each memory access to the lane that makes it.
#include <math.h>
#include <string.h>

#include "threads.h"

namespace {

constexpr u32 MAX_MATRIX_ELEMENTS = 512;  // an operand of m32n8k16 or m16n8k32
constexpr u32 MATRIX_ROW_BYTES = 16;      // of the 8 x 8 matrices that ldmatrix and stmatrix move

// The elements of one operand, in row-major order.
using Matrix = MatrixElement[MAX_MATRIX_ELEMENTS];

// Makes `lane` of the current warp the current thread, and returns its operands.
MatrixOperands& switch_to_lane(u32 lane) {
  ptx_thread = this_thread = this_thread->warp->lanes[lane];
  return *this_thread->matrix_operands;
}

// Waits for the whole warp, and calls `execute` once. Lane 0 resumes first, so the others are still suspended then.
void execute_for_warp(MatrixOperands& operands, Collective collective, auto execute) {
  this_thread->matrix_operands = &operands;
  u32 arrived_mask = ptx_run_collective(collective, ~0u, 1u << this_thread->laneid, 0);
  if (arrived_mask != ~0u)
    ptx_report_fault("a matrix instruction needs all 32 lanes of warp %u: got the lane mask %#x", this_thread->warpid,
                     arrived_mask);
  if (this_thread->laneid) return;
  for (Thread* lane : this_thread->warp->lanes)
    if (lane->site != this_thread->site)
      ptx_report_fault("a matrix instruction needs all 32 lanes of warp %u: lane %u executes another one",
                       lane->warpid, lane->laneid);
  execute();
  switch_to_lane(0);
}

// Every fragment is a sequence of tiles of 8 rows, ordered down the rows first. Lane i holds `vector_size` adjacent
// elements of row i / 4 of each tile. Calls `visit(register, bit offset, index in the matrix)` for each element.
void visit_fragment(const FragmentLayout& layout, u32 first_register, u32 register_count, auto visit) {
  u32 register_bits = std::max(32u, 8 * layout.element_bytes);
  for (u32 lane = 0; lane < 32; lane++) {
    MatrixElement* registers = this_thread->warp->lanes[lane]->matrix_operands->registers + first_register;
    u32 row = lane / 4, column = lane % 4 * layout.vector_size, vector_index = 0;
    for (u32 index = 0; index < register_count; index++)
      for (u32 shift = 0; shift < register_bits; shift += 8 * layout.element_bytes) {
        visit(registers[index], shift, row * layout.columns + column + vector_index);
        if (++vector_index < layout.vector_size) continue;
        vector_index = 0;
        if ((row += 8) < layout.rows) continue;
        row = lane / 4;
        column = (column + 4 * layout.vector_size) & (layout.columns - 1);  // an f16 fragment of wmma repeats
      }
  }
}

u64 get_element_mask(const FragmentLayout& layout) { return ~0ull >> (64 - 8 * layout.element_bytes); }

void gather_matrix(const FragmentLayout& layout, u32 first_register, Matrix matrix) {
  u32 distinct_count = layout.rows * layout.columns * std::min(layout.element_bytes, 4u) / 128;
  visit_fragment(layout, first_register, distinct_count, [&](MatrixElement& source, u32 shift, u32 index) {
    matrix[index] = {source.bits >> shift & get_element_mask(layout), source.shadow};
  });
}

// As for a load, a register that packs several elements is defined if any of them is.
void scatter_matrix(const FragmentLayout& layout, const Matrix matrix) {
  visit_fragment(layout, 0, layout.register_count, [&](MatrixElement& result, u32 shift, u32 index) {
    const MatrixElement& element = matrix[index];
    if (!shift) result = {0, element.shadow};
    result.bits |= element.bits << shift;
    result.shadow = result.shadow && element.shadow ? result.shadow | element.shadow : 0;
  });
}

float decode_f16(u32 bits) {
  float magnitude = __builtin_bit_cast(float, (bits & 0x7fff) << 13) * 0x1p112f;
  if ((bits & 0x7c00) == 0x7c00) magnitude = bits & 0x3ff ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

double decode_element(ElementType type, u64 bits) {
  switch (type) {
    case ElementType::F16: return decode_f16(bits);
    case ElementType::BF16: return __builtin_bit_cast(float, (u32)bits << 16);
    case ElementType::TF32: return __builtin_bit_cast(float, (u32)bits & ~0x1fffu);  // the low bits are ignored
    case ElementType::F32: return __builtin_bit_cast(float, (u32)bits);
    case ElementType::F64: return __builtin_bit_cast(double, bits);
    case ElementType::E5M2: return decode_f16(bits << 8);
    case ElementType::E4M3: return (bits & 127) == 127 ? NAN : 256 * decode_f16((bits & 128) << 8 | (bits & 127) << 7);
    case ElementType::S8: return (s8)bits;
    case ElementType::U8: return bits;
    default: return (s32)bits;
  }
}

u64 encode_element(ElementType type, double value, bool saturates) {
  switch (type) {
    case ElementType::F16: return __builtin_bit_cast(u16, (_Float16)value);
    case ElementType::F32: return __builtin_bit_cast(u32, (float)value);
    case ElementType::F64: return __builtin_bit_cast(u64, value);
    default: return (u32)(s64)(saturates ? std::clamp<double>(value, INT32_MIN, INT32_MAX) : value);
  }
}

// A factor of a product. A row's shadow covers all of its elements, since even 0 times an undefined value may be NaN.
struct Factor {
  double values[MAX_MATRIX_ELEMENTS];
  u32 row_shadows[32] = {};

  Factor(const FragmentLayout& layout, u32 first_register) {
    Matrix matrix;
    gather_matrix(layout, first_register, matrix);
    for (u32 row = 0, index = 0; row < layout.rows; row++)
      for (u32 column = 0; column < layout.columns; column++, index++) {
        values[index] = decode_element(layout.type, matrix[index].bits);
        row_shadows[row] |= matrix[index].shadow;
      }
  }
};

// Moves `size` bytes at the generic `address` to or from the matrix elements `elements[0]`, `elements[step]`, ...
void transfer_elements(u64 address, u32 size, Access access, u32 address_shadow, u32 element_bytes,
                       MatrixElement* elements, u32 step) {
  u8 stored[16];
  if (access == WRITE) {
    if (address_shadow) ptx_report_undefined(address_shadow, "the address of a store");
    for (u32 index = 0; index < size / element_bytes; index++)
      memcpy(stored + index * element_bytes, &elements[index * step].bits, element_bytes);
  }
  u8* bytes = ptx_generic(address, size, access, access == WRITE ? stored : nullptr);
  if (access == WRITE) memcpy(bytes, stored, size);
  for (u32 offset = 0; offset < size; offset += element_bytes, elements += step) {
    if (access == WRITE) {
      ptx_write_shadow(offset, element_bytes, elements->shadow);
    } else {
      *elements = {0, address_shadow | ptx_read_shadow(offset, element_bytes)};
      memcpy(&elements->bits, bytes + offset, element_bytes);
    }
  }
}

// Returns the layout of `count` 8 x 8 matrices of 16-bit elements, stacked vertically.
FragmentLayout make_stacked_layout(u32 count) { return {ElementType::F16, 2, 8 * count, 8, 2, count}; }

}  // namespace

// Products are summed in float64 and rounded once. PTX leaves the order and the rounding unspecified, except for f64.
void ptx_mma(MatrixOperands& operands, const FragmentLayout layouts[4], bool saturates) {
  execute_for_warp(operands, MATRIX, [&] {
    const FragmentLayout &d = layouts[0], &a = layouts[1], &b = layouts[2], &c = layouts[3];
    Factor left(a, 0), right(b, a.register_count);
    Matrix sums;
    gather_matrix(c, a.register_count + b.register_count, sums);
    for (u32 row = 0; row < d.rows; row++)
      for (u32 column = 0; column < d.columns; column++) {
        MatrixElement& element = sums[row * d.columns + column];
        const double *x = &left.values[row * a.columns], *y = &right.values[column * a.columns];
        double sum = decode_element(c.type, element.bits);
        for (u32 k = 0; k < a.columns; k++) sum = d.type == ElementType::F64 ? fma(x[k], y[k], sum) : sum + x[k] * y[k];
        element.bits = encode_element(d.type, sum, saturates);
        element.shadow |= left.row_shadows[row] | right.row_shadows[column];
      }
    scatter_matrix(d, sums);
    launch->counts.tensor_multiply_adds += d.rows * d.columns * a.columns;
  });
}

// The arrival is a warp barrier, since a kernel cannot know which lane accesses which element.
void ptx_wmma_transfer(MatrixOperands& operands, const FragmentLayout& layout, Access access, bool transposed) {
  execute_for_warp(operands, SYNC, [&] {
    u32 stride_index = access == WRITE ? 1 + layout.register_count : 1;
    u64 address = operands.registers[0].bits;
    s64 stride = (s32)operands.registers[stride_index].bits;
    u32 address_shadow = 0;
    for (Thread* lane : this_thread->warp->lanes) {
      const MatrixElement* registers = lane->matrix_operands->registers;
      address_shadow |= registers[0].shadow | registers[stride_index].shadow;
      if (registers[0].bits != address || (s32)registers[stride_index].bits != stride)
        ptx_report_fault("wmma needs the same address and stride in all 32 lanes of warp %u: lane %u has others",
                         lane->warpid, lane->laneid);
    }
    // A line is a row or a column that is contiguous in memory.
    u32 line_count = transposed ? layout.columns : layout.rows;
    u32 line_length = transposed ? layout.rows : layout.columns;
    u32 line_step = transposed ? 1 : layout.columns, element_step = transposed ? layout.columns : 1;
    u32 alignment = std::min(line_length * layout.element_bytes, MATRIX_ROW_BYTES);
    if ((address | stride * layout.element_bytes) % alignment)
      ptx_report_fault("a misaligned wmma tile: its address and stride must be multiples of %u bytes: got %#lx and %ld",
                       alignment, address, stride * layout.element_bytes);

    Matrix matrix;
    if (access == WRITE) gather_matrix(layout, 1, matrix);
    u32 vector_size = std::min(layout.vector_size, line_length / 4);
    for (u32 lane = 0; lane < 32; lane++) {
      switch_to_lane(lane);
      for (u32 line = lane / 4; line < line_count; line += 8)
        for (u32 index = lane % 4 * vector_size; index < line_length; index += 4 * vector_size)
          transfer_elements(address + (line * stride + index) * layout.element_bytes,
                            vector_size * layout.element_bytes, access, address_shadow, layout.element_bytes,
                            &matrix[line * line_step + index * element_step], element_step);
    }
    if (access == READ) scatter_matrix(layout, matrix);
  });
}

// Lane i accesses row i % 8 of matrix i / 8, so each matrix is one phase of the request.
void ptx_matrix_transfer(MatrixOperands& operands, u32 matrix_count, Access access, bool transposed) {
  execute_for_warp(operands, MATRIX, [&] {
    Matrix matrix;
    FragmentLayout layout = make_stacked_layout(matrix_count);
    if (access == WRITE) gather_matrix(layout, 1, matrix);
    for (u32 lane = 0; lane < layout.rows; lane++) {
      MatrixElement address = switch_to_lane(lane).registers[0];
      check_shared_bounds(get_owning_block(address.bits), address.bits, MATRIX_ROW_BYTES);
      transfer_elements(ptx_shared_to_generic(address.bits), MATRIX_ROW_BYTES, access, address.shadow, 2,
                        &matrix[transposed ? lane / 8 * 64 + lane % 8 : 8 * lane], transposed ? 8 : 1);
    }
    if (access == READ) scatter_matrix(layout, matrix);
  });
}

void ptx_movmatrix(MatrixOperands& operands) {
  execute_for_warp(operands, MATRIX, [&] {
    Matrix matrix;
    gather_matrix(make_stacked_layout(1), 0, matrix);
    for (u32 row = 0; row < 8; row++)
      for (u32 column = 0; column < row; column++) std::swap(matrix[8 * row + column], matrix[8 * column + row]);
    scatter_matrix(make_stacked_layout(1), matrix);
  });
}
