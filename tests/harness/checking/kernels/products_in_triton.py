"""A tiled matrix product and fused attention in Triton. `fault` injects a bug into each."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(a, b, c, m, n, k, a_strides, b_strides, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k - (FAULT == "skipped_term"), BLOCK):
        inner = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows * a_strides[0] + inner[None, :] * a_strides[1], (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(
            b + inner[:, None] * b_strides[0] + columns * b_strides[1], (inner[:, None] < k) & (columns < n), 0
        )
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b, fault=None):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = triton.cdiv(m, 32), triton.cdiv(n, 32)
    matmul_kernel[grid](a, b, c, m, n, k, a.stride(), b.stride(), BLOCK=32, FAULT=fault)
    return c


@triton.jit
def attention_kernel(
    q, k, v, out, query_count, key_count, scale, HEAD_SIZE: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    features = tl.arange(0, HEAD_SIZE)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    queries = tl.load(q + rows * HEAD_SIZE + features, rows < query_count, 0)
    running_max = tl.full((BLOCK,), -float("inf"), tl.float32)
    denominator = tl.zeros((BLOCK,), tl.float32)
    numerator = tl.zeros((BLOCK, HEAD_SIZE), tl.float32)
    for start in range(0, key_count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        offsets = indices[:, None] * HEAD_SIZE + features
        keys = tl.load(k + offsets, indices[:, None] < key_count, 0)
        values = tl.load(v + offsets, indices[:, None] < key_count, 0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        if FAULT != "unmasked_keys":
            scores = tl.where(indices[None, :] < key_count, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        correction = tl.exp(running_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        denominator = denominator * correction + tl.sum(weights, 1)
        numerator = tl.dot(weights.to(values.dtype), values, numerator * correction[:, None])
        running_max = new_max
    tl.store(out + rows * HEAD_SIZE + features, numerator / denominator[:, None], rows < query_count)


def attention(q: torch.Tensor, k, v, fault=None):
    q, k, v = (tensor.contiguous() for tensor in (q, k, v))
    out = torch.empty_like(q)
    query_count, head_size = q.shape
    attention_kernel[(triton.cdiv(query_count, 32),)](
        q, k, v, out, query_count, len(k), head_size**-0.5, HEAD_SIZE=head_size, BLOCK=32, FAULT=fault, num_warps=2
    )
    return out
