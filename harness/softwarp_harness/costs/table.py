"""Formats costs as the columns of a terminal table."""

from collections.abc import Sequence

from softwarp_harness.costs.ceiling import compute_ceiling
from softwarp_harness.costs.counts import COST_METRICS, Costs

_COST_BY_HEADER = {
    "launches": "launches",
    "gaps": "launch_gaps",
    "bytes": "requested_bytes",
    "sectors": "distinct_sectors",
    "instr": "instructions",
    "f64": "float64_instructions",
    "special": "special_instructions",
    "shared": "shared_wavefronts",
    "regs": "registers",
    "stack": "stack_bytes",
    "fences": "gpu_fences",
    "waits": "load_waits",
}
HEADERS = (*_COST_BY_HEADER, "on an SM", "ceiling")
COST_LEGEND = """\
These are counts from the emulator, not times. Ideal bytes are one read of each input and one write of each result.
gaps: launches that cannot start until the previous one has finished.
Per ideal byte: requested bytes; bytes of each launch's distinct sectors; PTX instructions (all, float64 and special
  function); bytes of shared memory wavefronts.
Main launch: registers and stack bytes per thread; GPU-scope fences per warp; memory waits before the bulk loads;
  blocks resident on an SM, and the input bytes that they read.
ceiling: an upper bound on bandwidth for a large input, relative to a copy, and its bottleneck. It is not a prediction.
  It can exceed 100% because a copy does not reach peak memory bandwidth. A tensor-core kernel has none."""


def format_cost_cells(costs: Costs, capability: tuple[int, int], headers: Sequence[str] = HEADERS) -> list[str]:
    """Return the text of one table cell for each of `headers`."""
    ceiling = compute_ceiling(costs, capability)
    cells = {header: COST_METRICS[name].format_value(getattr(costs, name)) for header, name in _COST_BY_HEADER.items()}
    cells["on an SM"] = f"{costs.blocks_per_sm}, {costs.input_bytes_per_sm / 1e3:.0f}kB"
    cells["ceiling"] = f"{ceiling.copy_fraction:.0%} {ceiling.bottleneck}" if ceiling else "none"
    return [cells[header] for header in headers]
