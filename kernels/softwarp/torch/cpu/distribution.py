"""Computes the softmax of each row of a matrix, with the accuracy and the special values of `docs/accuracy.md`."""

from functools import cached_property

import torch
from torch import Tensor

from softwarp.torch.decompositions import compute_entropy
from softwarp.torch.rows import is_one
from softwarp.torch.scalars import Scalar


class Distribution:
    """Holds the softmax of `logits / temperature` along axis 1. Per-row values have the shape (rows, 1).

    With `allows_empty_rows`, a row with nothing above -inf has probabilities of 0, not NaN.
    """

    def __init__(self, logits: Tensor, temperature: Scalar = 1.0, allows_empty_rows: bool = False) -> None:
        self.logits = logits
        self.temperature = temperature
        self.max = logits.amax(1, keepdim=True) if logits.shape[1] else logits.sum(1, keepdim=True) - torch.inf
        self._allows_empty_rows = allows_empty_rows or not logits.shape[1]

    def _zero_empty_rows(self, row_values: Tensor) -> Tensor:
        return row_values.masked_fill(self.max.isneginf(), 0) if self._allows_empty_rows else row_values

    def shift_logits(self, logits: Tensor) -> Tensor:
        """Return `(logits - max) / temperature`. Subtracting first keeps the differences of large logits."""
        offset = self._zero_empty_rows(self.max)
        if is_one(self.temperature):
            return logits - offset
        return torch.add(offset / -2, logits, alpha=0.5).mul_(2 / self.temperature)  # halving prevents overflow

    def merge_shards(self, maxima: Tensor, log_sums: Tensor) -> "Distribution":
        """Renormalize over the classes of all shards, given each one's `max` and `log_sum` in a column.

        Return the distribution over the shards.
        """
        shard_maxima = Distribution(maxima, self.temperature)
        shard_distribution = Distribution(shard_maxima.shifted + log_sums)
        self.max = shard_maxima.max
        self.log_sum = shard_distribution.max + shard_distribution.log_sum
        return shard_distribution

    @cached_property
    def shifted(self) -> Tensor:
        return self.shift_logits(self.logits)

    @cached_property
    def log_sum(self) -> Tensor:
        """Return the logarithm of the sum of `exp(shifted)`. Terms of 1 are summed separately: 1 + 1e-9 rounds to 1."""
        terms = self.shifted.exp()
        total = terms.sum(1, keepdim=True)
        fractions = terms.frac_().sum(1, keepdim=True)
        return self._zero_empty_rows((fractions + ((total - fractions).round_() - 1)).log1p_())

    @cached_property
    def log_p(self) -> Tensor:
        return self.shifted - self.log_sum

    @cached_property
    def p(self) -> Tensor:
        return self.log_p.exp()

    @cached_property
    def entropy(self) -> Tensor:
        return compute_entropy(self.log_p, 1)

    @cached_property
    def logsumexp(self) -> Tensor:
        return torch.where(self.max.isinf(), self.max, self.max / self.temperature + self.log_sum)


def multiply_unless_zero(factor: Tensor, values: Tensor) -> Tensor:
    """Return the product, in which a `factor` of 0 times an infinite value is 0."""
    product = factor * values
    return product.masked_fill_((factor == 0) & values.isinf(), 0) if product.sum().isnan() else product


def scale_rows(values: Tensor, factor: Tensor) -> Tensor:
    """Multiply by a float64 `factor`, in float64 if it overflows the dtype of `values`, so that 0 stays 0."""
    rounded_factor = factor.to(values.dtype)
    return values * rounded_factor if rounded_factor.isfinite().all() else values.double() * factor
