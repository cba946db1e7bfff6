// Detects races on global memory within a launch, from a history of the latest accesses to each address.
#include <string.h>

#include "threads.h"

namespace {

constexpr u64 PAGE_BYTES = 512;
constexpr u64 MAX_HISTORY_BYTES = 128 << 20;  // the history is cleared when it exceeds this

struct HistoryCell {
  GlobalAccess write;        // the latest weak store
  GlobalAccess other_write;  // a later atomic or volatile write, or another thread's store of the same value
  GlobalAccess first_read, last_read;
};

HistoryCell* const cells = (HistoryCell*)malloc(MAX_HISTORY_BYTES + PAGE_BYTES * sizeof(HistoryCell));
u64 used_cell_count, history_bytes;
std::vector<Allocation*> tracked_allocations;

// Splits a page into cells of 1 << shift bytes. A cell is as wide as the narrowest access to its page so far.
void subdivide_page(Page& page, u32 shift) {
  u32 cell_count = PAGE_BYTES >> shift;
  HistoryCell* new_cells = cells + used_cell_count;
  if (page.is_allocated)
    for (u32 index = 0; index < cell_count; index++)
      new_cells[index] = cells[page.first_cell + (index >> (page.shift - shift))];
  else
    memset(new_cells, 0, cell_count * sizeof(HistoryCell));
  page = {.first_cell = (u32)used_cell_count, .shift = shift, .is_allocated = true};
  used_cell_count += cell_count;
  add_history_bytes(cell_count * sizeof(HistoryCell));
}

[[noreturn]] void report_global_race(const GlobalAccess& other, bool was_write, const GlobalAccess& current,
                                     bool is_write) {
  auto describe_semantics = [](const GlobalAccess& access) {
    return access.semantics == GlobalAccess::WEAK       ? ""
           : access.semantics == GlobalAccess::VOLATILE ? " as volatile"
                                                        : " atomically";
  };
  ptx_report_fault("a race on global memory: it %s%s what was %s%s by %s, with %s in between",
                   is_write ? "writes" : "reads", describe_semantics(current), was_write ? "written" : "read",
                   describe_semantics(other), describe_thread(other.block, other.thread, other.site).c_str(),
                   other.block == current.block ? "no barrier" : "no fence and atomic");
}

// Returns whether the two accesses may be unordered. A compare-and-swap loop starts with a weak read, whose value the
// swap then validates.
bool is_benign_conflict(const GlobalAccess& read, const GlobalAccess& write) {
  return write.semantics == GlobalAccess::SWAP ||
         (read.semantics != GlobalAccess::WEAK && write.semantics != GlobalAccess::WEAK);
}

// In Triton several threads may load one element, and only one of them stores it.
bool is_redundant_load(const GlobalAccess& read, const GlobalAccess& write) {
  return launch->kernel->has_redundant_accesses && read.block == write.block;
}

// Volatile accesses may implement polling, but two unordered volatile stores of different values race.
// A store that followed a fence is ordered before the threads that have acquired it.
bool is_volatile_conflict(const GlobalAccess& earlier, const GlobalAccess& current) {
  return earlier.semantics == GlobalAccess::VOLATILE && current.semantics == GlobalAccess::VOLATILE &&
         !happens_before_current(earlier) && earlier.time >= this_thread->clock.acquired &&
         (earlier.block != current.block || earlier.time > this_thread->clock.cluster);
}

void check_global_read(HistoryCell& cell, const GlobalAccess& current) {
  if (cell.write.time || cell.other_write.time) {
    const GlobalAccess& other = cell.other_write;
    bool is_same_warp = other.block == current.block &&
                        other.thread / 32 == current.thread / 32;  // its record may have replaced this thread's
    bool has_equal_value =
        other.time && other.semantics == GlobalAccess::WEAK && (is_same_warp || happens_before_current(other));
    bool is_repeated = cell.last_read.site == current.site || cell.first_read.site == current.site;
    if (!has_equal_value && !happens_before_current(cell.write) &&
        !(is_repeated && is_redundant_load(current, cell.write)))
      report_global_race(cell.write, true, current, false);
    if (other.semantics != GlobalAccess::WEAK && !is_benign_conflict(current, other) && !happens_before_current(other))
      report_global_race(other, true, current, false);
  }
  if (happens_before_current(cell.first_read)) cell.first_read = current;
  cell.last_read = current;
}

void check_global_write(HistoryCell& cell, const GlobalAccess& current, const u8* stored, const u8* old_bytes,
                        u32 size) {
  bool is_weak = current.semantics == GlobalAccess::WEAK;
  bool is_same_value = is_weak && cell.write.time && cell.other_write.semantics == GlobalAccess::WEAK &&
                       !memcmp(stored, old_bytes, size);
  if (is_same_value) {  // the result is the same in either order
    if (!happens_before_current(cell.write)) cell.other_write = current;
    return;
  }
  if (!happens_before_current(cell.write)) report_global_race(cell.write, true, current, true);
  if ((is_weak || cell.other_write.semantics == GlobalAccess::WEAK) && !happens_before_current(cell.other_write))
    report_global_race(cell.other_write, true, current, true);
  if (is_volatile_conflict(cell.other_write, current) && memcmp(stored, old_bytes, size))
    report_global_race(cell.other_write, true, current, true);
  for (const GlobalAccess* read : {&cell.first_read, &cell.last_read})
    if (!happens_before_current(*read) && !is_benign_conflict(*read, current) && !is_redundant_load(*read, current))
      report_global_race(*read, false, current, true);
  if (is_weak) cell.write = current;
  cell.other_write = is_weak ? GlobalAccess{} : current;
}

}  // namespace

void add_history_bytes(u64 bytes) { history_bytes += bytes; }

void clear_history() {
  for (Allocation* allocation : tracked_allocations) allocation->pages.reset();
  tracked_allocations.clear();
  used_cell_count = history_bytes = 0;
  clear_releases();
}

void check_global_races(Allocation& allocation, u64 address, u32 size, Access access, const void* stored) {
  if (history_bytes > MAX_HISTORY_BYTES) clear_history();
  if (!allocation.pages) {
    allocation.pages = allocate_zeroed<Page>(allocation.size / PAGE_BYTES + 2);
    tracked_allocations.push_back(&allocation);
  }
  Page& page = allocation.pages[address / PAGE_BYTES - allocation.address / PAGE_BYTES];
  u32 shift = __builtin_ctz(size);
  if (!page.is_allocated || shift < page.shift) subdivide_page(page, shift);

  const u8* old_bytes = allocation.host + (address - allocation.address);
  bool is_strong_access = is_strong(access);
  bool is_volatile = this_thread->order == Order::VOLATILE;
  GlobalAccess current{.block = this_thread->block->index,
                       .time = logical_time,
                       .thread = this_thread->index,
                       .site = this_thread->site,
                       .semantics = access == COMPARE_AND_SWAP ? GlobalAccess::SWAP
                                    : is_volatile              ? GlobalAccess::VOLATILE
                                    : is_strong_access         ? GlobalAccess::STRONG
                                                               : GlobalAccess::WEAK};
  if (is_strong_access) synchronise_on_word(old_bytes, access);
  HistoryCell* cell = cells + page.first_cell + (address % PAGE_BYTES >> page.shift);
  for (u32 offset = 0, cell_bytes = 1 << page.shift; offset < size; offset += cell_bytes, cell++)
    access == READ ? check_global_read(*cell, current)
                   : check_global_write(*cell, current, (const u8*)stored + offset, old_bytes + offset, cell_bytes);
}
