"""Calls cut-cross-entropy's loss, for 16-bit inputs. Its filter that omits small gradient terms is disabled."""

from functools import partial

import cut_cross_entropy

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import make_autograd_step

_compute_linear_loss = partial(cut_cross_entropy.linear_cross_entropy, filter_eps=None)
linear_cross_entropy = make_autograd_step(_compute_linear_loss, leaf_count=2)
language_model_step = make_language_model_step(_compute_linear_loss)
