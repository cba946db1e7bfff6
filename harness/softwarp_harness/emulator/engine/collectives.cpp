// Warp collectives, block barriers and cluster barriers. None of them waits for a thread that has exited.
#include <algorithm>

#include "threads.h"

namespace {

// A shuffle from an inactive lane returns FLT_MAX, since `max` would discard a NaN.
constexpr u32 INACTIVE_LANE_VALUE = 0x7f7fffff;

std::vector<Thread*> activemask_waiters;  // threads suspended at `activemask`

u32 apply_reduction(Collective collective, u32 a, u32 b) {
  switch (collective) {
    case SUM: return a + b;
    case MIN_S: return std::min<s32>(a, b);
    case MAX_S: return std::max<s32>(a, b);
    case MIN_U: return std::min(a, b);
    case MAX_U: return std::max(a, b);
    case AND: return a & b;
    case XOR: return a ^ b;
    default: return a | b;
  }
}

Thread* get_first_lane(const Warp& warp, u32 mask) { return warp.lanes[__builtin_ctz(mask)]; }

u32 find_matching_lanes(const Warp& warp, u32 member_mask, u64 value) {
  u32 lanes = 0;
  for (u32 remaining = member_mask; remaining; remaining &= remaining - 1)
    if (get_first_lane(warp, remaining)->value == value) lanes |= remaining & -remaining;
  return lanes;
}

void synchronise_lanes(Warp& warp, u32 member_mask) {
  VectorClock merged{};
  logical_time++;
  for (u32 remaining = member_mask; remaining; remaining &= remaining - 1)
    merged.join(get_first_lane(warp, remaining)->clock);
  for (u32 remaining = member_mask; remaining; remaining &= remaining - 1) {
    get_first_lane(warp, remaining)->clock.join(merged);
    get_first_lane(warp, remaining)->clock.warp = logical_time;
  }
}

void complete_shuffle(Thread& lane, u32 member_mask) {
  if (member_mask >> lane.source_lane & 1) {
    const Thread& source = *lane.warp->lanes[lane.source_lane];
    lane.result = source.value;
    lane.shadows[0] = source.value_shadow;
  } else {
    lane.result = INACTIVE_LANE_VALUE;
    lane.shadows[0] = get_origin_shadow("a shuffle from a lane that is inactive or outside the mask", lane.site);
  }
}

void finish_warp_collective(Warp& warp, u32 mask) {
  u32 member_mask = mask & ~warp.exited;
  if (!member_mask || (warp.waiting & member_mask) != member_mask) return;
  Thread* first = get_first_lane(warp, member_mask);
  u32 total = first->value;
  u32 total_shadow = first->value_shadow;
  for (u32 remaining = member_mask & (member_mask - 1); remaining; remaining &= remaining - 1) {
    Thread* lane = get_first_lane(warp, remaining);
    if (lane->mask != first->mask || lane->collective != first->collective) return;
    total = apply_reduction(lane->collective, total, lane->value);
    total_shadow |= lane->value_shadow;
  }
  warp.waiting &= ~member_mask;
  if (first->collective == SYNC) synchronise_lanes(warp, member_mask);
  for (u32 remaining = member_mask; remaining; remaining &= remaining - 1) {
    Thread* lane = get_first_lane(warp, remaining);
    lane->result = total;
    lane->shadows[0] = total_shadow;
    if (lane->collective == SHUFFLE) complete_shuffle(*lane, member_mask);
    if (lane->collective == MATCH) lane->result = find_matching_lanes(warp, member_mask, lane->value);
    lane->warp_syncs += lane->collective == SYNC;  // other collectives do not order memory
    resume_thread(lane);
  }
}

void finish_barrier(Block& block, Barrier& barrier) {
  if (barrier.waiting.empty() ||
      barrier.waiting.size() < (barrier.expected_count ? barrier.expected_count : block.live_count))
    return;
  VectorClock merged{};
  logical_time++;
  for (Thread* thread : barrier.waiting) merged.join(thread->clock);
  for (Thread* thread : barrier.waiting) {
    thread->clock.join(merged);
    thread->clock.block = logical_time;
    thread->result = barrier.vote_count;
    thread->block_syncs++;
    resume_thread(thread);
  }
  barrier.waiting.clear();
  barrier.vote_count = 0;
}

void finish_cluster_phase(Cluster& cluster) {
  if (!cluster.arrived_count || cluster.arrived_count < cluster.live_count) return;
  cluster.arrived_count = 0;
  cluster.phase++;
  cluster.completed_clock = cluster.arrival_clock;
  for (Thread* thread : cluster.waiting) resume_thread(thread);
  cluster.waiting.clear();
}

}  // namespace

