"""Defines `check`, which runs a user's function on each category of edge cases."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

from softwarp_harness import options
from softwarp_harness.benchmarking.backends import Backend
from softwarp_harness.benchmarking.isolation import InProcessWorker, Worker, open_worker
from softwarp_harness.cases import KERNEL_OPERATIONS, Case
from softwarp_harness.cases.definitions import Definition, make_definition
from softwarp_harness.cases.loading import FunctionSource, get_function_name, reject_cuda_file
from softwarp_harness.cases.preconditions import Preconditions
from softwarp_harness.checking.edge_cases import CATEGORIES, ORDINARY_WIDTH, CaseFactory, EdgeCase, UserCaseFactory
from softwarp_harness.checking.findings import CheckError, Finding, Report
from softwarp_harness.checking.hints import WidthTest, suggest_multiple, suggest_precondition, suggest_product_dtype
from softwarp_harness.checking.instrumentation import enable_line_info
from softwarp_harness.checking.run_case import Failure, FailureType, FunctionUnderTest, run_case
from softwarp_harness.checking.shrink import shrink_case
from softwarp_harness.common.choices import match_choice
from softwarp_harness.common.processes import CallTimeoutError, CrashError
from softwarp_harness.implementations import Implementation, user
from softwarp_harness.implementations.arguments import describe_library_rejections, list_candidate_libraries
from softwarp_harness.implementations.interchange import LIBRARIES
from softwarp_harness.tracking.project import find_preconditions

DEFAULT_SECONDS = 60  # for each growing category, where there is no GPU
_MAX_SIMULATED_ROWS = 1025  # 70000 rows would take minutes
_CALL_TIMEOUT_SECONDS = 120  # including compilation
_GRACE_SECONDS = 2  # for a call that is running when `--seconds` expires
_OPERATION_ALIASES = {
    "logsoftmax": "log_softmax",
    "log_sum_exp": "logsumexp",
    "entropy": "softmax_entropy",
    "binary_cross_entropy": "binary_cross_entropy_with_logits",
}


def check(
    function: FunctionSource,
    operation: str | None = None,
    *,
    dtypes: object = (),
    arrays: str | None = None,
    skip: Iterable[str] = (),
    reference: FunctionSource | None = None,
    inputs: FunctionSource | None = None,
    product_dtype: str | None = None,
    params: Mapping[str, object] | None = None,
    seconds: float | None = None,
    races: bool = True,
    arch: str | None = None,
    multiple_of: int | None = None,
    max_columns: int | None = None,
) -> Report:
    """Run `function` on edge cases, and compare its results with a reference.

    Parameters
    ----------
    function : callable or str
        A function that takes arrays and returns the result, or ``"FILE.py:NAME"``.
    operation : str, optional
        The operation that it computes. The default is the longest operation name within the function's name.
    dtypes : dtype, str or iterable, optional
        The input dtypes. The default is float32.
    arrays : {"numba", "cupy", "torch", "numpy"}, optional
        The array library. The default is the first parameter's annotation, or else the first library that works.
    skip : iterable of str, optional
        The categories to omit, from ``softwarp check --help``.
    reference, inputs : callable or str, optional
        A NumPy function that defines your own operation, and ``inputs(rng, shape, dtype)`` for its arguments.
    product_dtype : {"tf32", "f16", "bf16"}, optional
        With `reference`, the format to which `function` may round the factors of a matrix product.
    params : mapping, optional
        The values to try for each keyword of `function`, such as ``{"block": [64, 128]}``.
    seconds : float, optional
        The time limit for each category.
    races : bool, default True
        Whether the emulator detects races on global memory.
    arch : str, optional
        An emulated GPU, such as ``"sm_80"``, to use even if a real one is present.
    multiple_of, max_columns : int, optional
        The function's preconditions: every width, and the offset and row stride of a view, is a multiple of
        `multiple_of` elements, and no width exceeds `max_columns`. The defaults are those of ``[tool.softwarp]``.

    Returns
    -------
    Report
        The findings, if the function passes.

    Raises
    ------
    CheckError
        If the function has a fault, or a category reaches its time limit.
    ValueError
        If an argument is invalid, or the function cannot run on an ordinary input.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    preconditions = find_preconditions(function).override(multiple_of, max_columns)
    with open_worker([function, reference, inputs], arch) as (backend, worker, sources):
        session = Session(
            sources[0],
            operation,
            dtypes=dtypes,
            arrays=arrays,
            skip=skip,
            definition=make_definition(sources[1], sources[2], product_dtype),
            params=params,
            seconds=seconds,
            races=races,
            preconditions=preconditions,
            name=get_function_name(function),
        )
        session.load_function(worker, backend)
        list(session.run_categories())
    if session.report.faults or session.report.cut_short:
        raise CheckError(session.report)
    return session.report


