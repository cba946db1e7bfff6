"""Describes the GPUs that can be emulated. Their limits come from the CUDA programming guide."""

import re
from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20


class Gpu(NamedTuple):
    """Holds the name and hardware limits of one GPU model."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_bytes_per_sm: int
    max_threads_per_sm: int
    max_blocks_per_sm: int
    max_cluster_size: int
    l2_bytes: int
    max_clock_mhz: int

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)


GPUS = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("T4", (7, 5), 40, 64 * KIB, 1024, 16, 1, 4 * MIB, 1590),
        Gpu("A100", (8, 0), 108, 164 * KIB, 2048, 32, 1, 40 * MIB, 1410),
        Gpu("A10", (8, 6), 72, 100 * KIB, 1536, 16, 1, 6 * MIB, 1695),
        Gpu("L4", (8, 9), 58, 100 * KIB, 1536, 24, 1, 48 * MIB, 2040),
        Gpu("H100", (9, 0), 132, 228 * KIB, 2048, 32, 16, 50 * MIB, 1980),
        Gpu("B200", (10, 0), 148, 228 * KIB, 2048, 32, 16, 126 * MIB, 1965),
        Gpu("RTX 5090", (12, 0), 170, 100 * KIB, 1536, 24, 8, 96 * MIB, 2407),
    )
}
DEFAULT_ARCHITECTURE = "sm_90"

_CAPABILITY_BY_MODEL = {gpu.name.lower().replace(" ", ""): gpu.capability for gpu in GPUS.values()}
_CAPABILITY_BY_MODEL |= {"h200": (9, 0), "l40s": (8, 9)}


def parse_capability(text: str) -> tuple[int, int] | None:
    """Return the compute capability in `text`, such as "sm_90", "9.0" or "H100", or None if it names none."""
    name = re.sub(r"[-_. ]", "", text.strip().lower())
    match = re.fullmatch(r"(?:sm|compute)?(\d{1,2})(\d)[af]?", name)
    return (int(match[1]), int(match[2])) if match else _CAPABILITY_BY_MODEL.get(name)


def parse_architecture(text: str) -> Gpu:
    """Return the emulated GPU with the compute capability in `text`, or raise ValueError if there is none."""
    capability = parse_capability(text)
    for gpu in GPUS.values():
        if gpu.capability == capability:
            return gpu
    choices = ", ".join(f"{architecture} ({gpu.name})" for architecture, gpu in GPUS.items())
    raise ValueError(f"there is no emulated architecture {text!r}: choose from {choices}")
