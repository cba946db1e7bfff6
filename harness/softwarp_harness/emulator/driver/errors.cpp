// Error reporting, and the lookup of functions by name.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

#include "driver.h"

Settings settings;
std::recursive_mutex& driver_mutex = *new std::recursive_mutex;  // never destroyed: Python frees memory as it exits

namespace {

thread_local int last_code;
thread_local char last_message[2048];

// Each unimplemented function gets its own stub, so that the error of a call can name the function.
std::vector<std::string> unimplemented_names;
__attribute__((noinline)) int report_unimplemented(size_t index) {
  return report_error(CUDA_ERROR_NOT_SUPPORTED, "%s is not implemented", unimplemented_names[index].c_str());
}
template <size_t index>
int call_unimplemented() {
  return report_unimplemented(index);
}
template <size_t... indices>
void* get_unimplemented_stub(const char* name, std::index_sequence<indices...>) {
  static int (*functions[])() = {call_unimplemented<indices>...};
  size_t index = std::find(unimplemented_names.begin(), unimplemented_names.end(), name) - unimplemented_names.begin();
  if (index == unimplemented_names.size()) unimplemented_names.push_back(name);
  return index < sizeof...(indices) ? (void*)functions[index] : nullptr;
}

}  // namespace

int report_error(int code, const char* format, ...) {
  last_code = code;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_message, sizeof last_message, format, arguments);
  va_end(arguments);
  if (!settings.quiet) fprintf(stderr, "emulator: %s\n", last_message);  // not every library retrieves the error string
  return code;
}

extern "C" const char* get_last_fault() { return last_message; }
extern "C" void clear_fault() { last_code = *last_message = 0; }

extern "C" const char* emulated_cudaGetErrorName(int code) {
  static thread_local char name[32];
  snprintf(name, sizeof name, "CUDA error %d", code);
  return name;
}
extern "C" const char* emulated_cudaGetErrorString(int code) {
  return code == last_code ? last_message : emulated_cudaGetErrorName(code);
}
API(cuGetErrorName, int code, const char** text) {
  *text = emulated_cudaGetErrorName(code);
  return CUDA_SUCCESS;
}
API(cuGetErrorString, int code, const char** text) {
  *text = emulated_cudaGetErrorString(code);
  return CUDA_SUCCESS;
}
NO_OP(cudaGetLastError)

// The only symbol that libraries look up in libcuda.so directly. The suffix _13 marks a function's CUDA 13 signature.
#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t,
                                        CUdriverProcAddressQueryResult* status) {
  LOCK;
  std::string symbol = std::string("emulated_") + name;
  *function = version >= 13000 ? dlsym(RTLD_DEFAULT, (symbol + "_13").c_str()) : nullptr;
  if (!*function) *function = dlsym(RTLD_DEFAULT, symbol.c_str());
  if (!*function) *function = get_unimplemented_stub(name, std::make_index_sequence<768>());
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
extern "C" void emulated_cuGetProcAddress() __attribute__((alias("cuGetProcAddress_v2")));