class Session:
    """Runs one check of one function. The constructor validates the options, before any worker process starts."""

    def __init__(
        self,
        function: FunctionSource,
        operation: str | None = None,
        *,
        dtypes: object = (),
        arrays: str | None = None,
        skip: Iterable[str] = (),
        definition: Definition | None = None,
        params: Mapping[str, object] | Iterable[str] | None = None,
        seconds: float | None = None,
        races: bool = True,
        preconditions: Preconditions | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(function, str):
            reject_cuda_file(function)
        name = name or str(function)
        skipped = options.parse_list(partial(match_choice, "category", choices=CATEGORIES), skip)
        if definition:
            operation = operation or definition.name
            applicable = [key for key, category in CATEGORIES.items() if not category.is_builtin_only]
        else:
            operation = options.parse_operation(operation) if operation else _infer_operation(name)
            if operation not in KERNEL_OPERATIONS:
                raise ValueError(f"--operation must be one of {', '.join(KERNEL_OPERATIONS)}: got {operation!r}")
            applicable = [key for key, item in CATEGORIES.items() if operation.startswith(item.operation_prefixes)]
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"--seconds must be 0 or more: got {seconds}")
        self._categories = [key for key in applicable if key not in skipped]
        if not self._categories:
            raise ValueError(f"--skip must leave at least one category: got {', '.join(skipped)}")
        self._dtypes = options.parse_list(options.parse_dtype, dtypes) or ["float32"]
        self._loader = partial(_load_user_code, function, arrays, options.parse_params(params), definition)
        self._definition = definition
        self._preconditions = preconditions or Preconditions()
        self._requested_seconds = seconds
        self._has_time_limit = seconds is not None and math.isfinite(seconds)
        self._compile_seconds: dict[tuple[str, str | None, str], float] = {}  # by variant, library and dtype
        self._detects_races = races
        self._is_device_lost = False
        self.report = Report(name, operation)

    def load_function(self, worker: Worker, backend: Backend) -> None:
        """Load the function in `worker` and select its array library. Raise ValueError if it cannot be checked."""
        self._worker = worker
        self._backend = backend
        default_seconds = DEFAULT_SECONDS if backend.emulated_gpu or backend.is_simulator else math.inf
        self._seconds = default_seconds if self._requested_seconds is None else self._requested_seconds
        worker.timeout_seconds = max(_CALL_TIMEOUT_SECONDS, 2 * self._seconds if math.isfinite(self._seconds) else 0)
        self._variants, self._input_names = worker.load_user_code(self._loader)
        declared_library = self._variants[0].library
        self._library = declared_library or self._detect_library()
        self.report.environment = f"{worker.describe_hardware()['name']}, with {LIBRARIES[self._library]} arrays"
        if not declared_library:
            self.report.environment += " (auto-detected; --arrays overrides it)"
        if widths := str(self._preconditions):
            self.report.environment += f", on {widths}"

    def run_categories(self) -> Iterator[Finding]:
        """Yield the finding of each category as it completes, and add it to `report`."""
        self.report.planned_count = len(self._variants) * len(self._dtypes) * len(self._categories)
        for variant in self._variants:
            function = FunctionUnderTest(variant._replace(library=self._library), self._detects_races)
            for dtype in self._dtypes:
                factory = self._make_factory(dtype)
                earlier_fault_count = len(self.report.faults)
                for category in self._categories:
                    finding = self._run_category(function, factory, category)
                    yield self.report.add_finding(
                        finding._replace(variant=variant.variant, input_names=factory.input_names)
                    )
                    if self._is_device_lost:
                        return
                    if category == "ordinary" and (finding.failure or finding.cut_short):
                        break
                    if finding.failure and finding.failure.type is FailureType.HANG:
                        break
                faults = self.report.faults[earlier_fault_count:]
                hint = suggest_precondition(self._preconditions, self._make_width_test(function, factory), faults)
                if not hint and faults and faults[0].failure and faults[0].failure.type is FailureType.WRONG_VALUE:
                    hint = self._worker.call_function(suggest_product_dtype, function, faults[0].trial)
                if hint and hint not in self.report.hints:
                    self.report.hints.append(hint)
                if self._is_device_lost:
                    return

    def _make_width_test(self, function: FunctionUnderTest, factory: CaseFactory) -> WidthTest:
        """Return a function that tests `function` on one width. Each test fails once `--seconds` has expired."""
        deadline = time.monotonic() + self._seconds

        @cache
        def passes_width(cols: int) -> bool:
            if self._is_device_lost or time.monotonic() > deadline:
                return False
            return not self._run_case(function, factory.make_random_case(2, cols), deadline=deadline)

        return passes_width

    def _make_factory(self, dtype: str) -> CaseFactory:
        if self._definition:
            case = Case(self.report.operation, dtype, (), self._definition)
            return UserCaseFactory(case, self._preconditions, self._input_names, self._worker.call_function)
        return CaseFactory(self.report.operation, dtype, self._preconditions)

    def _detect_library(self) -> str:
        """Return the first array library with which some variant raises no exception on the host."""
        factory = self._make_factory(self._dtypes[0])
        edge_case = _make_ordinary_case(factory)
        messages: dict[str, str] = {}
        functions = []
        for variant in self._variants:
            for library in self._worker.call_function(list_candidate_libraries):
                function = FunctionUnderTest(variant._replace(library=library), self._detects_races, True)
                self._compile_kernels(function, edge_case)
                failure = self._run_case(function, edge_case, deadline=time.monotonic() + self._seconds)
                if not failure or failure.type is not FailureType.EXCEPTION:
                    return library
                messages.setdefault(library, failure.message)
                functions.append(function)
        raise self._make_input_error(functions, factory, describe_library_rejections(messages))

    def _compile_kernels(self, function: FunctionUnderTest, edge_case: EdgeCase) -> None:
        """Under a time limit, load `function` and compile it for `edge_case` first, since the limit excludes both."""
        key = _get_compile_key(function, edge_case)
        if not self._has_time_limit or key in self._compile_seconds:
            return
        self._worker.load_user_code(self._loader)
        start_time = time.monotonic()
        if function.implementation.library != "numpy" and not self._backend.is_simulator:
            self._run_case(function, edge_case._replace(mode="launch"))
        self._compile_seconds[key] = time.monotonic() - start_time

    def _run_case(
        self,
        function: FunctionUnderTest,
        edge_case: EdgeCase,
        requires_finite: bool = False,
        deadline: float = math.inf,
    ) -> Failure | None:
        """Run `edge_case` in the worker. Under a time limit, kill the call soon after the monotonic `deadline`."""
        hang_timeout = self._worker.timeout_seconds
        # Another shape may need another compilation.
        grace_seconds = _GRACE_SECONDS + self._compile_seconds.get(_get_compile_key(function, edge_case), 0)
        timeout = max(deadline - time.monotonic(), 0) + grace_seconds if self._has_time_limit else math.inf
        self._worker.timeout_seconds = min(timeout, hang_timeout)
        try:
            failure = self._worker.call_function(run_case, function, edge_case, requires_finite)
        except CrashError as error:
            failure = Failure(FailureType.CRASH, str(error))
        except CallTimeoutError as error:
            failure = Failure(FailureType.TIME_LIMIT if timeout < hang_timeout else FailureType.HANG, str(error))
        finally:
            self._worker.timeout_seconds = hang_timeout
        if failure and failure.type in (FailureType.CRASH, FailureType.TIME_LIMIT, FailureType.HANG):
            self._worker.close()  # only a new process gets a new CUDA context
            self._compile_seconds.clear()
            self._is_device_lost = isinstance(self._worker, InProcessWorker)
        return failure

    def _run_category(self, function: FunctionUnderTest, factory: CaseFactory, category: str) -> Finding:
        self._compile_kernels(function, _make_ordinary_case(factory))
        is_growing = CATEGORIES[category].is_growing
        deadline = time.monotonic() + (self._seconds if is_growing or self._has_time_limit else math.inf)
        run_before_deadline = partial(self._run_case, function, deadline=deadline)
        finding = Finding(category, factory.dtype, was_run=False)
        is_simulated = self._backend.is_simulator and function.implementation.library != "numpy"
        previous_case = None
        seconds_per_element = 0.0
        edge_cases = CATEGORIES[category].generate_cases(factory)
        for edge_case in edge_cases:
            if previous_case and is_simulated and edge_case.case.shape[0] > _MAX_SIMULATED_ROWS:
                return finding._replace(note=f"the simulator is limited to {previous_case.shape_text}")
            start_time = time.monotonic()
            if previous_case and start_time + seconds_per_element * math.prod(edge_case.case.shape) > deadline:
                note = f"only up to {previous_case.shape_text}" if is_growing else "only some of its inputs"
                finding = finding._replace(cut_short=True, note=note)
                if not (is_growing and self._backend.emulated_gpu):
                    break
                edge_case = [edge_case, *edge_cases][-1]._replace(mode="launch")
            failure = run_before_deadline(edge_case, category == "ordinary")
            if not failure:
                finding = finding._replace(was_run=True)
                previous_case = edge_case
                if is_growing:
                    seconds_per_element = (time.monotonic() - start_time) / math.prod(edge_case.case.shape)
            elif failure.type is FailureType.TIME_LIMIT:
                note = f"on {edge_case.shape_text}, {failure.message}"
                return finding._replace(was_run=True, cut_short=True, note=note)
            elif category == "ordinary" and self._is_input_error(failure):
                raise self._make_input_error([function], factory, failure.message)
            elif failure.type is FailureType.DEFINITION_ERROR:
                note = f"skipped {edge_case.shape_text}, where {failure.message}"
                finding = finding._replace(note=finding.note or note)
            else:
                if failure.type not in (FailureType.HANG, FailureType.COMPILE_ERROR) and not self._is_device_lost:
                    edge_case, failure = shrink_case(edge_case, failure, run_before_deadline, factory)
                return Finding(category, factory.dtype, edge_case, failure)
        if is_growing and previous_case and str(self._preconditions) and not finding.note:
            return finding._replace(note=f"up to {previous_case.shape_text}")
        return finding

    def _is_input_error(self, failure: Failure) -> bool:
        """Return whether `failure` on the ordinary case makes the function impossible to check."""
        if failure.type is FailureType.EXCEPTION:
            return len(self._variants) == 1  # otherwise it is a finding, and the other variants are still checked
        return failure.type in (FailureType.WRONG_TYPE, FailureType.DEFINITION_ERROR)

    def _make_input_error(
        self, functions: Sequence[FunctionUnderTest], factory: CaseFactory, reason: str
    ) -> ValueError:
        """Return the error for an ordinary case that all `functions` reject, with a hint if its width is the cause."""
        edge_case = _make_ordinary_case(factory)
        width_tests = (self._make_width_test(function, factory) for function in functions)
        hints = (suggest_multiple(self._preconditions, test, min_multiple=2 * ORDINARY_WIDTH) for test in width_tests)
        reason += next((f"; {hint}" for hint in hints if hint), "")
        return ValueError(
            f"{self.report.name} cannot be checked as {self.report.operation}: "
            f"on an ordinary {edge_case.case.dtype} input of shape {edge_case.shape_text}, {reason}"
        )


