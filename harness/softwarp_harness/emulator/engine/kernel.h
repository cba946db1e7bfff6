// The interface between translated kernels and the engine.
#pragma once
#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// The upper bits of a local address hold 1 + the index of its array. The address fits in 32 bits, as Triton requires.
constexpr u32 LOCAL_ARRAY_SHIFT = 20;
// The upper bits of a shared address hold 1 + the index of its static array, or 0 if only the block's size bounds it.
constexpr u32 SHARED_ARRAY_SHIFT = 18;

// A variable in global or constant memory.
struct Symbol {
  const char* name;
  void* address;
  u64 size;
};

struct Parameter {
  u32 offset, size;
};

struct SharedArray {
  u32 offset, size;
};

// A site is an instruction that calls the engine. Sites are numbered from 1 in each module.
struct Kernel {
  const char* name;
  const char* demangled_name;
  void (*body)(u8* parameters);
  void (*assign_shared_addresses)();  // kernels can share a variable, each with its own offset
  u32 parameter_count;
  const Parameter* parameters;
  u32 shared_array_count;
  SharedArray shared_arrays[63];
  u32 static_shared, dynamic_shared_offset;
  u32 max_threads, cluster, max_cluster_size;  // a cluster size of 0 means unspecified
  u32 registers, stack_bytes;
  u32 local_array_bytes;  // declared in the PTX; the rest of the stack holds spilled registers
  u32 site_count;
  bool has_redundant_accesses;      // Triton repeats accesses if a block has more threads than elements
  const char* const* source_lines;  // indexed by site; "" without line information
  bool checks_shared_races;
};

// The memory order of a load or store. STRONG is any explicit one, such as .relaxed.
enum class Order : u8 { WEAK, VOLATILE, STRONG };

// The special registers and the instruction counts of one thread.
struct Registers {
  u32 tid[3], ntid[3], ctaid[3], nctaid[3], clusterid[3], nclusterid[3], cluster_ctaid[3], cluster_nctaid[3];
  u32 laneid, warpid, cluster_ctarank, cluster_nctarank, dynamic_smem_size;
  u32 carry, site, load_waits, gpu_fences;
  Order order;     // of the access in progress
  u32 shadows[4];  // of the operands of a collective, and then of its results
  bool used_local_array;
  u64 instructions, special_instructions, float64_instructions;
};

enum Access { READ, WRITE, ATOMIC, COMPARE_AND_SWAP };
enum FenceScope { BLOCK, CLUSTER, GPU };
enum Collective { SHUFFLE, BALLOT, MATCH, SYNC, SUM, MIN_S, MAX_S, MIN_U, MAX_U, AND, OR, XOR, MATRIX };

// An element of a matrix, or a register that packs several.
struct MatrixElement {
  u64 bits;
  u32 shadow;
};

// One lane's source registers of a matrix instruction, and then its result registers.
struct MatrixOperands {
  MatrixElement registers[24];
};

enum class ElementType { F16, BF16, TF32, F32, F64, E4M3, E5M2, S8, U8, S32 };

// The distribution of a matrix over the registers of a warp. Operand B is described by its transpose.
struct FragmentLayout {
  ElementType type;
  u32 element_bytes, rows, columns, vector_size, register_count;
};

extern "C" {
extern Registers* ptx_thread;

// Each checks and counts one access, and returns its host pointer. `stored` points to the data of a write.
u8* ptx_global(u64 address, u32 size, Access, const void* stored);
u8* ptx_shared(u32 address, u32 size, Access, const void* stored);
u8* ptx_local(u64 address, u32 size, Access, const void* stored);
u8* ptx_const(u64 address, u32 size, Access, const void* stored);
u8* ptx_param(u64 address, u32 size, Access, const void* stored);
u8* ptx_generic(u64 address, u32 size, Access, const void* stored);

// These read or write the shadow of `size` bytes at `offset` in the thread's latest access.
u32 ptx_read_shadow(u32 offset, u32 size);
void ptx_write_shadow(u32 offset, u32 size, u32 shadow);
u32 ptx_update_shadow(u32 size, u32 operand_shadow, bool is_exchange);  // for an atomic; returns the old shadow
[[noreturn]] void ptx_report_undefined(u32 shadow, const char* use);

// Array i of a frame lies between `boundaries[i]` and `boundaries[i + 1]`. The result is the frame's address.
u32 ptx_push_local_frame(const u32* boundaries, u32 array_count);
void ptx_pop_local_frame(u32 address);
u64 ptx_local_to_generic(u64 address);
u64 ptx_generic_to_local(u64 address);

u32 ptx_check_own_block(u32 address);
u64 ptx_shared_to_generic(u32 address);
u32 ptx_generic_to_shared(u64 address);
bool ptx_is_shared(u64 address);

u32 ptx_run_collective(Collective, u32 mask, u64 value, u32 source_lane);
u32 ptx_activemask();
u32 ptx_barrier(u32 id, u32 thread_count, bool vote, bool aligned);  // returns the number of true votes
void ptx_cluster_arrive(bool release);
void ptx_cluster_wait();
u64 ptx_get_grid_workspace();  // 0 unless the launch is cooperative
void ptx_synchronise_grid();
void ptx_fence(FenceScope);
void ptx_launch_dependents();
void ptx_wait_for_earlier_launch();

void ptx_mma(MatrixOperands&, const FragmentLayout layouts[4], bool saturates);  // of D, A, B and C
void ptx_wmma_transfer(MatrixOperands&, const FragmentLayout&, Access, bool transposed);
void ptx_matrix_transfer(MatrixOperands&, u32 matrix_count, Access, bool transposed);  // ldmatrix or stmatrix
void ptx_movmatrix(MatrixOperands&);

void ptx_copy_async(u32 destination, u64 source, u32 size, u32 source_size);
void ptx_copy_commit();
void ptx_copy_wait(u32 max_pending_groups);
void ptx_copy_arrive(u32 mbarrier, s32 arrivals);
void ptx_bulk_load(u32 shared_address, u64 global_address, u32 size, u32 mbarrier);
void ptx_bulk_store(u64 global_address, u32 shared_address, u32 size);
void ptx_store_async(u32 shared_address, const void* data, u32 size, u32 mbarrier);
void ptx_mbarrier_init(u32 address, s32 count);
void ptx_mbarrier_drop(u32 address, s32 arrivals);                // later phases expect that many fewer
u64 ptx_mbarrier_update(u32 address, s32 arrivals, s32 bytes);  // returns the previous phase
bool ptx_mbarrier_test(u32 address, u32 parity);

void ptx_yield();  // yields to other threads, since this one may be in a spin loop
u64 ptx_clock();
s32 ptx_printf(u64 format_address, u64 arguments_address);  // returns the number of arguments
[[noreturn]] void ptx_exit();
[[noreturn]] void ptx_report_fault(const char* format, ...);
}
