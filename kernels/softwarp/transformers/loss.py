"""Computes Transformers' loss for causal language models with softwarp."""

import inspect
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss, fixed_cross_entropy

from softwarp.api.token_stats import TokenStats
from softwarp.torch import cross_entropy, linear_cross_entropy, token_stats
from softwarp.transformers.deferred import DeferredLogits
from softwarp.transformers.lazy_tensor import materialize_logits, unwrap_logits

# A keyword in `kwargs` that is one of these was added by a newer Transformers, whose own loss then handles the call.
_LOSS_PARAMETERS = {
    name for function in (ForCausalLMLoss, fixed_cross_entropy) for name in inspect.signature(function).parameters
} - {"source", "target", "kwargs"}


@dataclass
class CausalLoss:
    """Replaces `ForCausalLMLoss` as the `loss_function` of a patched model."""

    memory_limit: int | None
    return_stats: bool = False
    issued_warnings: list[str] = field(default_factory=list)
    token_stats: TokenStats | None = None  # of the last call, until the model's output takes them

    def __call__(
        self,
        logits: Tensor | DeferredLogits,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        logits = unwrap_logits(logits)
        target = shift_labels
        if target is None:  # each position predicts the next, and the last position is ignored
            target = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if any(name in _LOSS_PARAMETERS for name in kwargs):
            logits = materialize_logits(logits)
            if self.return_stats:
                rows = logits.detach().reshape(*target.shape, vocab_size)
                self.token_stats = token_stats(rows, target.to(logits.device), -1, ignore_index=ignore_index)
            kwargs |= {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index}
            return ForCausalLMLoss(logits, labels, vocab_size, shift_labels=shift_labels, **kwargs)
        divisor = num_items_in_batch
        if isinstance(divisor, Tensor):  # of shape (1,) under DataParallel
            divisor = divisor.to(logits.device).reshape(())
        elif divisor is not None:  # a divisor of 0 is valid only as a tensor
            divisor = torch.full((), divisor, device=logits.device)
        options: dict[str, Any] = {"ignore_index": ignore_index, "divisor": divisor, "dtype": torch.float32}
        options["return_stats"] = self.return_stats

        if isinstance(logits, DeferredLogits) and _is_fusable(logits, (target.numel(), vocab_size)):
            loss = logits.expression.run_fused(linear_cross_entropy, target.reshape(logits.shape[:-1]), **options)
            logits.head_call.is_fused = True
        else:
            rows = materialize_logits(logits).reshape(-1, vocab_size)
            loss = cross_entropy(rows, target.reshape(-1).to(logits.device), **options)
        if self.return_stats:
            loss, stats = loss
            self.token_stats = TokenStats(*(values.reshape(target.shape) for values in stats))
        loss = loss.to(logits.device)
        return loss.reshape(num_items_in_batch.shape) if isinstance(num_items_in_batch, Tensor) else loss


def _is_fusable(logits: DeferredLogits, expected_shape: tuple[int, int]) -> bool:
    if logits.head_call.is_computed or logits.expression.log_softmax_sign:
        return False
    return (prod(logits.shape[:-1]), logits.shape[-1]) == expected_shape
