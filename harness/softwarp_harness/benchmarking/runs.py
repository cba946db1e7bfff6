"""Defines a benchmark run, and reads and writes it as JSON. The field names are the keys of run files."""

import hashlib
import json
import math
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field
from msgspec.structs import asdict

import softwarp
from softwarp_harness.benchmarking.hardware import get_software_versions
from softwarp_harness.cases import Case
from softwarp_harness.common.numbers import NonNegativeInt, Seconds
from softwarp_harness.common.outputs import FileFormat, write_atomically
from softwarp_harness.costs.counts import Costs
from softwarp_harness.implementations import SOFTWARP_NAME

FORMAT_VERSION = 4  # 3 has fewer costs, 2 also lacks `baseline` and `arrays`, and 1 has no costs
RUN_FILE = FileFormat("a run file", required_keys=("format", "hardware", "measurements"))
COPY = "copy"  # the name of the device-to-device copy in `outcomes`
Library = Literal["cupy", "torch", "numba", "numpy"]
Status = Literal["ok", "wrong", "missing", "unsupported", "refused", "crashed"]


def compute_source_digest(package: Path = Path(softwarp.__file__).parent) -> str:
    """Return the SHA-256 of the Python files in `package`, which identifies the measured code without git."""
    paths = sorted(package.rglob("*.py"), key=lambda path: path.relative_to(package).as_posix())
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in paths).encode()).hexdigest()


class Outcome(Struct, forbid_unknown_fields=True):
    """Holds the result of one implementation on one case.

    Attributes
    ----------
    status, note : str
        ``"ok"``, ``"unsupported"`` or the type of failure, and the failure's message.
    error : float or None
        The maximum relative error.
    samples : list of float
        The device time of each timed call, in seconds.
    wall : float or None
        The host time of one call in a loop of calls, in seconds.
    extra_bytes : int or None
        The peak device memory, excluding inputs and results.
    costs : Costs or None
        The emulator's counts.
    arrays : str or None
        The array library that a user's function received.
    """

    status: Status = "ok"
    note: str = ""
    error: float | None = None
    samples: list[Seconds] = field(default_factory=list)
    wall: float | None = None
    extra_bytes: NonNegativeInt | None = None
    costs: Costs | None = None
    arrays: Library | None = None

    def __post_init__(self) -> None:
        if self.error is not None and not math.isfinite(self.error):
            self.error = None  # JSON has no infinity

    def is_failure(self, name: str) -> bool:
        """Return whether `status` is a failure of implementation `name`. softwarp may lack an optional package."""
        return self.status not in ("ok", "unsupported") and (name, self.status) != (SOFTWARP_NAME, "missing")

    @property
    def seconds(self) -> float | None:
        """Return the median of `samples`, or None if the call was not timed."""
        return median(self.samples) if self.samples else None

    @property
    def spread(self) -> float:
        """Return half the interquartile range of `samples`, as a fraction of their median."""
        samples = sorted(self.samples)
        quartile_index = len(samples) // 4
        return (samples[-1 - quartile_index] - samples[quartile_index]) / 2 / median(samples)


class Measurement(Struct, forbid_unknown_fields=True):
    """Holds the outcomes of all implementations on one case.

    Attributes
    ----------
    operation, dtype, shape
        The case.
    ideal_bytes : int
        The memory traffic if each input is read once and each result is written once.
    outcomes : dict of str to Outcome
        The outcomes by implementation. ``"copy"`` is a device-to-device copy that moves `ideal_bytes`.
    sm_clock_mhz, throttled
        The SM clock after the timing, and the reasons why it was throttled.
    """

    operation: str
    dtype: str
    shape: Annotated[list[NonNegativeInt], Meta(min_length=1)]
    ideal_bytes: NonNegativeInt
    outcomes: dict[str, Outcome]
    sm_clock_mhz: NonNegativeInt | None = None
    throttled: list[str] = field(default_factory=list)

    @property
    def case(self) -> Case:
        return Case(self.operation, self.dtype, tuple(self.shape))

    def get_copy_rate_fraction(self, name: str) -> float | None:
        """Return the throughput of implementation `name` as a fraction of the copy's, if both were timed."""
        seconds = self.outcomes.get(name, Outcome()).seconds
        copy_seconds = self.outcomes.get(COPY, Outcome()).seconds
        return copy_seconds / seconds if copy_seconds and seconds else None


class Run(Struct, forbid_unknown_fields=True):
    """Holds the result of `bench`, which `save` writes as JSON and `load` reads.

    Attributes
    ----------
    hardware, software : dict
        The properties of the GPU, and the versions of the packages.
    format : int
        The version of the file format.
    created, source_digest : str
        The UTC start time in ISO 8601, and the SHA-256 of softwarp's sources.
    measurements : list of Measurement
        One item for each case.
    baseline : str
        The implementation that the other times are compared with.
    """

    hardware: dict[str, Any]
    format: int = FORMAT_VERSION
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    software: dict[str, str] = field(default_factory=get_software_versions)
    source_digest: str = field(default_factory=compute_source_digest)
    measurements: list[Measurement] = field(default_factory=list)
    baseline: str = SOFTWARP_NAME

    @property
    def emulated(self) -> bool:
        """Return whether the kernels ran in the emulator, and so have costs but no times."""
        return bool(self.hardware.get("emulated"))

    @property
    def capability(self) -> tuple[int, int] | None:
        """Return the compute capability of the real or emulated GPU, or None for the simulator."""
        digits = self.hardware.get("compute_capability")
        return divmod(int(digits), 10) if digits else None

    def list_failures(self, ignored_names: Collection[str] = ()) -> list[str]:
        """Return a message for each failed outcome, except those of the implementations in `ignored_names`."""
        return [
            f"{name} {outcome.status} on {measurement.case}: {outcome.note}"
            for measurement in self.measurements
            for name, outcome in measurement.outcomes.items()
            if name not in ignored_names and outcome.is_failure(name)
        ]

    def save(self, path: Path | str) -> None:
        """Write this run to `path` atomically. Raise ValueError if `path` holds a file of another format."""
        # msgspec's encoder rejects NumPy floats.
        text = json.dumps(asdict(self) | {"format": FORMAT_VERSION}, indent=1, default=asdict)
        write_atomically(Path(path), text + "\n", RUN_FILE)

    @classmethod
    def load(cls, path: Path | str) -> "Run":
        """Read the run file at `path`. Raise ValueError if it is unreadable, invalid or of a newer format."""
        try:
            fields = json.loads(Path(path).expanduser().read_bytes())  # this detects UTF-8, UTF-16 and a BOM
            version = convert(fields, _Header).format
            if version <= FORMAT_VERSION:
                convert(fields, _RequiredFields)
                run = convert(fields, cls)
                if run.emulated and not run.capability:
                    raise ValueError("`hardware` has `emulated` but no `compute_capability`")
                return run
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path} is not a valid run file ({error})") from None
        raise ValueError(f"{path} has format {version}, but this softwarp reads up to {FORMAT_VERSION}: upgrade it")


class _Header(Struct):
    format: int


class _RequiredHardwareFields(Struct):
    name: str
    compute_capability: Annotated[str, Meta(pattern=r"^\d*$")] | NonNegativeInt | None = None


class _RequiredFields(Struct):
    """Declares the fields that a run file must have, although they are optional in `Run`."""

    hardware: _RequiredHardwareFields
    measurements: list[object]
