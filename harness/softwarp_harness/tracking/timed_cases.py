"""Lists the cases whose device times are tracked in asv's results."""

from softwarp_harness.cases import OPERATIONS, Case
from softwarp_harness.cases.presets import DTYPES, LARGE_WIDTHS, PRESETS, make_large_case

TIMER_VERSION = "2"  # increment it when the timing method changes, which starts new asv series


def list_timed_series(operation: str) -> dict[tuple[str, str], Case]:
    """Return the default and preset cases of `operation`, keyed by dtype and size.

    A size is a shape such as "1x128256", or the width of a 256 MiB input.
    """
    default_sizes = (*LARGE_WIDTHS, *(size for preset in PRESETS.values() for size in preset))
    cases = {}
    for dtype in DTYPES:
        for size in OPERATIONS[operation].timed_shapes or OPERATIONS[operation].widths or default_sizes:
            if isinstance(size, int):
                cases[dtype, str(size)] = make_large_case(operation, dtype, size)
            else:
                cases[dtype, "x".join(map(str, size))] = Case(operation, dtype, size)
    return cases
