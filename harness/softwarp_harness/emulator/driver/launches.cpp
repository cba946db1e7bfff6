// Validates launches against the device's limits, and passes the valid ones to the engine.
#include "driver.h"

namespace {

constexpr u64 MAX_PORTABLE_CLUSTER_SIZE = 8;

int check_shape(const char* name, const u32 shape[3], const int limits[3]) {
  for (int axis = 0; axis < 3; axis++) {
    if (shape[axis] && shape[axis] <= (u32)limits[axis]) continue;
    return report_error(CUDA_ERROR_INVALID_VALUE, "the %s is (%u, %u, %u), and its %c must be from 1 to %d", name,
                        shape[0], shape[1], shape[2], "xyz"[axis], limits[axis]);
  }
  return CUDA_SUCCESS;
}

int check_blocks(const Launch& launch, const FunctionLimits& limits) {
  u64 thread_count = get_volume(launch.block);
  TRY(check_shape("grid", launch.grid, &ATTRIBUTE(MAX_GRID_DIM_X)));
  TRY(check_shape("block", launch.block, &ATTRIBUTE(MAX_BLOCK_DIM_X)));
  if (thread_count > launch.kernel->max_threads)
    return report_error(CUDA_ERROR_INVALID_VALUE, "the block has %lu threads, and the kernel takes at most %u",
                        thread_count, launch.kernel->max_threads);
  if (launch.dynamic_shared > limits.max_dynamic_shared)
    return report_error(
        CUDA_ERROR_INVALID_VALUE,
        "the dynamic shared memory of %u bytes exceeds the kernel's MAX_DYNAMIC_SHARED_SIZE_BYTES of %d",
        launch.dynamic_shared, limits.max_dynamic_shared);
  u64 max_resident_blocks =
      compute_blocks_per_sm(*launch.kernel, thread_count, launch.dynamic_shared) * ATTRIBUTE(MULTIPROCESSOR_COUNT);
  if (!max_resident_blocks)
    return report_error(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                        "the block needs more registers than an SM has: %lu threads with %u each", thread_count,
                        launch.kernel->registers);
  if (launch.cooperative && get_volume(launch.grid) > max_resident_blocks)
    return report_error(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
                        "the grid has %lu blocks, and a cooperative launch takes at most %lu", get_volume(launch.grid),
                        max_resident_blocks);
  return CUDA_SUCCESS;
}

int check_cluster(const Launch& launch, const FunctionLimits& limits) {
  const Kernel& kernel = *launch.kernel;
  u64 cluster_size = get_volume(launch.cluster);
  if ((kernel.cluster && cluster_size != kernel.cluster) ||
      (kernel.max_cluster_size && cluster_size > kernel.max_cluster_size))
    return report_error(CUDA_ERROR_INVALID_CLUSTER_SIZE,
                        "the cluster has %lu blocks, and the kernel was compiled for %s%u", cluster_size,
                        kernel.cluster ? "" : "at most ", kernel.cluster ? kernel.cluster : kernel.max_cluster_size);
  bool is_valid = cluster_size && cluster_size <= settings.max_cluster_size &&
                  (cluster_size <= MAX_PORTABLE_CLUSTER_SIZE || limits.allows_large_clusters);
  for (int axis = 0; is_valid && axis < 3; axis++) is_valid = launch.grid[axis] % launch.cluster[axis] == 0;
  return is_valid ? CUDA_SUCCESS
                  : report_error(CUDA_ERROR_INVALID_CLUSTER_SIZE,
                                 "the cluster of %lu blocks is too large for the device or does not divide the grid",
                                 cluster_size);
}

int copy_parameters(Launch& launch, void** kernel_params, void** extra) {
  const Kernel& kernel = *launch.kernel;
  if (!kernel.parameter_count) return CUDA_SUCCESS;
  if (!kernel_params == !extra)
    return report_error(CUDA_ERROR_INVALID_VALUE, "exactly one of kernelParams and extra must be set: got %s",
                        kernel_params ? "both" : "neither");
  const Parameter& last_parameter = kernel.parameters[kernel.parameter_count - 1];
  launch.parameters.resize(last_parameter.offset + last_parameter.size);
  for (u32 index = 0; kernel_params && index < kernel.parameter_count; index++)
    memcpy(&launch.parameters[kernel.parameters[index].offset], kernel_params[index], kernel.parameters[index].size);
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER)
      memcpy(launch.parameters.data(), extra[1], launch.parameters.size());
    else if (*(size_t*)extra[1] != launch.parameters.size())
      return report_error(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                          "the parameter buffer has %zu bytes, and the kernel takes %zu", *(size_t*)extra[1],
                          launch.parameters.size());
  }
  return CUDA_SUCCESS;
}

