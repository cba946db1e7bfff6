// Checks each access to a thread's local arrays and to parameters.
#include "threads.h"

namespace {

constexpr u64 LOCAL_WINDOW = 2ull << 60;  // the base of local memory in the generic address space
constexpr u32 MAX_LOCAL_BYTES = 512 << 10;
constexpr u32 MAX_LOCAL_ARRAYS = (1 << (32 - LOCAL_ARRAY_SHIFT)) - 2;
constexpr u32 MAX_VECTOR_BYTES = 32;

}  // namespace

u32 ptx_push_local_frame(const u32* boundaries, u32 array_count) {
  u32 frame_start = this_thread->local_bytes.size();
  u32 frame_end = frame_start + boundaries[array_count];
  u32 first_index = this_thread->local_arrays.size();
  if (frame_end > MAX_LOCAL_BYTES + first_index * MAX_VECTOR_BYTES || first_index + array_count > MAX_LOCAL_ARRAYS)
    ptx_report_fault("stack overflow: the thread has %u bytes in %u local arrays", frame_end,
                     first_index + array_count);
  for (u32 index = 0; index < array_count; index++)
    this_thread->local_arrays.push_back(
        {.frame_start = frame_start, .begin = boundaries[index], .end = boundaries[index + 1]});
  this_thread->local_bytes.resize(frame_end + MAX_VECTOR_BYTES,
                                  0xff);  // a vector read may start inside and end outside
  this_thread->local_shadows.resize(this_thread->local_bytes.size(), UNWRITTEN);
  return (first_index + 1) << LOCAL_ARRAY_SHIFT;
}

void ptx_pop_local_frame(u32 address) {
  u32 first_index = (address >> LOCAL_ARRAY_SHIFT) - 1;
  this_thread->local_bytes.resize(this_thread->local_arrays[first_index].frame_start);
  this_thread->local_shadows.resize(this_thread->local_bytes.size());
  this_thread->local_arrays.resize(first_index);
}

// A device function's parameters are on the host stack of its caller.
bool is_parameter(u64 address, u32 size) {
  u64 offset = address - (u64)launch->parameters.data();
  return address - (u64)this_thread->stack <= STACK_BYTES - size ||
         (offset < launch->parameters.size() && offset + size <= launch->parameters.size());
}

u8* ptx_param(u64 address, u32 size, Access, const void*) {
  if (!is_parameter(address, size)) ptx_report_fault("a %u-byte access is outside the kernel's parameters", size);
  this_thread->accessed_shadows = nullptr;
  return (u8*)address;
}

u8* ptx_local(u64 address, u32 size, Access access, const void* stored) {
  if (is_parameter(address, size)) return ptx_param(address, size, access, stored);
  this_thread->used_local_array = true;
  const char* access_name = access == READ ? "read" : "write";
  u64 index = ((address + (1 << (LOCAL_ARRAY_SHIFT - 1))) >> LOCAL_ARRAY_SHIFT) - 1;  // of the nearest array
  if (index >= this_thread->local_arrays.size())
    ptx_report_fault("a %u-byte %s is outside every local array", size, access_name);
  const LocalArray& array = this_thread->local_arrays[index];
  s64 offset = address - ((index + 1) << LOCAL_ARRAY_SHIFT);
  if (offset < array.begin || offset + (access == READ ? 1 : size) > array.end)
    ptx_report_fault("a %u-byte %s at offset %ld is outside its local array of %u bytes", size, access_name,
                     offset - array.begin, array.end - array.begin);
  check_aligned(offset, size);
  record_shadow_access(&this_thread->local_shadows[array.frame_start + offset], size, access,
                       "local memory that is read before any write");
  return &this_thread->local_bytes[array.frame_start + offset];
}

u64 ptx_local_to_generic(u64 address) { return is_parameter(address, 1) ? address : LOCAL_WINDOW + address; }
u64 ptx_generic_to_local(u64 address) { return is_parameter(address, 1) ? address : address - LOCAL_WINDOW; }
bool is_local(u64 address) { return address >> 32 == LOCAL_WINDOW >> 32; }
