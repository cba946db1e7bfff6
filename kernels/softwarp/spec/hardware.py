"""Holds the GPU properties that planning depends on."""

from typing import NamedTuple

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest load of one thread
SECTOR_BYTES = 32  # the unit in which memory is read and written
STATIC_SHARED_BYTES = 48 << 10  # of a block

type Target = tuple[int, int]  # a compute capability

AMPERE = (8, 0)  # older GPUs, such as the T4, need fallbacks for a few instructions
HOPPER = (9, 0)  # the first with clusters and programmatic dependent launch


class Hardware(NamedTuple):
    target: Target
    multiprocessor_count: int
    cluster_limit: int = 16  # the runtime lowers it if the driver reports that a cluster does not fit

    @property
    def max_cluster_size(self) -> int:
        if self.target < HOPPER:
            return 1
        # 16 is beyond the portable size: only the data-centre chips have it.
        return min(16 if self.target[0] in (9, 10) else 8, self.cluster_limit)


H100 = Hardware(target=HOPPER, multiprocessor_count=132)  # the GPU that the simulator plans for
