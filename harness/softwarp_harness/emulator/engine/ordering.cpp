// The happens-before relation for global memory. Threads run sequentially, so one logical clock timestamps all
// accesses. Where that clock is too coarse, accesses count as ordered: there may be false negatives, but no false
// positives.
#include <unordered_map>

#include "threads.h"

u32 logical_time;

namespace {

// A thread's clock at a fence, and the time at which a later atomic or volatile write released it at GPU scope.
struct Release {
  VectorClock clock;
  u32 block, thread, fence_time, release_time;
};

// The ordering that a thread acquires when it reads a word with an atomic or volatile access.
struct SyncState {
  u32 release_time;
  u32 cluster;  // of the latest write that followed a fence of block or cluster scope
  VectorClock cluster_clock;
};

std::unordered_map<u32, std::vector<Release>> releases;  // indexed by cluster, oldest first
std::unordered_map<const u8*, SyncState> sync_states;

u32 get_cluster_index(u32 block) { return block / this_thread->cluster_nctarank; }

bool is_ordered_by_clock(const VectorClock& clock, u32 block, u32 thread, const GlobalAccess& earlier) {
  if (earlier.block != block)
    return earlier.time < clock.cluster && get_cluster_index(earlier.block) == get_cluster_index(block);
  return earlier.time < std::max({clock.cluster, clock.block, earlier.thread / 32 == thread / 32 ? clock.warp : 0});
}

bool was_released(const GlobalAccess& earlier) {
  auto entry = releases.find(get_cluster_index(earlier.block));
  if (entry == releases.end()) return false;
  for (auto release = entry->second.rbegin(); release != entry->second.rend() && release->release_time > earlier.time;
       release++) {
    bool is_own_access =
        release->block == earlier.block && release->thread == earlier.thread && earlier.time < release->fence_time;
    if (release->release_time <= this_thread->clock.acquired &&
        (is_own_access || is_ordered_by_clock(release->clock, release->block, release->thread, earlier)))
      return true;
  }
  return false;
}

void record_release(const u8* word) {
  SyncState& state = sync_states[word];
  u32 block = this_thread->block->index;
  if (this_thread->gpu_fence.time) {
    state.release_time = ++logical_time;
    if (!std::exchange(this_thread->gpu_fence.released, true)) {
      releases[get_cluster_index(block)].push_back(
          {this_thread->gpu_fence.clock, block, this_thread->index, this_thread->gpu_fence.time, logical_time});
      add_history_bytes(4 * sizeof(Release));  // includes the overhead of the containers
    }
  }
  if (this_thread->cluster_fence.time) {
    if (std::exchange(state.cluster, get_cluster_index(block)) != get_cluster_index(block)) state.cluster_clock = {};
    state.cluster_clock.join(
        {.cluster = this_thread->cluster_fence.time, .acquired = this_thread->cluster_fence.clock.acquired});
  }
}

}  // namespace

bool happens_before_current(const GlobalAccess& earlier) {
  if (!earlier.time || (earlier.block == this_thread->block->index && earlier.thread == this_thread->index))
    return true;
  return is_ordered_by_clock(this_thread->clock, this_thread->block->index, this_thread->index, earlier) ||
         (earlier.time < this_thread->clock.acquired && was_released(earlier));
}

// The reader needs no fence of its own, since NVIDIA's threadFenceReduction sample has none.
void synchronise_on_word(const u8* word, Access access) {
  if (auto entry = sync_states.find(word); access != WRITE && entry != sync_states.end()) {
    this_thread->clock.join({.acquired = entry->second.release_time});
    if (entry->second.cluster == get_cluster_index(this_thread->block->index))
      this_thread->clock.join(entry->second.cluster_clock);
  }
  if (access == READ || !(this_thread->gpu_fence.time || this_thread->cluster_fence.time)) return;
  if (!sync_states.contains(word)) add_history_bytes(3 * sizeof(SyncState));
  record_release(word);
}

void clear_releases() {
  releases = {};
  sync_states = {};
}

void ptx_fence(FenceScope scope) {
  (scope == GPU ? this_thread->gpu_fence : this_thread->cluster_fence) = {.clock = this_thread->clock,
                                                                          .time = ++logical_time};
  this_thread->has_fenced |= scope != BLOCK;
}
