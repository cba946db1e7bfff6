from typing import Annotated

from rich.box import SIMPLE_HEAD
from rich.table import Table
from typer import Option

from softwarp_harness import options
from softwarp_harness.common.pytorch import import_torch
from softwarp_harness.terminal import RepeatedOption, exit_on_error, print_message, print_renderable

_DEFAULT_SHAPES = "2048x4096x128256", "8192x4096x128256", "32768x4096x128256", "8192x768x50257"
_MEGABYTE = 1_000_000


def memory(
    shape: Annotated[RepeatedOption, Option(help="Rows, features and classes, such as 8192x4096x128256.")] = None,
    dtype: Annotated[str, Option(help="The dtype of the layer, such as bf16.")] = "bfloat16",
    logits_dtype: Annotated[str | None, Option(help="The logits_dtype of the fused layer, such as f32.")] = None,
    limit: Annotated[
        str, Option(help="A memory_limit to try, in MB or with a unit, such as 1.5GB.", metavar="SIZE")
    ] = "512",
) -> None:
    """Measure the peak memory of the fused last layers, and of PyTorch's unfused functions. It needs no GPU."""
    with exit_on_error():
        shapes = options.parse_shapes(shape or _DEFAULT_SHAPES)
        if any(len(sizes) != 3 for sizes in shapes):
            raise ValueError(f"--shape must be rows, features and classes, such as 8192x4096x128256: got {shape}")
        dtype = options.parse_dtype(dtype)
        limit_bytes = options.parse_byte_count(limit)
        torch = import_torch("`softwarp memory`")
        from softwarp_harness.costs.memory import (
            LOSSES,
            HeadConfig,
            measure_fused_peak_bytes,
            measure_unfused_peak_bytes,
        )

        logits_dtype = logits_dtype and options.parse_dtype(logits_dtype)
        headers = "unfused", "fused", "frozen head", "90% ignored", f"limit {_format_megabytes(limit_bytes)}"
        table = Table("loss", "rows x features x classes", *headers, box=SIMPLE_HEAD)
        for column in table.columns[-len(headers) :]:
            column.justify = "right"
        for loss in LOSSES:
            for rows, features, classes in shapes:
                head = HeadConfig(rows, features, classes, getattr(torch, dtype))
                head = head._replace(logits_dtype=getattr(torch, logits_dtype) if logits_dtype else None)
                heads = head, head._replace(is_frozen=True), head._replace(ignored_fraction=0.9)
                peak_bytes = [
                    measure_unfused_peak_bytes(loss, head),
                    *(measure_fused_peak_bytes(loss, config) for config in heads),
                ]
                try:
                    limited_peak = _format_megabytes(measure_fused_peak_bytes(loss, head, memory_limit=limit_bytes))
                except ValueError:
                    limited_peak = "too low"
                table.add_row(loss, f"{rows}x{features}x{classes}", *map(_format_megabytes, peak_bytes), limited_peak)
    print_renderable(table)
    print_message(f"Peak MB of forward and backward in {dtype}, excluding the inputs, the loss and the gradients.")


def _format_megabytes(byte_count: int) -> str:
    megabytes = byte_count / _MEGABYTE
    return f"{megabytes:.0f}" if megabytes >= 10 else f"{megabytes:.2g}"
