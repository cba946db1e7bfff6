"""Detects inefficiencies in the costs of a call, and suggests a fix for each."""

from collections.abc import Iterator
from typing import NamedTuple

from softwarp_harness.costs.counts import Costs

_MAX_TRAFFIC_RATIO = 1.25  # per ideal byte; rereading one of two equal arrays gives 1.5
_MAX_COALESCING_RATIO = 1.5  # a row that is only misaligned can reach this
_MAX_UNCOALESCED_BYTES = 0.15  # per ideal byte; a stride of 2 in one of four equal arrays gives 0.25
_MAX_REPEATED_ATOMIC_BYTES = 0.1  # per ideal byte; one atomic per float32 gives 1
_MAX_BANK_CONFLICT_RATIO = 1.5
_NEGLIGIBLE_WAVEFRONTS = 0.5  # per ideal byte; below this, bank conflicts cost no measurable time
# For a kernel that uses tensor cores, these replace the remedies. None omits the topic: a tiled matrix
# product rereads its factors, and may add its partial sums atomically, by design.
_TENSOR_CORE_REMEDIES = {
    "spills": "Use smaller tiles or more warps. From sm_90, Triton's code for a real GPU may not spill.",
    "uncoalesced accesses": "Copy tiles to shared memory, and give consecutive threads consecutive addresses.",
    "bank conflicts": "In CUDA C, pad each row of a shared tile by 16 bytes. In Triton, try other block sizes.",
    "contended atomics": None,
    "repeated accesses": None,
}


class Advice(NamedTuple):
    topic: str
    severity: float  # comparable only within one topic
    finding: str
    remedy: str


def generate_advice(costs: Costs, dtype: str) -> Iterator[Advice]:
    """Yield advice for each inefficiency in `costs`, which were counted on inputs of `dtype`."""
    remedies = _TENSOR_CORE_REMEDIES if costs.tensor_multiply_adds else {}
    for advice in _find_inefficiencies(costs, dtype):
        if remedy := remedies.get(advice.topic, advice.remedy):
            yield advice._replace(remedy=remedy)


def _find_inefficiencies(costs: Costs, dtype: str) -> Iterator[Advice]:
    if costs.float64_instructions and dtype != "float64":
        yield Advice(
            topic="float64",
            severity=costs.float64_instructions,
            finding=f"it executes {costs.float64_instructions:.2g} float64 instructions per ideal byte",
            remedy="The literal 0.0 is a float64 and promotes its expression: write float32(0) in Numba and 0.0f in C.",
        )
    stack_bytes = costs.stack_bytes if costs.used_stack_bytes is None else costs.used_stack_bytes
    if stack_bytes:
        yield Advice(
            topic="spills",
            severity=stack_bytes,
            finding=f"each thread uses {stack_bytes} bytes of stack, which is in global memory",
            remedy="Index local arrays only with constants, or hold fewer values per thread.",
        )
    if costs.coalescing and _is_uncoalesced(costs):
        yield Advice(
            topic="uncoalesced accesses",
            severity=costs.coalescing,
            finding=f"its warps access {costs.coalescing:.1f} times the minimum number of sectors",
            remedy="Give consecutive threads consecutive addresses.",
        )
    bank_conflicts = costs.bank_conflicts or 1
    if bank_conflicts > _MAX_BANK_CONFLICT_RATIO and costs.shared_wavefronts > _NEGLIGIBLE_WAVEFRONTS:
        yield Advice(
            topic="bank conflicts",
            severity=bank_conflicts,
            finding=f"its shared memory accesses take {bank_conflicts:.1f} times the minimum number of wavefronts",
            remedy="Pad each row of the shared array by one word, or give consecutive threads consecutive words.",
        )
    # The remaining topics are alternative explanations of excess traffic.
    atomic_bytes = costs.repeated_atomic_bytes or 0
    if atomic_bytes > _MAX_REPEATED_ATOMIC_BYTES:
        yield Advice(
            topic="contended atomics",
            severity=atomic_bytes,
            finding=f"its atomics on already updated addresses move {atomic_bytes:.2f} times the ideal bytes",
            remedy="Reduce within each block first, with warp shuffles for a sum or in shared memory for a histogram. "
            "Then issue one atomic per block and address.",
        )
    elif costs.launches > 1 and costs.distinct_sectors > _MAX_TRAFFIC_RATIO:
        yield Advice(
            topic="an extra pass",
            severity=costs.distinct_sectors,
            finding=f"its {costs.launches} launches move {costs.distinct_sectors:.2f} times the ideal bytes",
            remedy="Fuse the kernels, so that no intermediate array is written and read back.",
        )
    elif costs.requested_bytes > _MAX_TRAFFIC_RATIO:
        yield Advice(
            topic="repeated accesses",
            severity=costs.requested_bytes,
            finding=f"it requests {costs.requested_bytes:.2f} times the ideal bytes",
            remedy="A second pass hits the cache only if the data fits: keep reused values in registers.",
        )


def _is_uncoalesced(costs: Costs) -> bool:
    if costs.uncoalesced_bytes is None:  # run file format 3 lacks this cost
        return (costs.coalescing or 1) > _MAX_COALESCING_RATIO
    return costs.uncoalesced_bytes > _MAX_UNCOALESCED_BYTES
