// Counts the memory traffic and instructions of a launch. Lanes run sequentially, so each warp request is
// reconstructed from the warp, the site and the number of times that the lane has executed that site.
#include <algorithm>
#include <utility>

#include "threads.h"

namespace {

// An open-addressing hash table of counters. It is cleared after every cluster, so `clear` takes constant time.
class CounterTable {
  struct Entry {
    u64 key;
    u32 count, generation;
  };
  std::vector<Entry> entries{1 << 10};
  u32 generation = 1;
  size_t entry_count = 0;

  void double_capacity() {
    std::vector<Entry> old_entries = std::exchange(entries, std::vector<Entry>(2 * entries.size()));
    entry_count = 0;
    for (Entry& entry : old_entries)
      if (entry.generation == generation) (*this)[entry.key] = entry.count;
  }

 public:
  u32& operator[](u64 key) {
    if (2 * entry_count > entries.size()) double_capacity();
    size_t index_mask = entries.size() - 1;
    size_t index = key >> 32 & index_mask;
    while (entries[index].generation == generation && entries[index].key != key) index = (index + 1) & index_mask;
    if (entries[index].generation != generation) {
      entries[index] = {key, 0, generation};
      entry_count++;
    }
    return entries[index].count;
  }

  bool insert_key(u64 key) { return !(*this)[key]++; }

  void clear() {
    generation++;
    entry_count = 0;
  }
};

enum KeyType { SECTOR, SECTOR_COUNT, ADDRESS, WORD, BANK, WAVEFRONTS, BYTES };

// The largest request of one load instruction, and the maximum `load_waits` of a thread on first reaching it.
struct LoadSite {
  u32 bytes, waits;
};

CounterTable request_counters;
std::vector<LoadSite> load_sites;
std::vector<Allocation*> accessed_allocations;

u64 hash_combine(u64 key, u64 value) { return (key ^ key >> 29 ^ value) * 0x9e3779b97f4a7c15; }
u64 make_key(u64 request, KeyType type, u64 value) { return hash_combine(hash_combine(request, type), value); }
u64 get_next_request_id() {
  return hash_combine(hash_combine(hash_combine(0, (u64)this_thread->warp), this_thread->site),
                      this_thread->site_executions[this_thread->site]++);
}

void record_load(u32 request_bytes) {
  LoadSite& site = load_sites[this_thread->site];
  site.bytes = std::max(site.bytes, request_bytes);
  if (this_thread->site_executions[this_thread->site] == 1) site.waits = std::max(site.waits, this_thread->load_waits);
}

// A bulk load is one whose largest request is more than half the size of the launch's largest.
u32 count_waits_before_bulk_loads() {
  u32 max_request_bytes = 0;
  for (LoadSite& site : load_sites) max_request_bytes = std::max(max_request_bytes, site.bytes);
  u32 waits = max_request_bytes ? UINT32_MAX : 0;
  for (LoadSite& site : load_sites)
    if (2 * site.bytes > max_request_bytes) waits = std::min(waits, site.waits);
  return waits;
}

// Returns the sectors of a request beyond the minimum for `byte_count`, or 0 if misalignment can explain them.
u64 count_uncoalesced_sectors(u32 sector_count, u32 byte_count) {
  u32 min_sector_count = (byte_count + 31) / 32;
  bool is_uncoalesced = sector_count > min_sector_count + 1 && 2 * sector_count > 3 * min_sector_count;
  return is_uncoalesced ? sector_count - min_sector_count : 0;
}

}  // namespace

void count_global_access(u64 address, u32 size, Access access) {
  Counts& counts = launch->counts;
  bool is_write = access != READ;
  u64 request = get_next_request_id();
  counts.accesses[is_write]++;
  bool is_new_sector = request_counters.insert_key(make_key(request, SECTOR, address / 32));
  counts.sectors[is_write] += is_new_sector;
  if (!is_write && !request_counters.insert_key(make_key(request, ADDRESS, address)))
    return;  // a broadcast counts once
  counts.bytes[is_write] += size;
  u32 request_bytes = request_counters[make_key(request, BYTES, 0)] += size;
  counts.ideal_sectors[is_write] += (request_bytes + 31) / 32 - (request_bytes - size + 31) / 32;
  if (!is_write) record_load(request_bytes);
  if (access >= ATOMIC) return;  // the data determines its address, as in a histogram
  u32 sector_count = request_counters[make_key(request, SECTOR_COUNT, 0)] += is_new_sector;
  counts.uncoalesced_sectors += count_uncoalesced_sectors(sector_count, request_bytes);
  counts.uncoalesced_sectors -= count_uncoalesced_sectors(sector_count - is_new_sector, request_bytes - size);
}

