// Checks the alignment, bounds, device and ordering of each access to global memory.
#include "threads.h"

std::map<u64, Allocation> allocations;

namespace {

Allocation* recent_allocations[2];  // most kernels alternate between an input and an output

bool contains_range(const Allocation* allocation, u64 address, u32 size) {
  return allocation && address >= allocation->address && address + size <= allocation->address + allocation->size;
}

Allocation& get_checked_allocation(u64 address, u32 size, Access access) {
  if (contains_range(recent_allocations[0], address, size)) return *recent_allocations[0];
  std::swap(recent_allocations[0], recent_allocations[1]);
  if (!contains_range(recent_allocations[0], address, size)) recent_allocations[0] = find_allocation(address);
  if (!contains_range(recent_allocations[0], address, size))
    ptx_report_fault("a %u-byte %s at %#lx is outside every allocation", size, access == READ ? "read" : "write",
                     address);
  if (recent_allocations[0]->memory_type == Allocation::DEVICE &&
      recent_allocations[0]->device != launch->counts.device)
    ptx_report_fault("device %lu accesses memory of device %d", launch->counts.device, recent_allocations[0]->device);
  return *recent_allocations[0];
}

u8* record_access(Allocation& allocation, u64 address, u32 size, Access access) {
  check_overlap(allocation, address, size, access);
  if (launch->collect_counts) count_distinct_sectors(allocation, address, size, access);
  return allocation.host + (address - allocation.address);
}

}  // namespace

Allocation* find_allocation(u64 address) {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  Allocation* previous = &std::prev(next)->second;
  return contains_range(previous, address, 1) ? previous : nullptr;
}

void clear_recent_allocations() { recent_allocations[0] = recent_allocations[1] = nullptr; }

void check_aligned(u64 address, u32 size) {
  if (address & (size - 1)) ptx_report_fault("a misaligned %u-byte access at %#lx", size, address);
}

u8* access_global_range(u64 address, u32 size, Access access) {
  return record_access(get_checked_allocation(address, size, access), address, size, access);
}

u8* ptx_global(u64 address, u32 size, Access access, const void* stored) {
  check_aligned(address, size);
  if (launch->collect_counts) count_global_access(address, size, access);
  Allocation& allocation = get_checked_allocation(address, size, access);
  if (launch->check_races) check_global_races(allocation, address, size, access, stored);
  this_thread->accessed_shadows = nullptr;
  return record_access(allocation, address, size, access);
}

u8* ptx_const(u64 address, u32 size, Access access, const void*) {
  check_aligned(address, size);
  Allocation& allocation = get_checked_allocation(address, size, access);
  return allocation.host + (address - allocation.address);
}

u8* ptx_generic(u64 address, u32 size, Access access, const void* stored) {
  if (ptx_is_shared(address)) return ptx_shared(address, size, access, stored);
  if (is_local(address)) return ptx_local(ptx_generic_to_local(address), size, access, stored);
  return (is_parameter(address, size) ? ptx_param : ptx_global)(address, size, access, stored);
}
