// Checks each access to shared memory for bounds and races.
#include <string.h>

#include <algorithm>

#include "threads.h"

namespace {

constexpr u64 SHARED_WINDOW = 1ull << 60;  // the base of shared memory in the generic address space

Thread copy_engine;  // the recorded writer of asynchronous stores

bool is_ordered_by_barrier(const SharedAccess& earlier, bool is_write) {
  const Thread* other = earlier.thread;
  if (!other || other == this_thread || other == &copy_engine) return true;
  // A relaxed arrival at a cluster barrier does not release the thread's writes.
  u32 cluster_syncs =
      is_write ? other->releases[other->releases[0] > this_thread->cluster_waits] : this_thread->cluster_waits;
  return cluster_syncs > earlier.cluster_arrivals ||
         (other->block == this_thread->block && this_thread->block_syncs > earlier.block_syncs) ||
         (other->warp == this_thread->warp && this_thread->warp_syncs > earlier.warp_syncs);
}

void check_shared_order(const SharedAccess& earlier, bool is_write, u32 offset) {
  if (!is_ordered_by_barrier(earlier, is_write))
    ptx_report_fault("a race on shared byte %u: it was %s by %s, with no barrier in between", offset,
                     is_write ? "written" : "read",
                     describe_thread(earlier.thread->block->index, earlier.thread->index, earlier.site).c_str());
}

void check_shared_read(SharedHistory& history, const SharedAccess& current, u32 offset) {
  // A compare-and-swap loop starts with a weak read, whose value the swap then validates.
  bool has_equal_value = history.equal_write.thread && is_ordered_by_barrier(history.equal_write, true);
  if (history.write_type != COMPARE_AND_SWAP && !has_equal_value) check_shared_order(history.write, true, offset);
  SharedAccess& first = history.first_read;
  if (!first.thread || (first.thread != this_thread && is_ordered_by_barrier(first, false))) first = current;
  history.last_read = current;
}

void check_shared_write(SharedHistory& history, const SharedAccess& current, Access access, bool is_same_value,
                        u32 offset) {
  if (access != COMPARE_AND_SWAP) {
    check_shared_order(history.first_read, false, offset);
    check_shared_order(history.last_read, false, offset);
  }
  if (is_same_value && history.write_type == WRITE && !is_ordered_by_barrier(history.write, true)) {
    history.equal_write = current;  // the result is the same in either order
    return;
  }
  if (access == WRITE || history.write_type == WRITE) {
    check_shared_order(history.write, true, offset);
    if (!is_same_value) check_shared_order(history.equal_write, true, offset);
  }
  history = {.write = current, .write_type = access};
}

// In Triton, redundant threads repeat the store of a sum. A fused multiply-add may round it differently in each.
bool is_redundant_store(const SharedAccess& write) {
  return launch->kernel->has_redundant_accesses && write.thread && write.thread->block == this_thread->block &&
         write.site == this_thread->site;
}

void check_shared_races(Block& block, u32 offset, u32 size, Access access, const void* stored) {
  SharedHistory* histories = &block.histories[offset];
  SharedAccess current{this_thread, this_thread->block_syncs, this_thread->warp_syncs, this_thread->cluster_arrivals,
                       this_thread->site};
  bool is_same_value = stored && (!memcmp(stored, &block.shared[offset], size) || is_redundant_store(histories->write));
  for (u32 byte = 0; byte < size; byte++)
    access == READ ? check_shared_read(histories[byte], current, offset + byte)
                   : check_shared_write(histories[byte], current, access, is_same_value, offset + byte);
}

}  // namespace

Block& get_owning_block(u32 address) {
  u32 rank = address >> RANK_SHIFT;
  if (rank > this_thread->cluster_nctarank) ptx_report_fault("shared address %#x is outside the cluster", address);
  Block& block = rank ? this_thread->block->cluster->blocks[rank - 1] : *this_thread->block;
  if (&block != this_thread->block && !block.live_count)
    ptx_report_fault("it accesses the shared memory of cluster rank %u, which has exited", rank - 1);
  if (&block != this_thread->block && !this_thread->cluster_waits)
    ptx_report_fault("it accesses the shared memory of cluster rank %u before any cluster barrier", rank - 1);
  return block;
}

void check_shared_bounds(const Block& block, u32 address, u32 size) {
  u32 offset = address & OFFSET_MASK;
  u32 array_number = address % (1 << RANK_SHIFT) >> SHARED_ARRAY_SHIFT;
  if (!array_number || array_number > launch->kernel->shared_array_count) {
    u32 last_byte = address % (1 << RANK_SHIFT) + size - 1;
    if (last_byte >= block.shared_size)
      ptx_report_fault("shared byte %u is past the block's %u bytes of shared memory", last_byte, block.shared_size);
    return;
  }
  const SharedArray& array = launch->kernel->shared_arrays[array_number - 1];
  if (offset < array.offset || offset + size > array.offset + array.size)
    ptx_report_fault("an access at offset %d is outside its shared array of %u bytes", offset - array.offset,
                     array.size);
}

void record_async_store(Block& block, u32 offset, u32 size) {
  std::fill_n(&block.shared_shadows[offset], size, 0);
  if (!block.histories.empty())
    std::fill_n(&block.histories[offset], size, SharedHistory{.write = {&copy_engine}, .write_type = WRITE});
}

u8* ptx_shared(u32 address, u32 size, Access access, const void* stored) {
  Block& block = get_owning_block(address);
  u32 offset = address & OFFSET_MASK;
  check_aligned(offset, size);
  // The compiler merges adjacent reads into one vector load, which may extend past the array.
  check_shared_bounds(block, address, access == READ ? 1 : size);
  if (!block.histories.empty()) check_shared_races(block, offset, size, access, stored);
  if (launch->check_races && is_strong(access)) synchronise_on_word(&block.shared[offset], access);
  if (launch->collect_counts) count_shared_access(address, size, access);
  record_shadow_access(&block.shared_shadows[offset], size, access, "shared memory that is read before any write");
  return &block.shared[offset];
}

u32 ptx_check_own_block(u32 address) {
  if (address >> RANK_SHIFT && &get_owning_block(address) != this_thread->block)
    ptx_report_fault("shared address %#x is in another block, so the access needs .shared::cluster", address);
  return address;
}

u64 ptx_shared_to_generic(u32 address) { return SHARED_WINDOW + address; }
u32 ptx_generic_to_shared(u64 address) { return address - SHARED_WINDOW; }
bool ptx_is_shared(u64 address) { return address >> 32 == SHARED_WINDOW >> 32; }