def _load_user_code(
    source: FunctionSource, arrays: str | None, params: user.Params, definition: Definition | None
) -> tuple[list[Implementation], Sequence[str]]:
    """Return the variants of `source`, and the parameter names of the user's reference."""
    with enable_line_info():  # a kernel with a signature is compiled when its file is imported
        return user.load_variants([source], arrays, params), definition.load_input_names() if definition else ()


def _make_ordinary_case(factory: CaseFactory) -> EdgeCase:
    return next(CATEGORIES["ordinary"].generate_cases(factory))


def _get_compile_key(function: FunctionUnderTest, edge_case: EdgeCase) -> tuple[str, str | None, str]:
    return function.implementation.variant, function.implementation.library, edge_case.case.dtype


def _infer_operation(function_name: str) -> str:
    """Return the longest operation name within `function_name`, such as log_softmax for `fused_log_softmax_v2`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\d+|\W", "_", function_name.rpartition(":")[2]).lower()
    words = re.sub(r"(?<=_)bwd\b|(?<=_)bwd(?=_)", "backward", words)
    operations = {operation: operation for operation in KERNEL_OPERATIONS} | _OPERATION_ALIASES
    if matches := [name for name in operations if f"_{name}_" in f"_{words}_"]:
        return operations[max(matches, key=len)]
    raise ValueError(
        f"cannot infer the operation from the name {function_name!r}: "
        f"pass --reference, or --operation with one of {', '.join(KERNEL_OPERATIONS)}"
    )
