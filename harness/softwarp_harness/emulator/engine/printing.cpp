// The device function `vprintf`, which implements `printf`, Numba's `print` and `tl.device_print`.
#include <stdio.h>
#include <string.h>

#include "threads.h"

namespace {

// Reads the format string or an argument. The read is checked like a load, but is not counted as traffic.
u64 read_printed_value(u64 address, u32 size) {
  bool was_counted = std::exchange(launch->collect_counts, false);
  u64 value = 0;
  memcpy(&value, ptx_generic(address, size, READ, nullptr), size);
  launch->collect_counts = was_counted;
  if (u32 shadow = ptx_read_shadow(0, size)) ptx_report_undefined(shadow, "an argument of printf");
  return value;
}

std::string read_string(u64 address, u64 max_length = UINT64_MAX) {
  std::string text;
  while (text.size() < max_length)
    if (char character = read_printed_value(address++, 1))
      text += character;
    else
      break;
  return text;
}

template <class Value>
std::string format_value(const std::string& specifier, Value value) {
  std::string text(std::max(snprintf(nullptr, 0, specifier.c_str(), value), 0), '\0');
  snprintf(text.data(), text.size() + 1, specifier.c_str(), value);
  return text;
}

// The caller packs the arguments, each at its natural alignment.
struct PrintfArguments {
  u64 address;
  s32 count = 0;

  u64 read_next(u32 size) {
    address += -address % size + size;
    count++;
    return read_printed_value(address - size, size);
  }
};

// Formats the next argument. An invalid `specifier`, which includes %n, is returned unchanged.
std::string format_argument(std::string specifier, PrintfArguments& arguments) {
  char conversion = specifier.back();
  if (conversion == '%') return "%";
  if (!strchr("cdiouxXpaAeEfFgGs", conversion)) return specifier;
  for (size_t index; (index = specifier.find('*')) != specifier.npos;) {
    s32 value = arguments.read_next(4);
    if (value < 0 && specifier[index - 1] == '.')
      specifier.erase(index - 1, 2);  // a negative precision counts as omitted
    else
      specifier.replace(index, 1, std::to_string(value));
  }
  if (strchr("aAeEfFgG", conversion))
    return format_value(specifier, __builtin_bit_cast(double, arguments.read_next(8)));
  if (conversion == 's') {
    std::erase(specifier, 'l');  // the host would read wide characters
    size_t point = specifier.find('.');
    u64 max_length = point == specifier.npos ? UINT64_MAX : atol(&specifier[point + 1]);
    u64 address = arguments.read_next(8);
    return format_value(specifier, address ? read_string(address, max_length).c_str() : "(null)");
  }
  return format_value(specifier, arguments.read_next(specifier.find_first_of("lp") == specifier.npos ? 4 : 8));
}

}  // namespace

s32 ptx_printf(u64 format_address, u64 arguments_address) {
  if (!format_address) return -1;
  std::string format = read_string(format_address);
  PrintfArguments arguments{arguments_address};
  std::string output;
  for (size_t index = 0, length; index < format.size(); index += length) {
    bool is_specifier = format[index] == '%';
    length = is_specifier ? strspn(&format[index + 1], "-+ #0123456789.*hl") + 2 : 1;
    std::string token = format.substr(index, length);
    output += is_specifier ? format_argument(token, arguments) : token;
  }
  fwrite(output.data(), 1, output.size(), stdout);
  fflush(stdout);
  return arguments.count;
}