void count_copy(u64 address, u32 size, Access access) {
  Counts& counts = launch->counts;
  bool is_write = access != READ;
  counts.bytes[is_write] += size;
  counts.sectors[is_write] += (address + size + 31) / 32 - address / 32;
  counts.ideal_sectors[is_write] += (size + 31) / 32;
  if (is_write) return;
  this_thread->site_executions[this_thread->site]++;
  record_load(size);
}

// A read of bytes that the launch has written fetches no sector, since it can hit in the cache.
void count_distinct_sectors(Allocation& allocation, u64 address, u32 size, Access access) {
  if (allocation.sector_usage.empty()) {
    allocation.sector_usage.resize(allocation.size / 32 + 2);
    accessed_allocations.push_back(&allocation);
  }
  Counts& counts = launch->counts;
  for (u64 sector = address / 32; sector <= (address + size - 1) / 32; sector++) {
    SectorUsage& usage = allocation.sector_usage[sector - allocation.address / 32];
    u64 begin = std::max(address, 32 * sector) - 32 * sector;
    u64 end = std::min(address + size - 32 * sector, u64{32});
    u32 byte_mask = (1ull << end) - (1ull << begin);
    bool is_written = (usage.written_mask & byte_mask) == byte_mask;
    if (access != READ) {
      counts.distinct_sectors[1] += !usage.written_mask;
      if (access >= ATOMIC && is_written) counts.repeated_atomic_bytes += size;
      usage.written_mask |= byte_mask;
    } else if (!is_written) {
      counts.distinct_sectors[0] += !std::exchange(usage.fetched, true);
    }
  }
}

// A request is split into phases of 128 bytes. Each phase takes one wavefront per distinct word of its most used bank.
// The data determines the address of an atomic, so its conflicts count as unavoidable.
void count_shared_access(u32 address, u32 size, Access access) {
  u32 word_bytes = std::max(size, 4u);
  u64 phase_id = hash_combine(get_next_request_id(), this_thread->laneid * word_bytes / 128);
  if (!request_counters.insert_key(make_key(phase_id, WORD, address / word_bytes))) return;
  u32 words_in_bank = ++request_counters[make_key(phase_id, BANK, address % 128 / word_bytes)];
  u32& wavefronts = request_counters[make_key(phase_id, WAVEFRONTS, 0)];
  if (words_in_bank > wavefronts) {
    launch->counts.ideal_shared_wavefronts += !wavefronts || access >= ATOMIC;
    wavefronts = words_in_bank;
    launch->counts.shared_wavefronts++;
  }
}

// Adds the counts of threads that have all exited. A warp's instruction count is the maximum over its lanes.
void count_instructions(Thread* const* threads, u64 thread_count) {
  Counts& counts = launch->counts;
  u64 max_instructions = 0;
  u32 max_fences = 0;
  for (u64 index = 0; index < thread_count; index++) {
    const Thread& thread = *threads[index];
    if (!thread.laneid) {
      counts.warp_instructions += std::exchange(max_instructions, 0);
      counts.gpu_fences += std::exchange(max_fences, 0);
    }
    max_fences = std::max(max_fences, thread.gpu_fences);
    max_instructions = std::max(max_instructions, thread.instructions);
    if (thread.used_local_array) counts.used_stack_bytes = counts.stack_bytes;
    counts.instructions += thread.instructions;
    counts.special_instructions += thread.special_instructions;
    counts.float64_instructions += thread.float64_instructions;
  }
  counts.warp_instructions += max_instructions;
  counts.gpu_fences += max_fences;
  request_counters.clear();
}

void begin_counting() {
  const Kernel& kernel = *launch->kernel;
  load_sites.assign(launch->collect_counts ? kernel.site_count : 0, {});
  // The PTX does not show spills, so they count as used. Local arrays count once a thread accesses one.
  launch->counts.used_stack_bytes = kernel.stack_bytes - std::min(kernel.local_array_bytes, kernel.stack_bytes);
}

void finish_counting() {
  launch->counts.load_waits = count_waits_before_bulk_loads();
  for (Allocation* allocation : accessed_allocations) allocation->sector_usage = {};
  accessed_allocations.clear();
}
