"""Launches a plan's kernels on a GPU. A call only packs its addresses and numbers into a preallocated buffer."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from softwarp.planning.plan import Plan
from softwarp.runtime.cubins import get_arg_types, get_cubin
from softwarp.spec.arguments import Placeholder, iterate_leaves
from softwarp.spec.variants import Variant
from softwarp.system.driver import Gpu, check_result, push_context

_MAX_PORTABLE_CLUSTER_SIZE = 8
_CLUSTER_ERRORS = cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE, cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
_launch_kernel = cuda.cuLaunchKernel
_launch_with_config = cuda.cuLaunchKernelEx


class ClusterSizeError(RuntimeError):
    """The driver rejected a launch because the SMs of its stream cannot hold the kernel's cluster."""


@cache
def _load_kernel(gpu: Gpu, variant: Variant, arg_types: Any, arg_types_repr: str) -> Any:
    """Return the CUfunction of a kernel. `arg_types_repr` is for the cache key, since zeros of any dtype are equal."""
    with push_context(gpu.context):  # the module must outlive any green context
        module = check_result(cuda.cuModuleLoadData(get_cubin(variant, arg_types, gpu.hardware.target)))
        function = check_result(cuda.cuModuleGetFunction(module, variant.name.encode()))
        if variant.layout.cluster_size > _MAX_PORTABLE_CLUSTER_SIZE:
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            check_result(cuda.cuFuncSetAttribute(function, attribute, 1))
    return function


def _make_config(block_count: int, threads_per_block: int) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX = block_count
    config.blockDimX = threads_per_block
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    return config


def _make_overlapped_config(block_count: int, threads_per_block: int) -> Any:
    """Return the configuration of a programmatic dependent launch, which may start before the previous one ends."""
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = _make_config(block_count, threads_per_block)
    config.attrs = [attribute]
    config.numAttrs = 1
    return config


class Launcher(threading.local):
    """Holds the loaded kernels of a plan, and their parameter buffers. Construct and call it with `gpu` current.

    It is thread-local, because the driver reads the parameters after it has released the GIL.
    """

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        address_count = len(plan.operands)
        compute_dtype = np.dtype(plan.compute_dtype)
        buffer_format = struct.Struct(f"{address_count}q{plan.number_count}{compute_dtype.char}")
        buffer = ctypes.create_string_buffer(buffer_format.size)
        self._owned_objects: list[Any] = []  # the launches hold their raw addresses

        def get_parameter_address(leaf: int | Placeholder) -> int:
            if not isinstance(leaf, Placeholder):
                self._owned_objects.append(ctypes.c_int64(leaf))
                return ctypes.addressof(self._owned_objects[-1])
            if leaf.dtype == "int64":
                return ctypes.addressof(buffer) + 8 * leaf.index
            return ctypes.addressof(buffer) + 8 * address_count + compute_dtype.itemsize * leaf.index

        launches: list[tuple[Any, ...]] = []
        self.cluster_size = max((launch.variant.layout.cluster_size for launch in plan.launches), default=1)
        self._cluster_launches: list[tuple[Any, int, int]] = []
        for variant, block_count, argument in plan.launches:
            parameter_addresses = list(map(get_parameter_address, iterate_leaves(argument)))
            pointers = (ctypes.c_void_p * len(parameter_addresses))(*parameter_addresses)
            self._owned_objects.append(pointers)
            arg_types = get_arg_types(argument)
            function = _load_kernel(gpu, variant, arg_types, repr(arg_types))
            threads_per_block = variant.layout.threads_per_block
            # The first launch waits for the stream's earlier work, as any kernel does.
            is_overlapped = launches and variant.overlapped and gpu.supports_overlapped_launches
            config = _make_overlapped_config(block_count, threads_per_block) if is_overlapped else None
            launches.append((function, block_count, threads_per_block, config, ctypes.addressof(pointers)))
            if variant.layout.cluster_size > 1:
                self._cluster_launches.append((function, block_count, threads_per_block))
        self._state = buffer_format.pack_into, buffer, launches  # one thread-local lookup for each call

    def can_launch_clusters(self, stream: int) -> bool:
        """Ask the driver whether `stream` can run every cluster. A MIG instance or a green context may be too small."""
        for function, block_count, threads_per_block in self._cluster_launches:
            config = _make_config(block_count, threads_per_block)  # the kernel declares its own cluster size
            config.hStream = stream
            status, cluster_count = cuda.cuOccupancyMaxActiveClusters(function, config)
            if status in _CLUSTER_ERRORS or cluster_count == 0:  # the launch reports any other error
                return False
        return True

    def launch_kernels(self, stream: int, addresses: list[int], numbers: tuple[float, ...]) -> None:
        """Launch all kernels on `stream`, with the `addresses` of the plan's operands and the call's `numbers`."""
        pack_into, buffer, launches = self._state
        pack_into(buffer, 0, *addresses, *numbers)
        for function, block_count, thread_count, config, parameters in launches:
            if config is None:
                # For the default stream, None saves cuda.bindings the construction of a CUstream.
                result = _launch_kernel(
                    function, block_count, 1, 1, thread_count, 1, 1, 0, stream or None, parameters, 0
                )
            else:
                config.hStream = stream
                result = _launch_with_config(config, function, parameters, 0)
            if result[0]:
                if result[0] in _CLUSTER_ERRORS and self.cluster_size > 1:
                    raise ClusterSizeError(f"a cluster of {self.cluster_size} blocks failed with {result[0].name}")
                check_result(result)
