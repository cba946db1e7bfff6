// The state of the running launch, which the engine's files share.
#pragma once
#include <setjmp.h>

#include <algorithm>
#include <utility>

#include "launch.h"

constexpr u64 STACK_BYTES = 256 << 10;
constexpr u32 RANK_SHIFT = 24;  // the top byte of a shared address is 1 + a block's rank, or 0 for this block
constexpr u32 OFFSET_MASK = (1 << SHARED_ARRAY_SHIFT) - 1;
constexpr u32 UNWRITTEN = 1u << 31;  // the shadow of a byte that has not been written

struct Thread;
struct Cluster;

struct Warp {
  Thread* lanes[32];
  u32 waiting, exited;  // lane masks
};

// An access to shared memory: its thread, and the number of barriers of each scope that the thread had passed.
struct SharedAccess {
  Thread* thread;
  u32 block_syncs, warp_syncs, cluster_arrivals, site;
};

struct SharedHistory {
  SharedAccess write;
  SharedAccess equal_write;  // another thread's store of the same value
  SharedAccess first_read, last_read;
  Access write_type;
};

// An access to global memory. A `time` of 0 means that there was none.
struct GlobalAccess {
  enum Semantics : u32 { WEAK, VOLATILE, STRONG, SWAP };
  u32 block, time;
  u32 thread : 10, site : 20;
  Semantics semantics : 2;
};

// A thread happens after its warp's, block's and cluster's accesses before these times, and releases up to `acquired`.
struct VectorClock {
  u32 warp, block, cluster, acquired;

  // Merges the cluster-scope and GPU-scope times of another thread in the same cluster.
  void join(const VectorClock& other) {
    cluster = std::max(cluster, other.cluster);
    acquired = std::max(acquired, other.acquired);
  }
};

struct Fence {
  VectorClock clock;
  u32 time;
  bool released;
};

struct Barrier {
  std::vector<Thread*> waiting;
  u32 expected_count, vote_count;
};

// Data that is written to shared memory when a thread observes that `phase` of the mbarrier is complete.
struct PendingStore {
  u32 offset;
  u64 phase;
  std::vector<u8> data;
};

// The first `copy_count` copies of `thread` finish when any thread observes that `phase` of the mbarrier is complete.
struct CopyArrival {
  Thread* thread;
  u32 copy_count;
  u64 phase;
};

struct MBarrier {
  s32 count, pending, bytes;
  u64 phase;
  std::vector<PendingStore> pending_stores;
  std::vector<CopyArrival> copy_arrivals;
  VectorClock clock;  // merged from the threads that have arrived
};

struct Block {
  Cluster* cluster;
  u32 index, live_count, shared_size;  // blocks are indexed cluster by cluster
  bool has_waited;                     // a thread has passed griddepcontrol.wait
  bool has_signalled_early;            // a thread ran griddepcontrol.launch_dependents before its wait
  std::vector<u8> shared;
  std::vector<u32> shared_shadows;
  std::vector<SharedHistory> histories;  // one per shared byte; empty if races are not checked
  std::map<u32, MBarrier> mbarriers;
  Warp warps[32];
  Barrier barriers[16];
};

struct Cluster {
  Block* blocks;
  u32 live_count, arrived_count, phase;
  VectorClock arrival_clock;    // merged from the releasing arrivals so far
  VectorClock completed_clock;  // its value when the last phase completed
  std::vector<Thread*> waiting;
};

struct PendingCopy {
  u32 destination, size, source_size, group, index;
  u8* source;
};

// A local array covers bytes [begin, end) of the frame that starts at `frame_start` in `local_bytes`.
struct LocalArray {
  u32 frame_start, begin, end;
};

struct Thread : Registers {
  jmp_buf context;
  jmp_buf restart_context;  // from which each launch restarts the fiber
  u8* stack;
  Block* block;
  Warp* warp;
  u32 index;  // within its block
  bool exited, has_waited, has_fenced;
  VectorClock clock;
  Fence gpu_fence, cluster_fence;  // the latest fence of GPU scope, and of block or cluster scope

  // The warp collective or barrier at which the thread waits.
  Collective collective;
  u32 mask, source_lane, result, aligned_site;
  u64 value;
  u32 value_shadow;
  MatrixOperands* matrix_operands;

  // The shadows of the latest access, or null for global memory, which has none.
  u32* accessed_shadows;
  const char* unwritten_description;

  std::vector<LocalArray> local_arrays;
  std::vector<u8> local_bytes;
  std::vector<u32> local_shadows;

  u32 block_syncs, warp_syncs, cluster_arrivals, cluster_waits;
  u32 releases[2];  // the latest two cluster arrivals that released its writes
  u32 copy_groups, copy_count;
  u32 tracked_copy_count;  // `copy_count` at its latest cp.async.mbarrier.arrive
  std::vector<PendingCopy> copies;
  std::vector<u32> site_executions;  // executions of each site; lanes with equal counts form one warp request
};

extern Launch* launch;
extern Thread* this_thread;
extern u32 logical_time;

inline bool is_strong(Access access) { return access >= ATOMIC || this_thread->order != Order::WEAK; }

// A store makes its bytes defined, unless `ptx_write_shadow` follows it.
inline void record_shadow_access(u32* shadows, u32 size, Access access, const char* unwritten_description) {
  if (access == WRITE) std::fill_n(shadows, size, 0);
  this_thread->accessed_shadows = shadows;
  this_thread->unwritten_description = unwritten_description;
}

// threads.cpp
void suspend_thread();
void resume_thread(Thread*);
void record_progress();
std::string describe_thread(u32 block, u32 thread, u32 site);

// collectives.cpp
void leave_collectives();
bool release_converged_lanes();

// grid_barrier.cpp
void reset_grid_barrier();

// global_memory.cpp
void check_aligned(u64 address, u32 size);
u8* access_global_range(u64 address, u32 size, Access);
void clear_recent_allocations();

// global_races.cpp
void check_global_races(Allocation&, u64 address, u32 size, Access, const void* stored);
void add_history_bytes(u64 bytes);
void clear_history();

// local_memory.cpp
bool is_local(u64 address);
bool is_parameter(u64 address, u32 size);

// shadows.cpp
u32 get_origin_shadow(const char* description, u32 site);
void clear_origins();

// ordering.cpp
bool happens_before_current(const GlobalAccess&);
void synchronise_on_word(const u8* word, Access);
void clear_releases();

// overlap.cpp
void begin_overlap();
void check_overlap(Allocation&, u64 address, u32 size, Access);
void record_block_finished(const Block&);
void end_overlap();

// shared_memory.cpp
Block& get_owning_block(u32 address);
void check_shared_bounds(const Block&, u32 address, u32 size);
void record_async_store(Block&, u32 offset, u32 size);

// counters.cpp
void count_global_access(u64 address, u32 size, Access);
void count_copy(u64 address, u32 size, Access);
void count_distinct_sectors(Allocation&, u64 address, u32 size, Access);
void count_shared_access(u32 address, u32 size, Access);
void count_instructions(Thread* const* threads, u64 thread_count);
void begin_counting();
void finish_counting();
