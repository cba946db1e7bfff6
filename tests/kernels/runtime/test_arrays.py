"""Tests that calls accept each library's arrays, on their own device and stream, from any thread."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver as cuda_driver

import softwarp as sw
from softwarp.runtime import launcher
from softwarp_harness import references
from softwarp_harness.references.accuracy import assert_within_tolerance
from support import SUM_STRATEGIES, assert_results_match, force_layout, to_device, to_host

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).normal(size=(15, 10)).astype(np.float32)
EXPECTED = references.softmax(X)
LABELS, WEIGHT = np.arange(15) % 10, np.arange(1, 11, dtype=np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    import cupy

    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        yield cupy


@pytest.fixture
def streams():
    """Yield a list that receives the stream of each launch."""
    launch_streams = []
    launch = launcher._launch_kernel
    launch_with_config = launcher._launch_with_config
    with mock.patch.multiple(
        launcher,
        _launch_kernel=lambda *arguments: launch_streams.append(int(arguments[8] or 0)) or launch(*arguments),
        _launch_with_config=lambda *arguments: (
            launch_streams.append(int(arguments[0].hStream)) or launch_with_config(*arguments)
        ),
    ):
        yield launch_streams


@pytest.mark.parametrize(
    "convert_input",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_softmax_accepts_host_arrays_of_any_layout(convert_input):
    assert_within_tolerance(sw.softmax(convert_input(X)), EXPECTED)


def test_softmax_preserves_gaps_of_strided_host_out():
    buffer = np.full((15, 20), 7, np.float32)
    sw.softmax(X, out=buffer[:, ::2])
    assert_within_tolerance(buffer[:, ::2], EXPECTED)
    assert (buffer[:, 1::2] == 7).all()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 0, 3)])
def test_softmax_returns_empty_result_for_empty_host_array(shape):
    assert sw.softmax(np.empty(shape, np.float32)).shape == shape


def test_array_function_results_have_expected_type_dtype_and_order():
    assert type(sw.logsumexp([0, 0])) is np.float64
    assert sw.softmax_entropy(X.astype("bfloat16")).dtype == np.float32
    assert sw.softmax(to_device(np.asfortranarray(X))).flags.f_contiguous


def test_softmax_returns_numba_array_for_numba_input():
    from numba import cuda

    x = cuda.to_device(X)
    result = sw.softmax(x)
    assert type(result) is type(x)
    assert_within_tolerance(result.copy_to_host(), EXPECTED)
    assert_within_tolerance(sw.logsumexp(x[2:], 0).copy_to_host(), references.logsumexp(X[2:], 0))
    assert sw.softmax(x, out=x) is x
    assert_within_tolerance(x.copy_to_host(), EXPECTED)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_softmax_returns_tensor_and_increments_version_of_out(torch, dtype):
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        x = torch.tensor(X).to(device, getattr(torch, dtype))
        result = sw.softmax(x.T, 0).T
        assert (result.dtype, result.device) == (x.dtype, x.device)
        assert_within_tolerance(result.float().cpu().numpy().astype(dtype), references.softmax(X.astype(dtype)))
        version = x._version
        assert sw.softmax(x, out=x) is x
        assert x._version > version


def test_losses_return_scalars_and_gradients_in_input_library(torch):
    assert type(sw.cross_entropy([0, 0], 1)) is type(sw.binary_cross_entropy_with_logits([0], [1])) is np.float64
    loss, grad = sw.cross_entropy_with_grad(X, LABELS.tolist())
    assert (type(loss), type(grad)) == (np.float32, np.ndarray)
    x = torch.tensor(X)
    version, (loss, grad) = x._version, sw.cross_entropy_with_grad(x, torch.tensor(LABELS), out=x)
    assert grad is x
    assert x._version > version
    assert_results_match((loss.numpy(), grad.numpy()), references.cross_entropy_with_grad(X, LABELS))


def test_softmax_rejects_requires_grad_unless_grad_is_disabled(torch):
    x = torch.tensor(X, requires_grad=True)
    with pytest.raises(ValueError, match=r"softwarp\.torch"):
        sw.softmax(x)
    with torch.no_grad():
        assert_within_tolerance(sw.softmax(x).numpy(), EXPECTED)


def test_softmax_is_correct_from_concurrent_threads():
    inputs = [X * scale for scale in range(1, 17)]
    arrays = list(map(to_device, inputs))
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(sw.softmax, arrays), strict=True):
            assert_within_tolerance(to_host(result), references.softmax(x))


@pytest.mark.needs_gpu
def test_softmax_launches_on_current_cupy_stream(cupy, streams):
    x = cupy.asarray(X)
    with cupy.cuda.Stream() as stream:
        sw.softmax(x)
    sw.softmax(x)
    assert streams == [stream.ptr, 0]


@pytest.mark.needs_gpu
def test_softmax_launches_on_stream_of_numba_input(streams):
    from numba import cuda

    stream = cuda.stream()
    with force_layout("split"):
        result = sw.softmax(cuda.to_device(X, stream))
    assert (streams, result.stream) == ([int(stream)] * 2, stream)
    assert_within_tolerance(result.copy_to_host(), EXPECTED)


@pytest.mark.needs_gpu
def test_softmax_launches_on_cuda_core_stream_of_numba_input(streams):
    from cuda.core import Device
    from numba import cuda

    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    result = sw.softmax(cuda.to_device(X, stream))
    host_result = result.copy_to_host()
    stream.sync()
    assert streams == [int(stream.handle)]
    assert_within_tolerance(host_result, EXPECTED)


@pytest.fixture
def stream_events(streams, monkeypatch):
    """Return the stream of each launch, and a pair (earlier stream, waiting stream) for each wait, in order."""
    record_event = mock.Mock(wraps=cuda_driver.cuEventRecord)
    wait_for_event = cuda_driver.cuStreamWaitEvent

    def record_wait(stream, event, flags):
        recorded_event, recorded_stream = record_event.call_args.args
        assert recorded_event is event
        streams.append((recorded_stream, stream))
        return wait_for_event(stream, event, flags)

    monkeypatch.setattr(cuda_driver, "cuEventRecord", record_event)
    monkeypatch.setattr(cuda_driver, "cuStreamWaitEvent", record_wait)
    return streams


@pytest.mark.needs_gpu
def test_softmax_synchronizes_with_stream_of_numba_out(stream_events):
    from numba import cuda

    x = cuda.to_device(X, cuda.stream())
    out = cuda.device_array_like(X, cuda.stream())
    sw.softmax(x, out=out)
    call_stream = int(x.stream)
    out_stream = int(out.stream)
    assert stream_events == [(out_stream, call_stream), call_stream, (call_stream, out_stream)]


@pytest.mark.needs_gpu
@pytest.mark.parametrize("is_output", [False, True])
def test_softmax_makes_cuda_array_interface_stream_wait(cupy, stream_events, is_output):
    with cupy.cuda.Stream(non_blocking=True) as array_stream:
        x = CudaInterfaceArray(cupy.asarray(X))
    with cupy.cuda.Stream(non_blocking=True) as call_stream:
        sw.softmax(x, out=x if is_output else None)
    call_stream.synchronize()
    assert stream_events[-2:] == [call_stream.ptr, (call_stream.ptr, array_stream.ptr)]


@pytest.mark.needs_gpu
@pytest.mark.parametrize("layout", ["shared_tile", "split"])
def test_softmax_replays_correctly_in_cuda_graph(cupy, layout):
    x, out = cupy.asarray(X * 0), cupy.asarray(X * 0)
    with force_layout(layout), cupy.cuda.Stream(non_blocking=True) as stream:
        sw.softmax(x, out=out)
        stream.begin_capture()
        sw.softmax(x, out=out)
        graph = stream.end_capture()
        x.set(X)
        graph.launch()
        assert_within_tolerance(out.get(), EXPECTED)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("sum_strategy", SUM_STRATEGIES)
def test_mean_loss_recounts_labels_in_cuda_graph_replay(cupy, sum_strategy):
    """The labels change after the capture, and the divisor with them, so the host cannot have counted it."""
    x, labels, replay_labels = cupy.asarray(X * 0), cupy.asarray(LABELS), np.where(LABELS % 3, LABELS, -100)
    with force_layout("shared_tile", sum_strategy), cupy.cuda.Stream(non_blocking=True) as stream:
        sw.cross_entropy_with_grad(x, labels)
        stream.begin_capture()
        results = sw.cross_entropy_with_grad(x, labels)
        graph = stream.end_capture()
        x.set(X)
        labels.set(replay_labels)
        for _ in range(2):  # a replay starts from the scratch memory of the previous one
            graph.launch()
            assert_results_match(
                tuple(result.get() for result in results), references.cross_entropy_with_grad(X, replay_labels)
            )


@pytest.mark.needs_gpu
def test_losses_upload_and_validate_host_targets_for_device_logits(cupy):
    x = cupy.asarray(X)
    for labels in (LABELS, LABELS.tolist()):
        loss = sw.cross_entropy(x, labels, weight=WEIGHT)
        assert (type(loss), loss.shape) == (cupy.ndarray, ())
        assert_results_match(loss, references.cross_entropy(X, LABELS, weight=WEIGHT))
    with pytest.raises(IndexError, match="target"):
        sw.cross_entropy(x, LABELS + 1)

    options = {"target": (X > 0).astype(np.float32), "weight": WEIGHT, "pos_weight": WEIGHT.tolist()}
    assert_results_match(
        sw.binary_cross_entropy_with_logits(x, **options), references.binary_cross_entropy_with_logits(X, **options)
    )


@pytest.mark.needs_gpu
def test_softmax_runs_on_input_device_and_rejects_out_on_another(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    result = sw.softmax(x)
    assert (result.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_within_tolerance(result.get(), EXPECTED)
    with pytest.raises(ValueError, match="out must be on GPU 1 as x is, not GPU 0"):
        sw.softmax(x, out=cupy.asarray(X))


@pytest.mark.needs_gpu
def test_cross_entropy_uploads_host_labels_on_stream_of_logits_device(cupy, streams):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
        logits_stream = cupy.cuda.Stream(non_blocking=True)
    copy = mock.Mock(wraps=cuda_driver.cuMemcpyHtoDAsync)
    with cupy.cuda.Device(1), logits_stream, cupy.cuda.Device(0), cupy.cuda.Stream(non_blocking=True):
        with mock.patch.object(cuda_driver, "cuMemcpyHtoDAsync", copy):
            loss = sw.cross_entropy(x, LABELS, weight=WEIGHT)
    logits_stream.synchronize()
    assert [call.args[3] for call in copy.call_args_list] + streams == [logits_stream.ptr] * 3
    assert_results_match(loss.get(), references.cross_entropy(X, LABELS, weight=WEIGHT))


class DLPackArray:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class CudaInterfaceArray:
    def __init__(self, array):
        self._owner = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize(
    ("wrap", "allocate"),
    [
        (DLPackArray, np.array),
        pytest.param(DLPackArray, to_device, marks=pytest.mark.needs_gpu),
        pytest.param(CudaInterfaceArray, to_device, marks=pytest.mark.needs_gpu),
    ],
)
def test_array_functions_accept_arrays_with_only_an_interchange_protocol(wrap, allocate):
    x = allocate(X)
    result = sw.softmax(wrap(x))
    assert type(result) is type(x)
    assert_within_tolerance(to_host(result), EXPECTED)
    expected = references.cross_entropy(X, LABELS, weight=WEIGHT)
    assert_results_match(sw.cross_entropy(x, wrap(allocate(LABELS)), weight=WEIGHT), expected)
    assert_results_match(sw.cross_entropy(wrap(x), LABELS, weight=DLPackArray(WEIGHT)), expected)
    out = wrap(x)
    if allocate is np.array and not np.from_dlpack(x).flags.writeable:
        pytest.skip("this NumPy imports every DLPack array as read-only")
    assert sw.softmax(out, out=out) is out
    assert_within_tolerance(to_host(x), EXPECTED)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("wrap", [DLPackArray, CudaInterfaceArray])
def test_softmax_writes_protocol_array_on_its_own_device(cupy, wrap):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
        wrapped = wrap(x)
    sw.softmax(wrapped, out=wrapped)
    assert_within_tolerance(x.get(), EXPECTED)


@pytest.mark.needs_gpu
def test_softmax_rejects_read_only_cuda_array_interface_as_out(cupy):
    x = CudaInterfaceArray(cupy.asarray(X))
    x.__cuda_array_interface__["data"] = x.__cuda_array_interface__["data"][0], True
    with pytest.raises(ValueError, match="out must be writable"):
        sw.softmax(x, out=x)


@pytest.mark.needs_gpu
def test_array_functions_reject_mixed_host_and_device_arrays(cupy):
    with pytest.raises(TypeError, match="y must be a CuPy array on a GPU as grad is, but it is on the host"):
        sw.softmax_backward(cupy.asarray(X), X)
    with pytest.raises(TypeError, match="out must be on the host"):
        sw.softmax(X, out=cupy.asarray(X))
