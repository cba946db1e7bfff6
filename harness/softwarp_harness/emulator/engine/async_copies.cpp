// Asynchronous copies and mbarriers. Data is written at the wait, the latest time that PTX allows, so a kernel that
// omits the wait reads undefined values.
#include <string.h>

#include <algorithm>
#include <utility>

#include "threads.h"

namespace {

// Accesses shared memory without counting a wavefront, since an asynchronous copy is not a warp request.
u8* access_shared_uncounted(u32 address, u32 size, Access access) {
  bool was_counted = std::exchange(launch->collect_counts, false);
  u8* bytes = ptx_shared(address, size, access, nullptr);
  launch->collect_counts = was_counted;
  return bytes;
}

// Counts and checks the global side of a copy that is not part of a warp request.
u8* access_copied_range(u64 address, u32 size, Access access) {
  if (launch->collect_counts) count_copy(address, size, access);
  return access_global_range(address, size, access);
}

MBarrier& get_mbarrier(u32 address) {
  auto& mbarriers = get_owning_block(address).mbarriers;
  auto entry = mbarriers.find(address & OFFSET_MASK);
  if (entry == mbarriers.end())
    ptx_report_fault("the mbarrier at shared byte %u is used before mbarrier.init", address & OFFSET_MASK);
  return entry->second;
}

// An mbarrier may order a tracked copy before any thread, so it was checked for races at the arrival instead.
void complete_copy(const Thread& thread, const PendingCopy& copy) {
  u32 offset = copy.destination & OFFSET_MASK;
  if (copy.index < thread.tracked_copy_count)
    record_async_store(*thread.block, offset, copy.size);
  else
    access_shared_uncounted(copy.destination, copy.size, WRITE);
  memset(&thread.block->shared[offset], 0, copy.size);
  if (copy.source_size) memcpy(&thread.block->shared[offset], copy.source, copy.source_size);
}

// Completes and removes each pending copy of `thread` for which `is_complete` returns true.
void complete_copies(Thread& thread, auto is_complete) {
  std::erase_if(thread.copies, [&](const PendingCopy& copy) {
    if (!is_complete(copy)) return false;
    complete_copy(thread, copy);
    return true;
  });
}

}  // namespace

void ptx_copy_async(u32 destination, u64 source, u32 size, u32 source_size) {
  if (source_size) check_aligned(source, size);
  u8* source_bytes = source_size == size ? ptx_global(source, size, READ, nullptr)
                     : source_size       ? access_copied_range(source, source_size, READ)
                                         : nullptr;
  this_thread->copies.push_back({.destination = destination,
                                 .size = size,
                                 .source_size = source_size,
                                 .group = this_thread->copy_groups,
                                 .index = this_thread->copy_count++,
                                 .source = source_bytes});
}

void ptx_copy_commit() { this_thread->copy_groups++; }

void ptx_copy_wait(u32 max_pending_groups) {
  complete_copies(*this_thread,
                  [&](const PendingCopy& copy) { return copy.group + max_pending_groups < this_thread->copy_groups; });
}

void ptx_copy_arrive(u32 mbarrier, s32 arrivals) {
  for (const PendingCopy& copy : this_thread->copies) {
    if (copy.index < this_thread->tracked_copy_count) continue;
    access_shared_uncounted(copy.destination, copy.size, WRITE);
    ptx_write_shadow(0, copy.size, get_origin_shadow("a cp.async that is read before its wait", this_thread->site));
  }
  this_thread->tracked_copy_count = this_thread->copy_count;
  u64 phase = ptx_mbarrier_update(mbarrier, arrivals, 0);
  get_mbarrier(mbarrier).copy_arrivals.push_back({this_thread, this_thread->copy_count, phase});
}

void ptx_bulk_load(u32 shared_address, u64 global_address, u32 size, u32 mbarrier) {
  check_aligned(global_address | size, 16);
  ptx_store_async(shared_address, access_copied_range(global_address, size, READ), size, mbarrier);
}

void ptx_bulk_store(u64 global_address, u32 shared_address, u32 size) {
  check_aligned(global_address | size, 16);
  u8* destination = access_copied_range(global_address, size, WRITE);
  for (u32 offset = 0; offset < size; offset += 16) {
    memcpy(destination + offset, access_shared_uncounted(shared_address + offset, 16, READ), 16);
    if (u32 shadow = ptx_read_shadow(0, 16)) ptx_report_undefined(shadow, "the data that it copies to global memory");
  }
}

void ptx_store_async(u32 shared_address, const void* data, u32 size, u32 mbarrier) {
  Block& block = get_owning_block(shared_address);
  u32 offset = shared_address & OFFSET_MASK;
  check_aligned(offset, std::min(size, 16u));
  if (&block != &get_owning_block(mbarrier))
    ptx_report_fault("the destination %#x and its mbarrier %#x are in different blocks", shared_address, mbarrier);
  check_shared_bounds(block, shared_address, size);
  u64 phase = ptx_mbarrier_update(mbarrier, 0, -(s32)size);
  get_mbarrier(mbarrier).pending_stores.push_back({offset, phase, {(u8*)data, (u8*)data + size}});
}

void ptx_mbarrier_init(u32 address, s32 count) {
  get_owning_block(address).mbarriers[address & OFFSET_MASK] = {.count = count, .pending = count};
}

void ptx_mbarrier_drop(u32 address, s32 arrivals) { get_mbarrier(address).count -= arrivals; }

u64 ptx_mbarrier_update(u32 address, s32 arrivals, s32 bytes) {
  MBarrier& mbarrier = get_mbarrier(address);
  u64 previous_phase = mbarrier.phase;
  mbarrier.clock.join({.cluster = ++logical_time, .acquired = this_thread->clock.acquired});
  mbarrier.bytes += bytes;
  mbarrier.pending -= arrivals;
  if (!mbarrier.pending && !mbarrier.bytes) {
    mbarrier.phase++;
    mbarrier.pending = mbarrier.count;
    record_progress();
  }
  return previous_phase;
}

bool ptx_mbarrier_test(u32 address, u32 parity) {
  ptx_yield();
  MBarrier& mbarrier = get_mbarrier(address);
  if ((mbarrier.phase & 1) == (parity & 1)) return false;
  this_thread->clock.join(mbarrier.clock);
  Block& block = get_owning_block(address);
  std::erase_if(mbarrier.pending_stores, [&](const PendingStore& store) {
    if (store.phase >= mbarrier.phase) return false;
    std::copy(store.data.begin(), store.data.end(), &block.shared[store.offset]);
    record_async_store(block, store.offset, store.data.size());
    return true;
  });
  std::erase_if(mbarrier.copy_arrivals, [&](const CopyArrival& arrival) {
    if (arrival.phase >= mbarrier.phase) return false;
    complete_copies(*arrival.thread, [&](const PendingCopy& copy) { return copy.index < arrival.copy_count; });
    return true;
  });
  return true;
}
