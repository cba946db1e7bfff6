"""Wraps a model's `forward` method, so that its head returns placeholders wherever a loss may follow."""

import inspect
import warnings
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from softwarp.torch import internals
from softwarp.torch.fused_linear.checks import validate_memory_limit
from softwarp.transformers.deferred import DeferredLogits
from softwarp.transformers.head import DeferringHead, find_unfusable_reason, is_tracing, prepare_for_compile
from softwarp.transformers.lazy_tensor import materialize_logits, unwrap_logits, wrap_logits
from softwarp.transformers.loss import CausalLoss
from softwarp.transformers.outputs import add_token_stats, replace_logits

_NOT_FUSED = "keeps its logits, and does not use softwarp's fused last layer"


class NotFusedWarning(UserWarning):
    """Warns that a patched model does not use softwarp's fused layer. It trains as it would without the patch."""


def patch[Model: nn.Module](model: Model, *, memory_limit: int | None = None, return_stats: bool = False) -> Model:
    """Make `model` compute its loss with `softwarp.torch.linear_cross_entropy`.

    In a call with `labels`, and in any training call, the output's logits are computed on their first use. If the
    head or the loss cannot be fused, one `NotFusedWarning` gives the reason.

    Parameters
    ----------
    model : torch.nn.Module
        A causal language model from Transformers. It may be wrapped, as by PEFT or `DistributedDataParallel`.
    memory_limit : int, optional
        The bound on the fused layer's temporary memory, in bytes.
    return_stats : bool
        Whether a call with `labels` adds `token_stats` to its output, as the last item. Its fields have the shape of
        `labels` and no gradient. Position `i` describes the logits at `i` against the label at `i + 1`.

    Returns
    -------
    torch.nn.Module
        `model` itself, modified in place. No other instance is affected.

    Notes
    -----
    These uses of the logits allocate none: a positive factor, a soft cap, an upcast, a move to another device,
    selecting or reshaping rows, `argmax(-1)`, `torch.nn.functional.cross_entropy` with labels, and `log_softmax(-1)`
    followed by `sum(-1)` or by a `gather` of up to 1024 classes for each row. Their gradient bypasses the logits, so
    `retain_grad` and hooks on those do not see it. Logits that have not been computed yet raise RuntimeError if the
    head's weight has been updated or resharded.

    Under `torch.compile`, `torch.func` and `DataParallel`, only training calls with `labels` are fused. With the last
    two, their logits are None.
    """
    memory_limit = validate_memory_limit(memory_limit)
    if not isinstance(return_stats, bool):
        raise TypeError(f"return_stats must be a bool: got {return_stats!r}")
    language_model = _find_language_model(model)
    loss_function = language_model.loss_function
    if loss_function is not ForCausalLMLoss and not isinstance(loss_function, CausalLoss):
        message = f"{type(language_model).__name__} is not patched: its loss_function is {loss_function!r}"
        warnings.warn(f"{message}, not ForCausalLMLoss", NotFusedWarning, stacklevel=2)
        return model
    language_model.loss_function = CausalLoss(memory_limit, return_stats)
    if _inspect_call not in internals.list_hooks(language_model):
        language_model.register_forward_pre_hook(_inspect_call, with_kwargs=True)
        _wrap_forward(language_model)
    return model


def _find_language_model(model: Any) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            return module
    raise TypeError(f"model must be a Transformers language model with a head: got {type(model).__name__}")


def _wrap_forward(model: Any) -> None:
    """Replace the instance's `forward`. A hook would miss direct calls of that method."""
    names = list(inspect.signature(model.forward).parameters)
    labels_index = names.index("labels") if "labels" in names else None
    model.forward = update_wrapper(partial(_run_patched_forward, model, model.forward, labels_index), model.forward)


