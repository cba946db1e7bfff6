"""Plans the launches of the fused last layers in training and evaluation, for `softwarp warmup`."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from softwarp.spec.hardware import Hardware
from softwarp.spec.variants import Launch
from softwarp_harness.cases.presets import PRESETS
from softwarp_harness.costs.memory import HeadConfig, trace_fused_loss

_DEFAULT_FEATURE_COUNT = 4096
_PRESET_ROW_COUNTS = 2048, 8192, 32768  # with a large vocabulary, these get different schedules


def plan_last_layer(
    operation: str, dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]], presets: Sequence[str], hardware: Hardware
) -> Iterator[Launch]:
    """Yield the launches of `operation` with default options, with a trained head, a frozen head and no gradient."""
    loss = operation.removeprefix("linear_").removesuffix("_loss")
    for dtype, shape in product(dtypes, [*shapes, *_list_preset_shapes(presets)]):
        if len(shape) > 3:
            raise ValueError(
                f"{operation} takes ROWSxCLASSES or ROWSxFEATURESxCLASSES: got {'x'.join(map(str, shape))}"
            )
        feature_count = shape[1] if len(shape) == 3 else _DEFAULT_FEATURE_COUNT
        head = HeadConfig(shape[0], feature_count, shape[-1], getattr(torch, dtype))
        for is_frozen, uses_entropy in product((False, True), {False, loss == "token_stats"}):
            config = head._replace(is_frozen=is_frozen)
            yield from trace_fused_loss(loss, config, hardware, uses_entropy=uses_entropy).launches
        with torch.no_grad():
            launches = trace_fused_loss(loss, head, hardware).launches
        yield from launches


def _list_preset_shapes(presets: Sequence[str]) -> list[tuple[int, int]]:
    shapes = []
    for preset in presets:
        for size in PRESETS[preset]:
            shapes += [(row_count, size) for row_count in _PRESET_ROW_COUNTS] if isinstance(size, int) else [size]
    return shapes