int run_launch(Launch launch) {
  launch.reverse_order = settings.reverse_order;
  launch.collect_counts = settings.collect_counts;
  launch.check_races = settings.check_races;
  {
    LOCK;
    execute_launch(launch);
  }
  if (!launch.fault.empty()) return report_error(CUDA_ERROR_LAUNCH_FAILED, "%s", launch.fault.c_str());
  if (launch.collect_counts) settings.record_launch(launch.kernel->demangled_name, &launch.counts);
  return CUDA_SUCCESS;
}

int submit_launch(Function* function, Launch launch, Stream* stream, void** kernel_params, void** extra) {
  Context* context = is_user_stream(stream) ? stream->context : get_current_context();
  if (!context) return report_error(CUDA_ERROR_INVALID_CONTEXT, "the launching thread has no current context");
  if (function->context && function->context != context)
    return report_error(CUDA_ERROR_INVALID_HANDLE,
                        "the function was loaded for device %d, and is launched on device %d",
                        function->context->device, context->device);
  if (function->unloaded)
    return report_error(CUDA_ERROR_INVALID_HANDLE, "the module of %s was unloaded", function->kernel->demangled_name);

  const Kernel& kernel = *function->kernel;
  launch.kernel = &kernel;
  if (kernel.cluster && get_volume(launch.cluster) == 1) launch.cluster[0] = kernel.cluster;
  TRY(check_blocks(launch, function->limits[context->device]));
  TRY(check_cluster(launch, function->limits[context->device]));
  TRY(copy_parameters(launch, kernel_params, extra));
  if (!settings.execute) return CUDA_SUCCESS;

  launch.counts = {
      .device = (u64)context->device,
      .stream = (u64)stream,
      .blocks = get_volume(launch.grid),
      .threads = get_volume(launch.block),
      .cluster = get_volume(launch.cluster),
      .registers = kernel.registers,
      .stack_bytes = kernel.stack_bytes,
      .shared_bytes = kernel.static_shared + launch.dynamic_shared,
      .blocks_per_sm = (u64)compute_blocks_per_sm(kernel, get_volume(launch.block), launch.dynamic_shared),
  };
  return submit_work(stream, [launch] { return run_launch(launch); });
}

}  // namespace

extern "C" void assume_producer_launch(u64 output_address) {
  LOCK;
  assume_running_launch(get_current_context() ? get_current_context()->device : 0, output_address);
}

#define GEOMETRY_PARAMETERS u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z, u32 shared_bytes
#define GEOMETRY_FIELDS                                                                         \
  .grid = {grid_x, grid_y, grid_z}, .block = {block_x, block_y, block_z}, .cluster = {1, 1, 1}, \
  .dynamic_shared = shared_bytes

API(cuLaunchKernel, Function* function, GEOMETRY_PARAMETERS, Stream* stream, void** kernel_params, void** extra) {
  return submit_launch(function, {GEOMETRY_FIELDS}, stream, kernel_params, extra);
}
API(cuLaunchCooperativeKernel, Function* function, GEOMETRY_PARAMETERS, Stream* stream, void** kernel_params) {
  return submit_launch(function, {GEOMETRY_FIELDS, .cooperative = true}, stream, kernel_params, nullptr);
}
API(cuLaunchKernelEx, const CUlaunchConfig* config, Function* function, void** kernel_params, void** extra) {
  Launch launch{
      .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
      .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
      .cluster = {1, 1, 1},
      .dynamic_shared = config->sharedMemBytes,
  };
  for (unsigned index = 0; index < config->numAttrs; index++) {
    const CUlaunchAttribute& attribute = config->attrs[index];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      memcpy(launch.cluster, &attribute.value.clusterDim, sizeof launch.cluster);
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) launch.cooperative = attribute.value.cooperative;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.programmatic =
          attribute.value.programmaticStreamSerializationAllowed && ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) >= 9;
  }
  return submit_launch(function, launch, (Stream*)config->hStream, kernel_params, extra);
}