void leave_collectives() {
  Warp& warp = *this_thread->warp;
  warp.exited |= 1u << this_thread->laneid;
  for (u32 remaining = warp.waiting; remaining; remaining &= remaining - 1)
    finish_warp_collective(warp, get_first_lane(warp, remaining)->mask);

  Block& block = *this_thread->block;
  block.live_count--;
  for (Barrier& barrier : block.barriers) finish_barrier(block, barrier);

  Cluster& cluster = *block.cluster;
  if (this_thread->cluster_arrivals > cluster.phase) cluster.arrived_count--;
  cluster.live_count--;
  finish_cluster_phase(cluster);
}

// Runs when no thread is ready, so each mask has every lane that can reach the instruction. A GPU may return fewer.
bool release_converged_lanes() {
  if (activemask_waiters.empty()) return false;
  std::map<std::pair<Warp*, u32>, u32> masks;
  for (Thread* lane : activemask_waiters) masks[{lane->warp, lane->site}] |= 1u << lane->laneid;
  for (Thread* lane : activemask_waiters) {
    lane->result = masks[{lane->warp, lane->site}];
    resume_thread(lane);
  }
  activemask_waiters.clear();
  return true;
}

u32 ptx_activemask() {
  activemask_waiters.push_back(this_thread);
  suspend_thread();
  return this_thread->result;
}

u32 ptx_run_collective(Collective collective, u32 mask, u64 value, u32 source_lane) {
  if (!(mask >> this_thread->laneid & 1))
    ptx_report_fault("lane %u is not in its own member mask %#x", this_thread->laneid, mask);
  this_thread->collective = collective;
  this_thread->mask = mask;
  this_thread->value = value;
  this_thread->value_shadow = this_thread->shadows[0];
  this_thread->source_lane = source_lane;
  this_thread->warp->waiting |= 1u << this_thread->laneid;
  finish_warp_collective(*this_thread->warp, mask);
  suspend_thread();
  return this_thread->result;
}

u32 ptx_barrier(u32 id, u32 thread_count, bool vote, bool aligned) {
  Barrier& barrier = this_thread->block->barriers[id & 15];
  this_thread->aligned_site = aligned ? this_thread->site : 0;
  auto same_warp_waiter = std::find_if(barrier.waiting.rbegin(), barrier.waiting.rend(),
                                       [](Thread* other) { return other->warp == this_thread->warp; });
  if (same_warp_waiter != barrier.waiting.rend() && (*same_warp_waiter)->aligned_site != this_thread->aligned_site)
    ptx_report_fault("lanes of warp %u wait at different barrier instructions", this_thread->warpid);
  barrier.expected_count = thread_count;
  barrier.vote_count += vote;
  barrier.waiting.push_back(this_thread);
  finish_barrier(*this_thread->block, barrier);
  suspend_thread();
  return this_thread->result;
}

void ptx_cluster_arrive(bool release) {
  if (this_thread->cluster_arrivals++ != this_thread->cluster_waits)
    ptx_report_fault("barrier.cluster.arrive runs twice with no barrier.cluster.wait in between");
  if (release || this_thread->has_fenced) {
    this_thread->releases[1] = this_thread->releases[0];
    this_thread->releases[0] = this_thread->cluster_arrivals;
    this_thread->block->cluster->arrival_clock.join(
        {.cluster = ++logical_time, .acquired = this_thread->clock.acquired});
  }
  this_thread->has_fenced = false;
  this_thread->block->cluster->arrived_count++;
  finish_cluster_phase(*this_thread->block->cluster);
}

void ptx_cluster_wait() {
  Cluster& cluster = *this_thread->block->cluster;
  if (this_thread->cluster_arrivals == this_thread->cluster_waits)
    ptx_report_fault("barrier.cluster.wait runs with no preceding barrier.cluster.arrive");
  if (cluster.phase < this_thread->cluster_arrivals) {
    cluster.waiting.push_back(this_thread);
    suspend_thread();
  }
  this_thread->cluster_waits++;
  this_thread->clock.join(cluster.completed_clock);
}
