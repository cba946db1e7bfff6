// The interface between the driver and the engine. `LaunchRecord` in `launches.py` mirrors `Counts`.
#pragma once
#include <stdlib.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernel.h"

// A zero-initialised array. `calloc` commits the pages of a large one only when they are written.
struct FreeDeleter {
  void operator()(void* memory) const { free(memory); }
};
template <class Item>
using ZeroedArray = std::unique_ptr<Item[], FreeDeleter>;
template <class Item>
ZeroedArray<Item> allocate_zeroed(u64 count) {
  return ZeroedArray<Item>((Item*)calloc(count, sizeof(Item)));
}

// Locates the access history of one page of global memory. Each cell covers 1 << shift bytes.
struct Page {
  u32 first_cell : 28, shift : 3, is_allocated : 1;
};

// The running launch's accesses to one sector of global memory.
struct SectorUsage {
  u32 written_mask;  // a bit for each byte
  bool fetched;
};

struct Allocation {
  enum Type { DEVICE, PINNED, MANAGED, MODULE };
  u64 address, size;
  u8* host;
  int device;
  Type memory_type;
  std::vector<SectorUsage> sector_usage;  // allocated while a launch is counted
  u16* footprint;                         // the running launch's access masks; see overlap.cpp
  ZeroedArray<Page> pages;                // allocated while races are checked
};
extern std::map<u64, Allocation> allocations;
Allocation* find_allocation(u64 address);

// In each array, element 0 counts reads and element 1 counts writes.
struct Counts {
  u64 device, stream, blocks, threads, cluster, registers, stack_bytes, shared_bytes, blocks_per_sm;
  u64 instructions, warp_instructions, special_instructions, float64_instructions;
  u64 bytes[2], accesses[2], sectors[2], distinct_sectors[2], shared_wavefronts;
  u64 ideal_sectors[2], ideal_shared_wavefronts, gpu_fences, load_waits, overlaps;
  u64 uncoalesced_sectors, repeated_atomic_bytes, used_stack_bytes, tensor_multiply_adds;
};

struct Launch {
  const Kernel* kernel;
  u32 grid[3], block[3], cluster[3], dynamic_shared;
  bool cooperative, programmatic, reverse_order, collect_counts, check_races;
  std::vector<u8> parameters;
  Counts counts;
  std::string fault;  // empty if there was none
};

inline u64 get_volume(const u32 shape[3]) { return (u64)shape[0] * shape[1] * shape[2]; }

void execute_launch(Launch&);  // not reentrant: the caller holds the driver's lock

// overlap.cpp. No later launch overlaps the launches of a finished stream.
void finish_stream(u64 stream);
void finish_all_streams();
void remove_allocation(u64 address);

// Makes the next launch on the default stream follow one that wrote the allocation at `output_address`.
void assume_running_launch(u64 device, u64 output_address);
