"""Makes a causal language model from Transformers compute its loss with `linear_cross_entropy`."""

from softwarp.transformers.patching import NotFusedWarning, patch

__all__ = ["NotFusedWarning", "patch"]
