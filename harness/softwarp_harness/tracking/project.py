"""Reads the cases that a project lists under `[tool.softwarp]` in its pyproject.toml."""

import inspect
import json
import tomllib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, convert

from softwarp_harness import options
from softwarp_harness.cases import KERNEL_OPERATIONS
from softwarp_harness.cases.loading import FunctionSource, get_function_name
from softwarp_harness.cases.preconditions import Preconditions
from softwarp_harness.common.choices import match_choice
from softwarp_harness.emulator.gpus import DEFAULT_ARCHITECTURE, parse_architecture
from softwarp_harness.implementations import SOFTWARP_NAME

_Strings = Annotated[tuple[str, ...], Meta(min_length=1)]


class TrackedFunction(Struct, frozen=True, forbid_unknown_fields=True):
    """Holds one `[[tool.softwarp.track]]` table for a user's function. The fields are options of `softwarp bench`."""

    function: str
    operation: str | None = None
    reference: str | None = None
    inputs: str | None = None
    product_dtype: str | None = None
    arrays: str | None = None
    dtypes: _Strings = ("float32",)
    shapes: _Strings = ("256x4096",)
    timed_shapes: _Strings | None = None  # replaces `shapes` when timing on a GPU
    multiple_of: int = 1  # this and `max_columns` are options of `softwarp check`
    max_columns: int | None = None

    def __post_init__(self) -> None:
        if (self.operation is None) == (self.reference is None):
            raise ValueError(
                f"{self.function} needs either an operation or a reference: "
                f"got operation={self.operation!r} and reference={self.reference!r}"
            )
        if self.operation:
            options.parse_operation(self.operation)
        preconditions = self.preconditions
        for shape in self.parse_shapes(timed=False) + self.parse_shapes(timed=True):
            if preconditions.fit_width(shape[-1]) != shape[-1]:
                raise ValueError(f"the shapes of {self.function} must have {preconditions}: got {shape[-1]}")

    @property
    def preconditions(self) -> Preconditions:
        return Preconditions(self.multiple_of, self.max_columns)

    @property
    def name(self) -> str:
        return get_function_name(self.function)

    def parse_shapes(self, timed: bool) -> list[tuple[int, ...]]:
        return options.parse_shapes((timed and self.timed_shapes) or self.shapes)

    def format_case_name(self, dtype: str, shape: Sequence[int]) -> str:
        return f"{self.name} {dtype} {'x'.join(map(str, shape))}"

    def list_case_names(self, timed: bool = False) -> list[str]:
        dtypes = options.parse_list(options.parse_dtype, self.dtypes)
        return [self.format_case_name(dtype, shape) for dtype, shape in product(dtypes, self.parse_shapes(timed))]


class _TrackedLibrary(Struct, forbid_unknown_fields=True):
    """Holds one `[[tool.softwarp.track]]` table with `function = "softwarp"`."""

    function: str
    operation: str | _Strings
    dtypes: _Strings = ("float32",)
    widths: Annotated[tuple[Annotated[int, Meta(gt=0)], ...], Meta(min_length=1)] = (4096,)

    def list_case_names(self) -> list[str]:
        operations = options.parse_list(str.strip, self.operation)
        dtypes = options.parse_list(options.parse_dtype, self.dtypes)
        return [f"{operation} {dtype} {width}" for operation, dtype, width in product(operations, dtypes, self.widths)]


class _Settings(Struct, forbid_unknown_fields=True):
    track: list[dict[str, Any]] = []
    arch: str = DEFAULT_ARCHITECTURE
    record: str = "softwarp-costs.json"
    multiple_of: int = 1  # this and `max_columns` are the defaults for all of the project's functions
    max_columns: int | None = None


class _Pyproject(Struct):
    tool: dict[str, object] = {}


