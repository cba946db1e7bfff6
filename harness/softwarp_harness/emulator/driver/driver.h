// The emulated CUDA driver and runtime: the functions that numba-cuda, cuda.core, CuPy and softwarp call.
// Work runs synchronously when it is submitted, unless its stream is capturing a graph.
#pragma once
#include <cuda.h>
#include <driver_types.h>
#include <string.h>

#include <algorithm>
#include <functional>
#include <mutex>

#include "../engine/launch.h"

// Each macro defines emulated_NAME, which is looked up by name. Token pasting stops cuda.h's macros from appending _v2.
// Trailing parameters that a function ignores are omitted.
#define API(name, ...) extern "C" int emulated_##name(__VA_ARGS__)
#define ALIAS(name, target) extern "C" void emulated_##name() __attribute__((alias("emulated_" #target)));
#define NO_OP(name) \
  extern "C" int emulated_##name() { return CUDA_SUCCESS; }

#define LOCK std::lock_guard<std::recursive_mutex> guard(driver_mutex)
#define TRY(call) \
  if (int error = (call)) return error
#define ATTRIBUTE(name) settings.attributes[CU_DEVICE_ATTRIBUTE_##name]

constexpr int MAX_DEVICES = 8;
constexpr int ATTRIBUTE_COUNT = 256;
constexpr u64 MEMORY_BYTES = 16ull << 30;

// `Settings` in `library.py` mirrors this. Never call a callback with the lock held, since each acquires the GIL.
struct Settings {
  char name[64];
  int attributes[ATTRIBUTE_COUNT];
  int device_count, max_cluster_size;
  bool reverse_order, execute, collect_counts, check_races, quiet;
  // Exactly one of `image` and `image_path` is set. `output` receives the library's path, or an error message.
  bool (*translate_module)(const char* image, const char* image_path, char* output, size_t capacity);
  void (*record_launch)(const char* kernel, const Counts*);
};
extern "C" Settings settings;

struct Context {
  int device;
};

using Graph = std::vector<std::function<int()>>;

struct Stream {
  Context* context;
  unsigned flags;
  Graph* capture;
  bool relaxed_capture;
};
inline bool is_user_stream(Stream* stream) { return (u64)stream > 2; }  // 0 to 2 are default streams

extern std::recursive_mutex& driver_mutex;

// errors.cpp
int report_error(int code, const char* format, ...) __attribute__((format(printf, 2, 3)));

// devices.cpp
extern Context contexts[MAX_DEVICES];
Context* get_current_context();
void ensure_runtime_context();
int require_init();

// streams.cpp
int submit_work(Stream*, std::function<int()> work);
int submit_transfer(Stream*, std::function<int()> work);
int require_allocation_allowed();
int synchronise_host();

// modules.cpp
struct FunctionLimits {
  int max_dynamic_shared;
  bool allows_large_clusters;
};
struct Function {
  const Kernel* kernel;
  Context* context;  // null for a library's kernel, which runs on every device
  bool unloaded;
  FunctionLimits limits[MAX_DEVICES];
};
int compute_blocks_per_sm(const Kernel&, int threads_per_block, size_t dynamic_shared);
