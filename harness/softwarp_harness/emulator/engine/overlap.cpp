// Detects races between programmatic dependent launches. Launches run sequentially, so each records the bytes that it
// accessed, and the launches that may overlap it are checked against that footprint.
#include <optional>

#include "threads.h"

namespace {

constexpr size_t MAX_CHAIN_LENGTH = 16;

// `masks` is keyed by an allocation's address and size. Every 16 bytes have a read mask followed by a write mask.
struct Footprint {
  std::string kernel;
  std::map<std::pair<u64, u64>, ZeroedArray<u16>> masks;
  std::optional<u64> assumed_output;  // set for an assumed launch, which wrote there and may read anything
};
using Footprints = std::vector<std::shared_ptr<Footprint>>;

// The launches of a stream that may still be running before and after the next launch's `griddepcontrol.wait`.
struct RunningLaunches {
  Footprints before_wait, after_wait;
};

auto& streams = *new std::map<std::pair<u64, u64>, RunningLaunches>;  // never destroyed: Python uses it during exit
RunningLaunches predecessors;
std::shared_ptr<Footprint> footprint;
bool has_any_thread_waited, has_any_block_waited_first;

// The handles 0 and 1 both name the default stream.
std::pair<u64, u64> make_stream_key(u64 stream, u64 device) { return {std::max<u64>(stream, 1), device}; }

void check_predecessors(const Allocation& allocation, u64 mask_index, u16 byte_mask, Access access) {
  for (auto& other : this_thread->has_waited ? predecessors.after_wait : predecessors.before_wait) {
    bool was_written, was_read;
    if (other->assumed_output) {
      was_written = *other->assumed_output - allocation.address < allocation.size;
      was_read = true;
    } else {
      auto entry = other->masks.find({allocation.address, allocation.size});
      if (entry == other->masks.end()) continue;
      was_written = entry->second[mask_index + 1] & byte_mask;
      was_read = entry->second[mask_index] & byte_mask;
    }
    if (was_written || (access != READ && was_read))
      ptx_report_fault("a race with an earlier launch: it %s what %s %s, which may still run, since %s",
                       access == READ ? "reads" : "writes", other->kernel.c_str(),
                       was_written             ? "wrote"
                       : other->assumed_output ? "may read"
                                               : "read",
                       this_thread->has_waited ? "a launch between the two has no griddepcontrol.wait"
                                               : "this thread has not passed griddepcontrol.wait");
  }
}

}  // namespace

void begin_overlap() {
  predecessors = std::exchange(streams[make_stream_key(launch->counts.stream, launch->counts.device)], {});
  if (!launch->programmatic) predecessors = {};
  launch->counts.overlaps = !predecessors.before_wait.empty();
  footprint = std::make_shared<Footprint>(Footprint{.kernel = launch->kernel->demangled_name});
  has_any_thread_waited = has_any_block_waited_first = false;
}

void check_overlap(Allocation& allocation, u64 address, u32 size, Access access) {
  if (!allocation.footprint)
    allocation.footprint =
        (footprint->masks[{allocation.address, allocation.size}] = allocate_zeroed<u16>(2 * (allocation.size / 16 + 2)))
            .get();
  for (u64 end = address + size; address < end; address = (address | 15) + 1) {
    u64 mask_index = 2 * (address / 16 - allocation.address / 16);
    u16 byte_mask = ((1u << std::min<u64>(end - address, 16)) - 1) << address % 16;
    if (launch->counts.overlaps) check_predecessors(allocation, mask_index, byte_mask, access);
    allocation.footprint[mask_index + (access != READ)] |= byte_mask;
  }
}

// The next launch starts when every block has signalled or exited, so a block that waits before it signals delays it.
void record_block_finished(const Block& block) {
  has_any_thread_waited |= block.has_waited;
  has_any_block_waited_first |= block.has_waited && !block.has_signalled_early;
}

void end_overlap() {
  for (auto& [range, masks] : footprint->masks) allocations[range.first].footprint = nullptr;
  RunningLaunches next{.before_wait = has_any_block_waited_first ? predecessors.after_wait : predecessors.before_wait,
                       .after_wait = has_any_thread_waited ? predecessors.after_wait : predecessors.before_wait};
  next.before_wait.insert(next.before_wait.begin(), std::move(footprint));
  for (Footprints* chain : {&next.before_wait, &next.after_wait})
    chain->resize(std::min(chain->size(), MAX_CHAIN_LENGTH));
  if (launch->fault.empty()) streams[make_stream_key(launch->counts.stream, launch->counts.device)] = next;
  predecessors = {};
}

void finish_stream(u64 stream) {
  std::erase_if(streams, [&](auto& item) { return item.first == make_stream_key(stream, item.first.second); });
}

void finish_all_streams() { streams.clear(); }

void assume_running_launch(u64 device, u64 output_address) {
  auto assumed = std::make_shared<Footprint>(
      Footprint{.kernel = "the caller's previous kernel", .assumed_output = output_address});
  streams[make_stream_key(0, device)] = {.before_wait = {assumed}};
}

// Host memory keeps its masks, since a CPU tensor is registered anew for each launch.
void remove_allocation(u64 address) {
  const Allocation& allocation = allocations[address];
  if (allocation.memory_type != Allocation::PINNED)
    for (auto& [key, running] : streams)
      for (Footprints* chain : {&running.before_wait, &running.after_wait})
        for (auto& item : *chain) item->masks.erase({address, allocation.size});
  allocations.erase(address);
}

void ptx_launch_dependents() { this_thread->block->has_signalled_early |= !this_thread->has_waited; }

void ptx_wait_for_earlier_launch() {
  this_thread->load_waits += launch->programmatic && !this_thread->has_waited;
  this_thread->has_waited = this_thread->block->has_waited = true;
}
