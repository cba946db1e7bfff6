// Modules, kernel attributes and occupancy. A module is a shared library that Python has translated from PTX.
#include <dlfcn.h>
#include <unistd.h>

#include "driver.h"

namespace {

struct Module {
  const Symbol* symbols;
  std::map<std::string, Function> functions;
};

int load_module(Module** module, const char* image, const char* image_path, Context* context) {
  if (image_path && access(image_path, R_OK))
    return report_error(CUDA_ERROR_FILE_NOT_FOUND, "there is no readable file %s", image_path);
  char path_or_error[4096];
  if (!settings.translate_module(image, image_path, path_or_error, sizeof path_or_error))
    return report_error(CUDA_ERROR_INVALID_IMAGE, "%s", path_or_error);
  void* library = dlopen(path_or_error, RTLD_NOW);
  if (!library) return report_error(CUDA_ERROR_INVALID_IMAGE, "%s", dlerror());
  LOCK;
  *module = new Module{.symbols = (Symbol*)dlsym(library, "symbols")};
  for (auto kernel = (Kernel*)dlsym(library, "kernels"); kernel->name; kernel++) {
    Function& function = (*module)->functions[kernel->name] = {.kernel = kernel, .context = context};
    for (FunctionLimits& limits : function.limits)
      limits.max_dynamic_shared = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK) - kernel->static_shared;
  }
  for (auto symbol = (*module)->symbols; symbol->name; symbol++) {
    u64 address = (u64)symbol->address;
    allocations[address] = {
        .address = address, .size = symbol->size, .host = (u8*)address, .memory_type = Allocation::MODULE};
  }
  return CUDA_SUCCESS;
}

int get_device_ordinal(Function* function) {
  Context* context = function->context ? function->context : get_current_context();
  return context ? context->device : 0;
}

int get_max_block_size(const Kernel& kernel) {
  int threads_per_block = kernel.max_threads;
  while (threads_per_block > 32 && !compute_blocks_per_sm(kernel, threads_per_block, 0)) threads_per_block -= 32;
  return threads_per_block;
}

}  // namespace

// An SM has four partitions, each with a quarter of its registers. A warp's registers are allocated in units of 256.
int compute_blocks_per_sm(const Kernel& kernel, int threads_per_block, size_t dynamic_shared) {
  int warp_count = std::max((threads_per_block + 31) / 32, 1);
  int warp_registers = std::max((kernel.registers + 7) / 8, 1u) * 256;
  int register_limit = 4 * (ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR) / 4 / warp_registers) / warp_count;
  int thread_limit = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) / 32 / warp_count;
  size_t shared_bytes = kernel.static_shared + dynamic_shared + ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK);
  int shared_limit = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / std::max<size_t>(shared_bytes, 1);
  return std::min({ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR), register_limit, thread_limit, shared_limit});
}

API(cuModuleLoadData, Module** module, const char* image) {
  Context* context = get_current_context();
  return context ? load_module(module, image, nullptr, context) : CUDA_ERROR_INVALID_CONTEXT;
}
API(cuModuleLoad, Module** module, const char* path) {
  Context* context = get_current_context();
  return context ? load_module(module, nullptr, path, context) : CUDA_ERROR_INVALID_CONTEXT;
}
API(cuModuleGetFunction, Function** function, Module* module, const char* name) {
  auto entry = module->functions.find(name);
  if (entry == module->functions.end()) {
    std::string names;
    for (auto& [kernel_name, _] : module->functions) names += " " + kernel_name;
    return report_error(CUDA_ERROR_NOT_FOUND, "the module has no kernel %s: its kernels are%s", name, names.c_str());
  }
  *function = &entry->second;
  return CUDA_SUCCESS;
}
API(cuModuleGetGlobal, void** address, size_t* size, Module* module, const char* name) {
  for (auto symbol = module->symbols; symbol->name; symbol++) {
    if (strcmp(symbol->name, name)) continue;
    if (address) *address = symbol->address;
    if (size) *size = symbol->size;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}
API(cuModuleUnload, Module* module) {
  for (auto& [name, function] : module->functions) function.unloaded = true;
  return CUDA_SUCCESS;
}
ALIAS(cuModuleLoadDataEx, cuModuleLoadData)
ALIAS(cuModuleLoadFatBinary, cuModuleLoadData)

API(cuLibraryLoadData, Module** library, const char* image) {
  TRY(require_init());
  return load_module(library, image, nullptr, nullptr);
}
API(cuLibraryLoadFromFile, Module** library, const char* path) {
  TRY(require_init());
  return load_module(library, nullptr, path, nullptr);
}
API(cuLibraryGetModule, Module** module, Module* library) {
  *module = library;
  return CUDA_SUCCESS;
}
API(cuKernelGetFunction, Function** function, Function* kernel) {
  *function = kernel;
  return get_current_context() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
ALIAS(cuLibraryGetKernel, cuModuleGetFunction)
ALIAS(cuLibraryGetGlobal, cuModuleGetGlobal)
ALIAS(cuLibraryUnload, cuModuleUnload)

API(cuFuncGetAttribute, int* value, int attribute, Function* function) {
  const Kernel& kernel = *function->kernel;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = get_max_block_size(kernel); break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = kernel.static_shared; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = kernel.stack_bytes; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = kernel.registers; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      *value = function->limits[get_device_ordinal(function)].max_dynamic_shared;
      break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}
API(cuKernelSetAttribute, int attribute, int value, Function* function, int device) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    function->limits[device].allows_large_clusters = value;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value + function->kernel->static_shared > ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))
    return report_error(CUDA_ERROR_INVALID_VALUE,
                        "the dynamic shared memory of %d bytes exceeds the %d that the device has left for this kernel",
                        value, ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - function->kernel->static_shared);
  function->limits[device].max_dynamic_shared = value;
  return CUDA_SUCCESS;
}
API(cuFuncSetAttribute, Function* function, int attribute, int value) {
  return emulated_cuKernelSetAttribute(attribute, value, function, get_device_ordinal(function));
}
ALIAS(cuKernelGetAttribute, cuFuncGetAttribute)
NO_OP(cuFuncSetCacheConfig)
NO_OP(cuKernelSetCacheConfig)

API(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* block_count, Function* function, int threads_per_block,
    size_t shared_bytes) {
  *block_count = compute_blocks_per_sm(*function->kernel, threads_per_block, shared_bytes);
  return CUDA_SUCCESS;
}
API(cuOccupancyMaxPotentialBlockSize, int* block_count, int* threads_per_block, Function* function, void*,
    size_t shared_bytes, int limit) {
  *threads_per_block = std::min(get_max_block_size(*function->kernel), limit ? limit : INT32_MAX);
  *block_count =
      compute_blocks_per_sm(*function->kernel, *threads_per_block, shared_bytes) * ATTRIBUTE(MULTIPROCESSOR_COUNT);
  return CUDA_SUCCESS;
}
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxActiveBlocksPerMultiprocessor)
ALIAS(cuOccupancyMaxPotentialBlockSizeWithFlags, cuOccupancyMaxPotentialBlockSize)
