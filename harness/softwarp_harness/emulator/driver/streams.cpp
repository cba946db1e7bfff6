// Streams, events and graphs.
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

namespace {

struct Event {
  u64 time;
  u64 host_sync_count;  // when it was recorded; on a GPU it may be incomplete until the host synchronises again
};

u64 host_sync_count;
thread_local Stream* capturing_stream;
thread_local int thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int require_no_capture() {
  return capturing_stream ? report_error(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                         "allocation and synchronisation are not allowed during graph capture")
                          : CUDA_SUCCESS;
}

int end_all_overlap() {
  LOCK;
  finish_all_streams();
  return CUDA_SUCCESS;
}

void record_host_sync() {
  host_sync_count++;
  end_all_overlap();
}

}  // namespace

int require_allocation_allowed() {
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return capturing_stream && capturing_stream->relaxed_capture ? CUDA_SUCCESS : require_no_capture();
}

int synchronise_host() {
  record_host_sync();
  return require_no_capture();
}

int submit_work(Stream* stream, std::function<int()> work) {
  if (is_user_stream(stream) && stream->capture) {
    LOCK;
    stream->capture->push_back(work);
    return CUDA_SUCCESS;
  }
  if (capturing_stream && !is_user_stream(stream) && !(capturing_stream->flags & CU_STREAM_NON_BLOCKING))
    return report_error(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                        "work on the default stream is not allowed during graph capture");
  return work();
}

// A copy or a fill starts after the stream's earlier launches have finished.
int submit_transfer(Stream* stream, std::function<int()> work) {
  return submit_work(stream, [=] {
    LOCK;
    finish_stream((u64)stream);
    return work();
  });
}

API(cuStreamCreate, Stream** stream, unsigned flags) {
  if (!get_current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  *stream = new Stream{.context = get_current_context(), .flags = flags};
  return CUDA_SUCCESS;
}
API(cuCtxGetStreamPriorityRange, int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return CUDA_SUCCESS;
}
API(cuStreamGetCtx, Stream* stream, Context** context) {
  *context = is_user_stream(stream) ? stream->context : get_current_context();
  return *context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
API(cuStreamGetGreenCtx, Stream* stream, CUgreenCtx* green_context) {
  *green_context = nullptr;
  return is_user_stream(stream) || get_current_context() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
API(cuStreamGetFlags, Stream* stream, unsigned* flags) {
  *flags = is_user_stream(stream) ? stream->flags : 0;
  return CUDA_SUCCESS;
}
API(cuStreamSynchronize, Stream* stream) {
  record_host_sync();
  return stream == capturing_stream ? require_no_capture() : require_allocation_allowed();
}
ALIAS(cuStreamCreateWithPriority, cuStreamCreate)
ALIAS(cuStreamQuery, cuStreamSynchronize)
NO_OP(cuStreamDestroy)
NO_OP(cuStreamWaitEvent)

API(cuEventCreate, Event** event) {
  *event = new Event{};
  return CUDA_SUCCESS;
}
API(cuEventRecord, Event* event, Stream* stream) {
  return submit_work(stream, [=] {
    *event = {.time = ptx_clock(), .host_sync_count = host_sync_count};
    return CUDA_SUCCESS;
  });
}
API(cuEventSynchronize) {
  record_host_sync();
  return require_allocation_allowed();
}
API(cuEventElapsedTime, float* milliseconds, Event* start, Event* end) {
  if (!start->time || !end->time) return CUDA_ERROR_INVALID_HANDLE;
  if (end->host_sync_count == host_sync_count)
    return report_error(CUDA_ERROR_NOT_READY, "the end event must be synchronised before its elapsed time is read");
  const char* rehearsal = getenv("SOFTWARP_EMULATOR_REHEARSAL");  // as `environment.is_rehearsing` reads it
  bool is_rehearsing = rehearsal && !strcmp(rehearsal, "1");
  static std::once_flag notice;
  if (!is_rehearsing)
    std::call_once(notice, [] { fputs("emulator: elapsed times are NaN, since it does not measure speed\n", stderr); });
  *milliseconds = is_rehearsing ? (s64)(end->time - start->time) * 1e-6 : __builtin_nanf("");
  return CUDA_SUCCESS;
}
ALIAS(cuEventRecordWithFlags, cuEventRecord)
ALIAS(cuEventQuery, cuEventSynchronize)
NO_OP(cuEventDestroy)

API(cuStreamBeginCapture, Stream* stream, int mode) {
  if (!is_user_stream(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  capturing_stream = stream;
  stream->capture = new Graph;
  stream->relaxed_capture = mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  return CUDA_SUCCESS;
}
API(cuStreamEndCapture, Stream* stream, Graph** graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  capturing_stream = nullptr;
  return CUDA_SUCCESS;
}
API(cuThreadExchangeStreamCaptureMode, int* mode) {
  std::swap(*mode, thread_capture_mode);
  return CUDA_SUCCESS;
}
API(cuStreamIsCapturing, Stream* stream, int* status) {
  *status = is_user_stream(stream) && stream->capture;
  return CUDA_SUCCESS;
}
API(cuGraphInstantiateWithFlags, Graph** executable, Graph* graph) {
  *executable = graph;
  return CUDA_SUCCESS;
}
API(cuGraphLaunch, Graph* graph, Stream* stream) {
  TRY(submit_work(stream, end_all_overlap));
  for (auto& work : *graph) TRY(submit_work(stream, work));
  return submit_work(stream, end_all_overlap);
}
ALIAS(cuGraphInstantiate, cuGraphInstantiateWithFlags)
NO_OP(cuGraphDestroy)
NO_OP(cuGraphExecDestroy)
NO_OP(cuGraphUpload)

// Runtime API

API(cudaStreamCreateWithFlags, Stream** stream, unsigned flags) {
  ensure_runtime_context();
  return emulated_cuStreamCreate(stream, flags);
}
API(cudaStreamCreate, Stream** stream) { return emulated_cudaStreamCreateWithFlags(stream, 0); }
ALIAS(cudaStreamCreateWithPriority, cudaStreamCreateWithFlags)
ALIAS(cudaStreamGetFlags, cuStreamGetFlags)
ALIAS(cudaStreamSynchronize, cuStreamSynchronize)
ALIAS(cudaStreamQuery, cuStreamSynchronize)
ALIAS(cudaEventCreate, cuEventCreate)
ALIAS(cudaEventCreateWithFlags, cuEventCreate)
ALIAS(cudaEventRecord, cuEventRecord)
ALIAS(cudaEventSynchronize, cuEventSynchronize)
ALIAS(cudaEventQuery, cuEventSynchronize)
ALIAS(cudaEventElapsedTime, cuEventElapsedTime)
ALIAS(cudaStreamBeginCapture, cuStreamBeginCapture)
ALIAS(cudaStreamEndCapture, cuStreamEndCapture)
ALIAS(cudaStreamIsCapturing, cuStreamIsCapturing)
ALIAS(cudaGraphInstantiate, cuGraphInstantiateWithFlags)
ALIAS(cudaGraphLaunch, cuGraphLaunch)
NO_OP(cudaStreamDestroy)
NO_OP(cudaStreamWaitEvent)
NO_OP(cudaEventDestroy)
NO_OP(cudaGraphDestroy)
NO_OP(cudaGraphExecDestroy)
NO_OP(cudaGraphUpload)
