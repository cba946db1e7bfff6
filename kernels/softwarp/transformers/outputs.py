"""Rewrites the output of a patched model."""

from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

from softwarp.api.token_stats import TokenStats
from softwarp.transformers.deferred import DeferredLogits
from softwarp.transformers.lazy_tensor import LazyLogits

_TYPES_WITH_STATS: dict[type, type] = {}


class OutputTokenStats(TokenStats):
    """Also accepts its fields as one iterable, which is how Trainer and `DataParallel` rebuild every tuple."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "OutputTokenStats":
        return super().__new__(cls, *(args[0] if len(args) == 1 and not kwargs else args), **kwargs)


def replace_logits(output: Any, replace: Callable[[Any], Any]) -> Any:
    """Return `output` with `replace` applied to each placeholder for logits."""
    if isinstance(output, DeferredLogits | LazyLogits):
        return replace(output)
    if type(output) in (tuple, list):
        return type(output)(replace_logits(item, replace) for item in output)
    if isinstance(output, dict):
        for name, value in list(output.items()):
            output[name] = replace_logits(value, replace)
    return output


def add_token_stats(output: Any, token_stats: TokenStats) -> Any:
    """Return `output` with `token_stats` as its last item."""
    token_stats = OutputTokenStats(*token_stats)
    if isinstance(output, ModelOutput):
        _define_type_with_stats(type(output))
        return _TYPES_WITH_STATS[type(output)](**output, token_stats=token_stats)
    if isinstance(output, dict):
        return output | {"token_stats": token_stats}
    return (*output, token_stats) if isinstance(output, tuple) else (output, token_stats)


@torch.compiler.assume_constant_result
def _define_type_with_stats(base: type) -> None:
    """Define a subclass with a `token_stats` field. DDP and FSDP rebuild an output from its declared fields."""
    if base not in _TYPES_WITH_STATS:
        fields = [("token_stats", Any, None)]
        namespace = {"__reduce__": _reduce_output}
        _TYPES_WITH_STATS[base] = make_dataclass(base.__name__, fields, bases=(base,), namespace=namespace)


def _reduce_output(output: Any) -> tuple[Any, ...]:
    """Pickle `output` through its base class, since its own class cannot be imported."""
    items = {name: value for name, value in output.items() if name != "token_stats"}
    return add_token_stats, (type(output).__bases__[0](**items), output.token_stats)
