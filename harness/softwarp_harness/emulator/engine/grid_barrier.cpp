// The barrier of all blocks in a cooperative launch.
#include "threads.h"

namespace {

// The CUDA C headers implement the barrier themselves, with atomics on the second word of this driver allocation.
u32 grid_workspace[2];
std::vector<Thread*> waiting_leaders;  // thread 0 of each block that has arrived

}  // namespace

void reset_grid_barrier() {
  waiting_leaders.clear();
  if (!launch->cooperative) return;
  u64 address = (u64)grid_workspace;
  grid_workspace[1] = 0;
  allocations.try_emplace(address, Allocation{.address = address,
                                              .size = sizeof grid_workspace,
                                              .host = (u8*)address,
                                              .memory_type = Allocation::MODULE});
}

u64 ptx_get_grid_workspace() { return launch->cooperative ? (u64)grid_workspace : 0; }

// As on a GPU, thread 0 arrives for its block, so the barrier deadlocks if that thread has exited.
void ptx_synchronise_grid() {
  if (!launch->cooperative) ptx_report_fault("a grid barrier needs a cooperative launch");
  ptx_barrier(0, 0, false, false);
  if (!this_thread->index) {
    this_thread->gpu_fences++;
    ptx_fence(GPU);
    if (launch->check_races) synchronise_on_word((u8*)grid_workspace, WRITE);
    waiting_leaders.push_back(this_thread);
    if (waiting_leaders.size() == get_volume(launch->grid)) {
      for (Thread* leader : std::exchange(waiting_leaders, {})) {
        leader->clock.join({.acquired = logical_time});
        resume_thread(leader);
      }
    }
    suspend_thread();
  }
  ptx_barrier(0, 0, false, false);
}
