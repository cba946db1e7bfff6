// The scheduler. It runs a launch one cluster at a time, and each CUDA thread as a fiber that runs until it blocks.
#include "threads.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include <deque>

Registers* ptx_thread;
Launch* launch;
Thread* this_thread;

namespace {

constexpr u64 MAX_IDLE_POLLS = 50'000'000;

std::vector<Thread*> thread_pool;
std::deque<Thread*> ready_queue;
jmp_buf scheduler_context;
u64 live_thread_count, idle_poll_count;

void run_fiber() {
  if (!_setjmp(this_thread->restart_context)) _longjmp(scheduler_context, 1);
  launch->kernel->body(launch->parameters.data());
  ptx_exit();
}

// Only the first entry to a fiber uses `setcontext`, which makes a system call. `_longjmp` makes none.
bool grow_thread_pool(size_t size) {
  while (thread_pool.size() < size) {
    void* stack = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) return false;
    this_thread = new Thread();
    this_thread->stack = (u8*)stack;
    thread_pool.push_back(this_thread);
    size_t stack_offset = thread_pool.size() % 64 * 192;  // so that the stacks map to different cache sets
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {this_thread->stack, 0, STACK_BYTES - stack_offset};
    makecontext(&start, run_fiber, 0);
    if (!_setjmp(scheduler_context)) setcontext(&start);
  }
  return true;
}

void unravel_index(u64 index, const u32 shape[3], u32 coordinates[3]) {
  for (int axis = 0; axis < 3; axis++) {
    coordinates[axis] = index % shape[axis];
    index /= shape[axis];
  }
}

void start_thread(Thread& thread, u32 index, Block& block, const Registers& registers) {
  (Registers&)thread = registers;
  unravel_index(index, launch->block, thread.tid);
  thread.laneid = index % 32;
  thread.warpid = index / 32;
  thread.block = &block;
  thread.warp = &block.warps[thread.warpid];
  thread.warp->lanes[thread.laneid] = &thread;
  thread.warp->exited &= ~(1u << thread.laneid);
  thread.index = index;
  thread.exited = thread.has_waited = thread.has_fenced = false;
  thread.clock = {};
  thread.gpu_fence = thread.cluster_fence = {};
  thread.block_syncs = thread.warp_syncs = thread.cluster_arrivals = thread.cluster_waits = 0;
  thread.releases[0] = thread.releases[1] = thread.copy_groups = thread.copy_count = thread.tracked_copy_count = 0;
  thread.copies.clear();
  thread.local_arrays.clear();
  thread.local_bytes.clear();
  thread.local_shadows.clear();
  if (launch->collect_counts) thread.site_executions.assign(launch->kernel->site_count, 0);
  memcpy(thread.context, thread.restart_context, sizeof(jmp_buf));
  launch->reverse_order ? ready_queue.push_front(&thread) : ready_queue.push_back(&thread);
}

void start_block(Block& block, const Registers& registers, Thread** threads) {
  const Kernel& kernel = *launch->kernel;
  block.live_count = get_volume(launch->block);
  block.shared_size =
      launch->dynamic_shared ? kernel.dynamic_shared_offset + launch->dynamic_shared : kernel.static_shared;
  u32 padded_size = block.shared_size + 16;  // a vector read may start inside and end outside
  block.shared.assign(padded_size, 0xff);
  block.shared_shadows.assign(padded_size, UNWRITTEN);
  block.histories.assign(kernel.checks_shared_races ? padded_size : 0, {});
  block.mbarriers.clear();
  block.has_waited = block.has_signalled_early = false;
  for (Warp& warp : block.warps) {
    warp.waiting = 0;
    warp.exited = ~0u;
  }
  for (u32 index = 0; index < block.live_count; index++) start_thread(*threads[index], index, block, registers);
}

void set_block_indices(Registers& registers, u32 rank) {
  registers.cluster_ctarank = rank;
  unravel_index(rank, launch->cluster, registers.cluster_ctaid);
  for (int axis = 0; axis < 3; axis++)
    registers.ctaid[axis] = registers.clusterid[axis] * launch->cluster[axis] + registers.cluster_ctaid[axis];
}

void start_cluster(Cluster& cluster, u64 index, Registers registers, Thread** threads) {
  unravel_index(index, registers.nclusterid, registers.clusterid);
  for (u32 rank = 0; rank < registers.cluster_nctarank; rank++) {
    set_block_indices(registers, rank);
    cluster.blocks[rank].cluster = &cluster;
    cluster.blocks[rank].index = index * registers.cluster_nctarank + rank;
    start_block(cluster.blocks[rank], registers, threads + rank * get_volume(launch->block));
  }
}

// A thread that suspends, exits or faults jumps back to the `_setjmp` in this function.
void run_ready_threads() {
  _setjmp(scheduler_context);
  if (!launch->fault.empty() || (ready_queue.empty() && !release_converged_lanes())) return;
  ptx_thread = this_thread = ready_queue.front();
  ready_queue.pop_front();
  _longjmp(this_thread->context, 1);
}

