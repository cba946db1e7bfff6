"""Splits a call into chunks of rows, so that a formula's temporaries are small and stay in cache."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**18


def iterate_chunks(
    call: SimpleNamespace, inputs: dict[str, Tensor], row_count: int, column_count: int
) -> Iterator[tuple[slice, SimpleNamespace]]:
    """Yield each chunk's rows, and the arguments of `call` with those rows of `inputs` in place of the originals."""
    chunk_row_count = max(CHUNK_ELEMENTS // max(column_count, 1), 1)
    for start in range(0, row_count, chunk_row_count):
        rows = slice(start, start + chunk_row_count)
        yield rows, SimpleNamespace(**vars(call) | {name: tensor[rows] for name, tensor in inputs.items()})


def pack_local_partials(chunk: SimpleNamespace, *fields: Tensor) -> dict[str, Tensor]:
    """Return the result `local_partials`, in shape (rows, 1, fields). Each of `fields` has the shape (rows, 1)."""
    padding = 0, chunk.local_partials.shape[1] - len(fields)
    return {"local_partials": torch.nn.functional.pad(torch.stack(fields, 2), padding)}
