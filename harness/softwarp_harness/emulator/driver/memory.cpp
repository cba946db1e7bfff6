// Allocations, copies and fills.
#include <stdlib.h>

#include "driver.h"

namespace {

constexpr u64 DEVICE_ADDRESS_OFFSET = 1ull
                                      << 56;  // added to device addresses, so that the host cannot dereference them

int allocate_memory(u64* address, size_t size, Allocation::Type memory_type) {
  LOCK;
  if (!get_current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  // A redzone follows each allocation, so that an overrun cannot reach the next one.
  u8* host = size <= MEMORY_BYTES ? (u8*)aligned_alloc(512, (size + 1023) / 512 * 512) : nullptr;
  if (!host) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(host, 0xff, size);  // NaN in every float type
  *address = (u64)host + (memory_type == Allocation::DEVICE ? DEVICE_ADDRESS_OFFSET : 0);
  allocations[*address] = {.address = *address,
                           .size = size,
                           .host = host,
                           .device = get_current_context()->device,
                           .memory_type = memory_type};
  return CUDA_SUCCESS;
}

int get_host_pointer(u64 address, size_t size, u8** host) {
  *host = (u8*)address;
  if (address < DEVICE_ADDRESS_OFFSET || !size) return CUDA_SUCCESS;
  LOCK;
  const Allocation* allocation = find_allocation(address);
  if (!allocation || address + size > allocation->address + allocation->size)
    return report_error(CUDA_ERROR_INVALID_VALUE, "a copy or fill of %zu bytes at %#lx is outside its allocation", size,
                        address);
  *host = allocation->host + (address - allocation->address);
  return CUDA_SUCCESS;
}

template <class Word>
int fill_memory(u64 address, Word value, size_t count, Stream* stream) {
  return submit_transfer(stream, [=]() -> int {
    u8* host;
    TRY(get_host_pointer(address, count * sizeof(Word), &host));
    std::fill_n((Word*)host, count, value);
    return CUDA_SUCCESS;
  });
}

}  // namespace

API(cuMemAlloc, u64* address, size_t size) {
  TRY(require_allocation_allowed());
  return size ? allocate_memory(address, size, Allocation::DEVICE) : CUDA_ERROR_INVALID_VALUE;
}
API(cuMemAllocAsync, u64* address, size_t size) {
  if (!ATTRIBUTE(MEMORY_POOLS_SUPPORTED))
    return report_error(CUDA_ERROR_NOT_SUPPORTED, "the device has no memory pools");
  return allocate_memory(address, size, Allocation::DEVICE);
}
// Each device has one pool, whose handle is its context's address.
API(cuDeviceGetMemPool, Context** pool, int device) {
  *pool = contexts + device;
  return CUDA_SUCCESS;
}
API(cuMemPoolGetAttribute, Context*, int, int* value) {
  *value = 0;  // some attributes have only 32 bits
  return CUDA_SUCCESS;
}
NO_OP(cuMemPoolSetAttribute)
ALIAS(cuDeviceGetDefaultMemPool, cuDeviceGetMemPool)
ALIAS(cuMemAllocFromPoolAsync, cuMemAllocAsync)
API(cuMemAllocManaged, u64* address, size_t size) { return allocate_memory(address, size, Allocation::MANAGED); }
API(cuMemHostAlloc, u64* address, size_t size) { return allocate_memory(address, size, Allocation::PINNED); }
API(cuMemFree, u64 address) {
  LOCK;
  if (!address) return CUDA_SUCCESS;
  TRY(require_allocation_allowed());
  if (!allocations.count(address)) return CUDA_ERROR_INVALID_VALUE;
  free(allocations[address].host);
  remove_allocation(address);
  return CUDA_SUCCESS;
}
// A graph that is being captured keeps the memory for its replays.
API(cuMemFreeAsync, u64 address, Stream* stream) {
  return is_user_stream(stream) && stream->capture ? CUDA_SUCCESS : emulated_cuMemFree(address);
}
ALIAS(cuMemAllocHost, cuMemHostAlloc)
ALIAS(cuMemFreeHost, cuMemFree)

API(cuMemHostRegister, u64 address, size_t size) {
  LOCK;
  if (find_allocation(address)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  allocations[address] = {.address = address, .size = size, .host = (u8*)address, .memory_type = Allocation::PINNED};
  return CUDA_SUCCESS;
}
API(cuMemHostUnregister, u64 address) {
  LOCK;
  if (!allocations.count(address)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  remove_allocation(address);
  return CUDA_SUCCESS;
}
API(cuMemHostGetDevicePointer, u64* device_address, u64 address) {
  *device_address = address;
  return CUDA_SUCCESS;
}

API(cuMemGetInfo, size_t* free, size_t* total) {
  LOCK;
  *free = *total = MEMORY_BYTES;
  for (auto& [address, allocation] : allocations) *free -= std::min(*free, allocation.size);
  return CUDA_SUCCESS;
}
API(cuMemGetAddressRange, u64* base, size_t* size, u64 address) {
  LOCK;
  const Allocation* allocation = find_allocation(address);
  if (!allocation) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = allocation->address;
  if (size) *size = allocation->size;
  return CUDA_SUCCESS;
}
API(cuPointerGetAttribute, void* value, int attribute, u64 address) {
  LOCK;
  const Allocation* allocation = find_allocation(address);
  if (!allocation) return CUDA_ERROR_INVALID_VALUE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(Context**)value = contexts + allocation->device; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int*)value = allocation->memory_type == Allocation::PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(u64*)value = address; break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(int*)value = allocation->memory_type == Allocation::MANAGED; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int*)value = allocation->device; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}
// Unlike cuPointerGetAttribute, this succeeds for unregistered memory.
API(cuPointerGetAttributes, unsigned count, int* attributes, void** values, u64 address) {
  for (unsigned index = 0; index < count; index++)
    emulated_cuPointerGetAttribute(values[index], attributes[index], address);
  return CUDA_SUCCESS;
}

API(cuMemcpyAsync, u64 destination, u64 source, size_t size, Stream* stream) {
  return submit_transfer(stream, [=]() -> int {
    u8 *host_destination, *host_source;
    TRY(get_host_pointer(destination, size, &host_destination));
    TRY(get_host_pointer(source, size, &host_source));
    memmove(host_destination, host_source, size);
    return CUDA_SUCCESS;
  });
}
API(cuMemcpy, u64 destination, u64 source, size_t size) {
  TRY(synchronise_host());
  return emulated_cuMemcpyAsync(destination, source, size, nullptr);
}
ALIAS(cuMemcpyHtoD, cuMemcpy)
ALIAS(cuMemcpyDtoH, cuMemcpy)
ALIAS(cuMemcpyDtoD, cuMemcpy)
ALIAS(cuMemcpyHtoDAsync, cuMemcpyAsync)
ALIAS(cuMemcpyDtoHAsync, cuMemcpyAsync)
ALIAS(cuMemcpyDtoDAsync, cuMemcpyAsync)
API(cuMemsetD8Async, u64 destination, u8 value, size_t count, Stream* stream) {
  return fill_memory(destination, value, count, stream);
}
API(cuMemsetD32Async, u64 destination, u32 value, size_t count, Stream* stream) {
  return fill_memory(destination, value, count, stream);
}
API(cuMemsetD8, u64 destination, u8 value, size_t count) { return fill_memory(destination, value, count, nullptr); }
API(cuMemsetD32, u64 destination, u32 value, size_t count) { return fill_memory(destination, value, count, nullptr); }

// Runtime API

API(cudaMalloc, u64* address, size_t size) {
  ensure_runtime_context();
  *address = 0;
  return size ? emulated_cuMemAlloc(address, size) : CUDA_SUCCESS;
}
API(cudaMallocAsync, u64* address, size_t size) {
  ensure_runtime_context();
  return allocate_memory(address, size, Allocation::DEVICE);
}
API(cudaMallocManaged, u64* address, size_t size) {
  ensure_runtime_context();
  return allocate_memory(address, size, Allocation::MANAGED);
}
API(cudaHostAlloc, u64* address, size_t size) {
  ensure_runtime_context();
  return allocate_memory(address, size, Allocation::PINNED);
}
API(cudaFree, u64 address) {
  if (!address) ensure_runtime_context();
  return emulated_cuMemFree(address);
}
API(cudaPointerGetAttributes, cudaPointerAttributes* attributes, u64 address) {
  LOCK;
  const Allocation* allocation = find_allocation(address);
  cudaMemoryType type = !allocation                                      ? cudaMemoryTypeUnregistered
                        : allocation->memory_type == Allocation::PINNED  ? cudaMemoryTypeHost
                        : allocation->memory_type == Allocation::MANAGED ? cudaMemoryTypeManaged
                                                                         : cudaMemoryTypeDevice;
  *attributes = {.type = type,
                 .device = allocation ? allocation->device : cudaInvalidDeviceId,
                 .devicePointer = allocation ? (void*)address : nullptr,
                 .hostPointer = type == cudaMemoryTypeDevice ? nullptr : (void*)address};
  return CUDA_SUCCESS;
}
API(cudaMemcpyAsync, u64 destination, u64 source, size_t size, int, Stream* stream) {
  return emulated_cuMemcpyAsync(destination, source, size, stream);
}
API(cudaMemcpyPeer, u64 destination, int, u64 source, int, size_t size) {
  return emulated_cuMemcpy(destination, source, size);
}
ALIAS(cudaMemcpyPeerAsync, cudaMemcpyPeer)
ALIAS(cudaMemcpy, cuMemcpy)
ALIAS(cudaMemset, cuMemsetD8)
ALIAS(cudaMemsetAsync, cuMemsetD8Async)
ALIAS(cudaMemGetInfo, cuMemGetInfo)
ALIAS(cudaFreeHost, cuMemFree)
ALIAS(cudaFreeAsync, cuMemFreeAsync)
ALIAS(cudaHostRegister, cuMemHostRegister)
ALIAS(cudaHostUnregister, cuMemHostUnregister)