class Project(NamedTuple):
    """Holds the validated `[tool.softwarp]` settings of a project."""

    directory: Path  # paths in the settings are relative to it
    architecture: str
    record_name: str
    functions: list[TrackedFunction]
    library_cases: list[str]  # softwarp's own, such as "softmax bfloat16 4096"
    preconditions: Preconditions = Preconditions()  # of a function that is not tracked

    @property
    def record_path(self) -> Path:
        return self.directory / self.record_name

    def list_case_names(self) -> list[str]:
        return [*self.library_cases, *(case for function in self.functions for case in function.list_case_names())]

    def select_by_name(self, names: Sequence[str]) -> "Project":
        """Return a project with only the named operations and functions. A function's file may be omitted."""
        aliases = {function: {function.function, function.name.rpartition(":")[2]} for function in self.functions}
        choices = dict.fromkeys(
            [*(case.split()[0] for case in self.library_cases), *(function.name for function in self.functions)]
        )
        known_names = set(choices).union(*aliases.values())
        selected = {
            name if name in known_names else match_choice("tracked name", name, choices)
            for name in options.parse_list(str.strip, names)
        }
        return self._replace(
            functions=[function for function in self.functions if selected & {function.name, *aliases[function]}],
            library_cases=[case for case in self.library_cases if case.split()[0] in selected],
        )


def find_project(directory: Path) -> Project:
    """Load the nearest pyproject.toml in or above `directory`. Raise ValueError if it has no valid settings."""
    project = _load_nearest_project(directory)
    if project is None or not project.list_case_names():
        raise ValueError(
            f"found no [tool.softwarp] in a pyproject.toml in or above {directory}: list your functions, as in "
            '[[tool.softwarp.track]] with function = "mine.py:softmax" and operation = "softmax"'
        )
    return project


def find_current_project() -> Project:
    """Load the project of the working directory, and check that softwarp has kernels for its library cases.

    `find_project` omits this check because asv also runs the working tree's settings on older commits.
    """
    project = find_project(Path.cwd())
    for case in project.library_cases:
        operation = case.rsplit(" ", 2)[0]
        if operation not in KERNEL_OPERATIONS:
            raise ValueError(f"operation in [tool.softwarp] must have softwarp kernels of its own: got {operation!r}")
    return project


def find_preconditions(source: FunctionSource) -> Preconditions:
    """Return the preconditions of `source` in the pyproject.toml nearest to its file, or to the working directory."""
    if isinstance(source, str):
        specifier = source.strip()
        file_name, _, name = specifier.rpartition(":")
    else:
        function = inspect.unwrap(getattr(source, "func", source))  # type: ignore[arg-type]
        name = getattr(function, "__qualname__", "")
        specifier = f"{getattr(function, '__module__', '')}:{name}"
        file_name = function.__code__.co_filename if inspect.isfunction(function) else ""
    path = Path(file_name).expanduser().resolve()
    project = _load_nearest_project(path.parent if path.is_file() else Path.cwd())
    if project is None:
        return Preconditions()
    for tracked in project.functions:
        tracked_file, _, tracked_name = tracked.function.rpartition(":")
        if tracked.function == specifier or ((project.directory / tracked_file).resolve(), tracked_name) == (
            path,
            name,
        ):
            return tracked.preconditions
    return project.preconditions


def _load_nearest_project(directory: Path) -> Project | None:
    candidates = (parent / "pyproject.toml" for parent in (directory, *directory.parents))
    path = next(filter(Path.is_file, candidates), None)
    try:
        return _read_project(path) if path else None
    except ValueError as error:
        raise ValueError(f"cannot read [tool.softwarp] in {path}: {error}") from None


def _read_project(path: Path) -> Project | None:
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))  # Windows tools write a byte order mark
    table = convert(tomllib.loads(text), _Pyproject).tool.get("softwarp")
    if table is None:
        return None
    settings = convert(table, _Settings)
    defaults = Preconditions(settings.multiple_of, settings.max_columns)
    project = Project(path.parent, parse_architecture(settings.arch).architecture, settings.record, [], [], defaults)
    for entry in settings.track:
        if entry.get("function") == SOFTWARP_NAME:
            project.library_cases.extend(convert(entry, _TrackedLibrary).list_case_names())
        else:
            project.functions.append(convert(vars(defaults) | entry, TrackedFunction))
    case_names = project.list_case_names()
    if duplicates := [name for name in case_names if case_names.count(name) > 1]:
        raise ValueError(f"case {duplicates[0]} is listed twice")
    return project