void set_fault(const std::string& message) {
  launch->fault = std::string(launch->kernel->demangled_name) + ", " +
                  describe_thread(this_thread->block->index, this_thread->index, this_thread->site) + ": " + message;
}

void report_deadlock() {
  for (Thread** thread = thread_pool.data(); (this_thread = *thread)->exited;) thread++;
  set_fault("deadlock: " + std::to_string(live_thread_count) +
            " threads wait at a barrier or shuffle that the other threads never reach");
}

Registers make_launch_registers() {
  Registers registers{};
  for (int axis = 0; axis < 3; axis++) {
    registers.ntid[axis] = launch->block[axis];
    registers.nctaid[axis] = launch->grid[axis];
    registers.cluster_nctaid[axis] = launch->cluster[axis];
    registers.nclusterid[axis] = launch->grid[axis] / launch->cluster[axis];
  }
  registers.cluster_nctarank = get_volume(launch->cluster);
  registers.dynamic_smem_size = launch->dynamic_shared;
  return registers;
}

std::string format_coordinates(const u32 index[3], const u32 shape[3]) {
  if (shape[1] == 1 && shape[2] == 1) return std::to_string(index[0]);
  return "(" + std::to_string(index[0]) + ", " + std::to_string(index[1]) + ", " + std::to_string(index[2]) + ")";
}

}  // namespace

void execute_launch(Launch& new_launch) {
  launch = &new_launch;
  clear_recent_allocations();
  clear_origins();
  reset_grid_barrier();
  launch->kernel->assign_shared_addresses();
  logical_time = 1;
  begin_overlap();
  begin_counting();

  Registers registers = make_launch_registers();
  u64 cluster_count = get_volume(registers.nclusterid);
  u64 resident_cluster_count = launch->cooperative ? cluster_count : 1;
  u64 cluster_size = registers.cluster_nctarank;
  u32 threads_per_cluster = cluster_size * get_volume(launch->block);
  if (!grow_thread_pool(resident_cluster_count * threads_per_cluster))
    launch->fault = "the host cannot allocate stacks for " +
                    std::to_string(resident_cluster_count * threads_per_cluster) + " resident threads";
  std::vector<Block> blocks(resident_cluster_count * cluster_size);
  std::vector<Cluster> clusters(resident_cluster_count);

  for (u64 first_cluster = 0; first_cluster < cluster_count && launch->fault.empty();
       first_cluster += resident_cluster_count) {
    for (u64 resident_index = 0; resident_index < resident_cluster_count; resident_index++) {
      u64 index =
          launch->reverse_order ? cluster_count - 1 - first_cluster - resident_index : first_cluster + resident_index;
      clusters[resident_index] = {.blocks = &blocks[resident_index * cluster_size], .live_count = threads_per_cluster};
      start_cluster(clusters[resident_index], index, registers, &thread_pool[resident_index * threads_per_cluster]);
    }
    live_thread_count = resident_cluster_count * threads_per_cluster;
    run_ready_threads();
    if (live_thread_count && launch->fault.empty()) report_deadlock();
    for (const Block& block : blocks) record_block_finished(block);
    if (launch->collect_counts) count_instructions(thread_pool.data(), resident_cluster_count * threads_per_cluster);
  }
  release_converged_lanes();  // a fault may leave lanes suspended
  ready_queue.clear();
  finish_counting();
  clear_history();
  end_overlap();
}

void suspend_thread() {
  if (!_setjmp(this_thread->context)) _longjmp(scheduler_context, 1);
}

void resume_thread(Thread* thread) {
  ready_queue.push_back(thread);
  record_progress();
}

void record_progress() { idle_poll_count = 0; }

std::string describe_thread(u32 block, u32 thread, u32 site) {
  Registers registers = make_launch_registers();
  unravel_index(block / registers.cluster_nctarank, registers.nclusterid, registers.clusterid);
  set_block_indices(registers, block % registers.cluster_nctarank);
  unravel_index(thread, launch->block, registers.tid);
  std::string source_line = launch->kernel->source_lines[site];
  return "block " + format_coordinates(registers.ctaid, launch->grid) + ", thread " +
         format_coordinates(registers.tid, launch->block) + (source_line.empty() ? "" : ", at " + source_line);
}

void ptx_report_fault(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  set_fault(message);
  _longjmp(scheduler_context, 1);
}

void ptx_exit() {
  this_thread->exited = true;
  leave_collectives();
  live_thread_count--;
  record_progress();
  _longjmp(scheduler_context, 1);
}

void ptx_yield() {
  if (++idle_poll_count > MAX_IDLE_POLLS) {
    record_progress();
    ptx_report_fault("it spins on memory that no resident thread changes: %s",
                     launch->cooperative ? "a block may have missed a grid barrier"
                                         : "blocks wait for each other only in a cooperative launch");
  }
  ready_queue.push_back(this_thread);
  suspend_thread();
}

u64 ptx_clock() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}
