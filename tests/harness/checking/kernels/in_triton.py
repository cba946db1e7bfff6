"""Defines correct kernels and incorrect launches of them. No argument is specialized, so each compiles once."""

import torch
import triton
import triton.language as tl
from definitions import EPS


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["x", "y"])
def gelu_kernel(x, y, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + offsets, offsets < size).to(tl.float32)
    inner = 0.7978845608 * (value + 0.044715 * value * value * value)
    tl.store(y + offsets, value * tl.sigmoid(2 * inner), offsets < size)


def gelu(x, block=256):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    gelu_kernel[(triton.cdiv(x.numel(), block),)](x.contiguous(), y, x.numel(), BLOCK=block)
    return y


@triton.jit(do_not_specialize=["cols"], do_not_specialize_on_alignment=["x", "weight", "y"])
def rms_norm_kernel(x, weight, y, cols, eps, BLOCK: tl.constexpr):
    """Normalize one row. The block has idle threads, whose sums of squares differ in the last bit."""
    offsets = tl.arange(0, BLOCK)
    row = tl.program_id(0) * cols
    value = tl.load(x + row + offsets, offsets < cols, 0.0)
    scale = tl.rsqrt(tl.sum(value * value) / cols + eps)
    tl.store(y + row + offsets, value * scale * tl.load(weight + offsets, offsets < cols), offsets < cols)


def rms_norm(x, weight, out):
    rms_norm_kernel[(len(x),)](x, weight, out, x.shape[1], EPS, BLOCK=triton.next_power_of_2(x.shape[1]))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["x", "y"])
def tuned_gelu_kernel(x, y, size, STORED: tl.constexpr, WAITS: tl.constexpr = False):
    """Store `STORED` elements of each block of 256. The autotuner prefers 256, which does the least work."""
    tl.static_assert(STORED <= 256)
    if WAITS:
        tl.extra.cuda.gdc_wait()
    gelu_kernel(x, y, size, 256)
    if STORED < 256:
        tl.debug_barrier()
        indices = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(y + indices, 0.0, (indices < size) & (tl.arange(0, 256) >= STORED))


def make_gelu(kernel, in_place=False, **launch_options):
    def launch_gelu(x):
        y = x.clone() if in_place else torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 256),)](y if in_place else x, y, x.numel(), **launch_options)
        return y

    return launch_gelu


def autotune_gelu(*stored_counts):
    configs = [triton.Config({"STORED": count}) for count in stored_counts]
    return triton.autotune(configs, key=["size"])(tuned_gelu_kernel)


gelu_autotuned = make_gelu(autotune_gelu(512, 256))  # the first does not compile, so the autotuner skips it
gelu_wrong_in_one_config = make_gelu(autotune_gelu(256, 1))
gelu_autotuned_in_place = make_gelu(autotune_gelu(256, 256), in_place=True)
gelu_with_gdc_wait = make_gelu(tuned_gelu_kernel, STORED=256, WAITS=True, launch_pdl=True)
gelu_without_gdc_wait = make_gelu(tuned_gelu_kernel, STORED=256, launch_pdl=True)
