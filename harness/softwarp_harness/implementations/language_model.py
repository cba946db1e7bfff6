"""A training step of a small decoder in eager PyTorch. Implementations differ only in the last layer and its loss."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from softwarp_harness.implementations.staging import Call, StagedFunction
from softwarp_harness.references.language_model import HEAD_COUNT, LAYER_COUNT, NORM_EPSILON

_LEARNING_RATE = 1e-4


def make_language_model_step(compute_linear_loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> StagedFunction:
    """Return one AdamW step whose loss is `compute_linear_loss(x, matrix, labels)`, with one row of `x` per token."""

    def prepare_call(tokens: Tensor, labels: Tensor, *initial_values: Tensor) -> Call:
        tokens = tokens.reshape(len(tokens), -1)
        embedding, head = (value.clone().requires_grad_() for value in initial_values[:2])
        blocks = [[value.clone().requires_grad_() for value in initial_values[2:]] for _ in range(LAYER_COUNT)]
        norm_weight = torch.ones_like(head[0], requires_grad=True)
        parameters = [embedding, head, norm_weight, *(weight for block in blocks for weight in block)]
        optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)

        def run_step() -> tuple[Tensor | None, ...]:
            x = functional.embedding(tokens, embedding)
            for block in blocks:
                x = _apply_block(x, *block)
            loss = compute_linear_loss(_normalize_rms(x, norm_weight).flatten(0, 1), head, labels.flatten())
            loss.backward()
            optimizer.step()
            results = loss.detach(), norm_weight.grad, head.grad
            optimizer.zero_grad()
            return results

        return run_step

    return StagedFunction(prepare_call)


def _normalize_rms(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, NORM_EPSILON)


def _apply_block(x: Tensor, qkv_weight: Tensor, out_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    qkv = functional.linear(_normalize_rms(x), qkv_weight).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
    query, key, value = qkv.unbind()
    attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), out_weight)
    return x + functional.linear(functional.silu(functional.linear(_normalize_rms(x), up_weight)), down_weight)
