// Tracks undefined values. The shadow of a register or a byte has one bit per undefined origin that it depends on.
#include <string.h>

#include "threads.h"

namespace {

constexpr u32 MAX_ORIGINS = 31;  // the last bit is UNWRITTEN

struct Origin {
  const char* description;
  const char* source_line;
};

std::vector<Origin> origins;

}  // namespace

void clear_origins() { origins.clear(); }

u32 get_origin_shadow(const char* description, u32 site) {
  const char* source_line = launch->kernel->source_lines[site];
  for (u32 index = 0; index < origins.size(); index++)
    if (origins[index].description == description && !strcmp(origins[index].source_line, source_line))
      return 1u << index;
  if (origins.size() == MAX_ORIGINS)
    origins.back() = {"a shuffle from an inactive lane, or memory that is read before any write", ""};
  else
    origins.push_back({description, source_line});
  return 1u << (origins.size() - 1);
}

// A word that packs several elements is defined if any of them is, since the others may be padding.
u32 ptx_read_shadow(u32 offset, u32 size) {
  if (!this_thread->accessed_shadows) return 0;
  u32 shadow = 0;
  for (u32 byte = offset; byte < offset + size; byte++) {
    if (!this_thread->accessed_shadows[byte]) return 0;
    shadow |= this_thread->accessed_shadows[byte];
  }
  return shadow == UNWRITTEN ? get_origin_shadow(this_thread->unwritten_description, this_thread->site)
                             : shadow & ~UNWRITTEN;
}

void ptx_write_shadow(u32 offset, u32 size, u32 shadow) {
  if (this_thread->accessed_shadows)
    std::fill_n(this_thread->accessed_shadows + offset, size, shadow);
  else if (shadow)
    ptx_report_undefined(shadow, "the value that it stores in global memory");
}

u32 ptx_update_shadow(u32 size, u32 operand_shadow, bool is_exchange) {
  u32 old_shadow = ptx_read_shadow(0, size);
  ptx_write_shadow(0, size, is_exchange ? operand_shadow : operand_shadow | old_shadow);
  return old_shadow;
}

void ptx_report_undefined(u32 shadow, const char* use) {
  const Origin& origin = origins[__builtin_ctz(shadow)];
  ptx_report_fault("%s is undefined: it depends on %s%s%s", use, origin.description, *origin.source_line ? ", at " : "",
                   origin.source_line);
}
