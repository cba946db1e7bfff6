// Devices and their contexts. Each device has only its primary context.
#include <stdio.h>

#include "driver.h"

Context contexts[MAX_DEVICES] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};

namespace {

bool is_initialised;
thread_local std::vector<Context*> context_stack;

void set_current_context(Context* context) {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
}

int require_device(int device) {
  return 0 <= device && device < settings.device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

Context* get_current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }
int require_init() { return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

void ensure_runtime_context() {
  is_initialised = true;
  if (!get_current_context()) set_current_context(contexts);
}

API(cuInit) {
  is_initialised = true;
  return CUDA_SUCCESS;
}
// NVIDIA's own runtime, which PyTorch links, needs this. With any other error, PyTorch prints a warning.
API(cuGetExportTable) { return CUDA_ERROR_NO_DEVICE; }
API(cuDriverGetVersion, int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}
API(cuDeviceGetCount, int* count) {
  *count = settings.device_count;
  return require_init();
}
API(cuDeviceGet, int* device, int ordinal) {
  TRY(require_init());
  *device = ordinal;
  return require_device(ordinal);
}
API(cuDeviceGetName, char* name, int capacity) {
  snprintf(name, capacity, "%s", settings.name);
  return CUDA_SUCCESS;
}
API(cuDeviceGetUuid, CUuuid* uuid, int device) {
  memset(uuid, device, sizeof *uuid);
  return CUDA_SUCCESS;
}
API(cuDeviceGetPCIBusId, char* id, int capacity, int device) {
  snprintf(id, capacity, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}
API(cuDeviceGetAttribute, int* value, unsigned attribute) {
  *value = attribute < ATTRIBUTE_COUNT ? settings.attributes[attribute] : 0;
  return CUDA_SUCCESS;
}
API(cuDeviceComputeCapability, int* major, int* minor) {
  *major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR);
  *minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR);
  return CUDA_SUCCESS;
}
API(cuDeviceTotalMem, size_t* bytes) {
  *bytes = MEMORY_BYTES;
  return CUDA_SUCCESS;
}
API(cuDeviceCanAccessPeer, int* can_access) {
  *can_access = false;
  return CUDA_SUCCESS;
}
// Supports only kernels that are compiled with a fixed cluster size.
API(cuOccupancyMaxActiveClusters, int* cluster_count, Function* function, const CUlaunchConfig* config) {
  const Kernel& kernel = *function->kernel;
  if (!kernel.cluster || config->gridDimX % kernel.cluster) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  int threads_per_block = config->blockDimX * config->blockDimY * config->blockDimZ;
  int block_count =
      compute_blocks_per_sm(kernel, threads_per_block, config->sharedMemBytes) * ATTRIBUTE(MULTIPROCESSOR_COUNT);
  *cluster_count = (int)kernel.cluster <= settings.max_cluster_size ? block_count / kernel.cluster : 0;
  return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRetain, Context** context, int device) {
  TRY(require_device(device));
  *context = contexts + device;
  return require_init();
}
API(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) {
  *flags = 0;
  *active = true;
  return CUDA_SUCCESS;
}
API(cuCtxGetCurrent, Context** context) {
  *context = get_current_context();
  return require_init();
}
API(cuCtxSetCurrent, Context* context) {
  set_current_context(context);
  return CUDA_SUCCESS;
}
API(cuCtxPushCurrent, Context* context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}
API(cuCtxPopCurrent, Context** context) {
  if (!get_current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = get_current_context();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}
API(cuCtxGetDevice_13, int* device, Context* context) {
  if (!context) context = get_current_context();
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  *device = context->device;
  return CUDA_SUCCESS;
}
API(cuCtxGetDevice, int* device) { return emulated_cuCtxGetDevice_13(device, nullptr); }
API(cuCtxGetApiVersion, Context*, unsigned* version) {
  *version = 3020;
  return CUDA_SUCCESS;
}
API(cuCtxSynchronize) { return synchronise_host(); }
NO_OP(cuDevicePrimaryCtxRelease)
NO_OP(cuDevicePrimaryCtxReset)
NO_OP(cuDevicePrimaryCtxSetFlags)
NO_OP(cuProfilerStart)
NO_OP(cuProfilerStop)

// Runtime API

API(cudaGetDeviceCount, int* count) {
  *count = settings.device_count;
  return emulated_cuInit();
}
API(cudaGetDevice, int* device) {
  *device = get_current_context() ? get_current_context()->device : 0;
  return emulated_cuInit();
}
API(cudaSetDevice, int device) {
  TRY(require_device(device));
  set_current_context(contexts + device);
  return emulated_cuInit();
}
API(cudaGetDeviceProperties, cudaDeviceProp* properties) {
  *properties = {};
  emulated_cuDeviceGetName(properties->name, sizeof properties->name);
  emulated_cuDeviceComputeCapability(&properties->major, &properties->minor);
  properties->totalGlobalMem = MEMORY_BYTES;
  properties->warpSize = ATTRIBUTE(WARP_SIZE);
  properties->maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK);
  properties->maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR);
  properties->sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
  properties->sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  properties->multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT);
  properties->l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE);
  return CUDA_SUCCESS;
}
ALIAS(cudaDriverGetVersion, cuDriverGetVersion)
ALIAS(cudaRuntimeGetVersion, cuDriverGetVersion)
ALIAS(cudaDeviceGetPCIBusId, cuDeviceGetPCIBusId)
ALIAS(cudaDeviceGetAttribute, cuDeviceGetAttribute)
ALIAS(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer)
ALIAS(cudaDeviceSynchronize, cuCtxSynchronize)
NO_OP(cudaProfilerStart)
NO_OP(cudaProfilerStop)