def _inspect_call(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    prepare_for_compile(model.get_output_embeddings())  # doing it only in `forward` would recompile that
    if kwargs.get("fused_lm_head"):  # TRL's own `forward` then calls neither ours nor the head
        _warn_once(
            model,
            "uses TRL's own fused head, not softwarp's: the call has fused_lm_head=True. "
            "To use softwarp's, override the trainer's compute_loss to call the model without that argument",
        )
    if internals.is_replica(model):  # it shares the original's `forward`, which is bound to the original
        return args, kwargs | {"softwarp_replica": model}
    return None


def _run_patched_forward(
    model: Any, forward: Any, labels_index: int | None, /, *args: Any, softwarp_replica: Any = None, **kwargs: Any
) -> Any:
    if softwarp_replica is not None:
        model = softwarp_replica
        forward = partial(type(model).forward, model)
        if isinstance(model.loss_function, CausalLoss):  # each replica runs in its own thread
            model.loss_function = replace(model.loss_function)
    loss_function = model.loss_function
    if not isinstance(loss_function, CausalLoss) or kwargs.get("fused_lm_head"):
        return forward(*args, **kwargs)
    is_positional = labels_index is not None and labels_index < len(args)
    has_labels = (args[labels_index or 0] if is_positional else kwargs.get("labels")) is not None
    loss_function.token_stats = None
    if _should_defer_logits(model, has_labels, "num_items_in_batch" in kwargs):
        output = _call_with_deferred_logits(model, partial(forward, *args, **kwargs))
    else:
        output = forward(*args, **kwargs)
    token_stats = loss_function.token_stats
    loss_function.token_stats = None
    if token_stats is not None:
        return add_token_stats(output, token_stats)
    if loss_function.return_stats and has_labels:
        _warn_once(model, "returns no token_stats: it does not call its loss_function")
    return output


def _should_defer_logits(model: Any, has_labels: bool, has_divisor: bool) -> bool:
    """Return whether a loss may follow and can be fused. Trainer passes a divisor if it computes the loss itself."""
    is_training = model.training and torch.is_grad_enabled()
    if not (is_training or has_labels or has_divisor):
        return False
    reason = find_unfusable_reason(model.get_output_embeddings())
    if not (is_training and has_labels) and (is_tracing() or internals.is_replica(model)):
        if not is_training:
            return False
        reason = "it is called without labels under torch.compile, torch.func or DataParallel"
    if reason is not None:
        _warn_once(model, f"{_NOT_FUSED}: {reason}")
    return reason is None


def _call_with_deferred_logits(model: Any, call_forward: Any) -> Any:
    with DeferringHead(model, model.loss_function.memory_limit) as head_calls:
        output = call_forward()
    if not head_calls:
        reason = "it does not call its head, or calls it on a tensor subclass or in an autograd.Function"
        _warn_once(model, f"{_NOT_FUSED}: {reason}")
    elif any(head_call.is_computed for head_call in head_calls):
        _warn_once(model, f"{_NOT_FUSED}: it uses the logits outside of a scale, a soft cap and its loss_function")
    if internals.is_replica(model) or internals.is_transforming():  # gathering or unwrapping would compute the logits
        return replace_logits(output, _drop_fused_logits)
    for head_call in head_calls:
        head_call.checksums = head_call.compute_checksums()
        if torch.is_grad_enabled():
            reason = "its caller applies a function to output.logits that needs all their values"
            head_call.warn_unfused = partial(_warn_once, model, f"{_NOT_FUSED}: {reason}")
    return replace_logits(output, _convert_to_tensor)


def _drop_fused_logits(logits: Any) -> Any:
    logits = unwrap_logits(logits)
    is_unused = isinstance(logits, DeferredLogits) and logits.head_call.is_fused and not logits.head_call.is_computed
    return None if is_unused else materialize_logits(logits)


def _convert_to_tensor(logits: Any) -> Any:
    deferred = unwrap_logits(logits)
    is_lazy = isinstance(deferred, DeferredLogits) and not deferred.head_call.is_computed
    if not is_lazy:
        return materialize_logits(logits)
    return wrap_logits(deferred) if logits is deferred and not is_tracing() else logits  # from a compiled inner frame


def _warn_once(model: Any, message: str) -> None:
    loss_function = model.loss_function
    if isinstance(loss_function, CausalLoss) and message not in loss_function.issued_warnings:
        loss_function.issued_warnings.append(message)
        _warn(f"{type(model).__name__} {message}")


@torch.compiler.assume_constant_result  # it then runs while tracing, with no graph break
def _warn(message: str) -> None:
    warnings.warn(message, NotFusedWarning, stacklevel=3)
