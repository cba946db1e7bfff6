"""The search times every candidate once, then the finalists repeatedly. A winner must be correct and clearly faster."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from statistics import median

from softwarp.planning import thresholds
from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import PolicyEntry
from softwarp.planning.layouts.problem import Problem
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp.runtime import cubins
from softwarp.spec.hardware import Hardware, Target
from softwarp.spec.variants import Launch
from softwarp_harness.benchmarking.measure import make_device_inputs, synchronize_device
from softwarp_harness.benchmarking.validation import validate_results
from softwarp_harness.cases import Case
from softwarp_harness.common.compilers import map_in_compilers
from softwarp_harness.common.processes import CallError, WorkerProcess, set_active_implementation
from softwarp_harness.implementations import run_softwarp
from softwarp_harness.implementations.warmup import deduplicate_launches, plan_case_launches
from softwarp_harness.tuning.candidates import list_candidates, list_hinted_choices
from softwarp_harness.tuning.policy_file import make_entry

MIN_SPEEDUP = 1.02
_MIN_HINT_SPEEDUP = 1.01  # over the same layout without the hint
_FINAL_REPEATS = 3
_CASES_PER_BATCH = 6  # compiled together, since starting the compilers takes seconds
_TIMEOUT_SECONDS = 60  # for one candidate, which is already compiled

type Candidate = LayoutChoice | None  # None is the layout that the planner selects now
type Timer = Callable[[str, Callable[[], object]], float]  # (name, function) -> seconds on the device


@dataclass
class Search:
    """A search holds the candidates, times and failures of one case."""

    case: Case
    problem: Problem
    candidates: list[Candidate]
    seconds: dict[Candidate, float] = field(default_factory=dict)  # from the latest round
    failures: dict[LayoutChoice, str] = field(default_factory=dict)  # a wrong result, an error, a crash or a hang

    @property
    def ranking(self) -> list[LayoutChoice]:
        choices = filter(None, self.seconds)
        return sorted(
            choices, key=lambda choice: self.seconds[choice] * (_MIN_HINT_SPEEDUP if choice.cache_hint else 1)
        )

    @property
    def winner(self) -> PolicyEntry | None:
        for choice in self.ranking[:1]:
            if self.seconds[None] >= MIN_SPEEDUP * self.seconds[choice]:
                return make_entry(self.problem, choice)
        return None

    def make_thresholds(self, candidate: Candidate) -> Thresholds:
        if candidate is None:
            return thresholds.THRESHOLDS
        # With a range of rows, the planner takes the entry even if it leaves SMs idle.
        entry = PolicyEntry(self.problem.footprint, (0, 1 << 62), (0, 1 << 62), candidate)
        return thresholds.THRESHOLDS._replace(policy=partial(_match_entry, entry))


def _match_entry(entry: PolicyEntry, problem: Problem, hardware: Hardware) -> list[PolicyEntry]:
    return [entry] if entry.applies_to(problem) else []


def start_search(case: Case, hardware: Hardware) -> Search:
    """Return the search for `case`. Raise ValueError if its operation has no row layout."""
    problems = []

    def record_problem(problem: Problem, hardware: Hardware) -> list[PolicyEntry]:
        problems.append(problem)
        return []

    with override_thresholds(thresholds.THRESHOLDS._replace(policy=record_problem)):
        plan_case_launches(case, hardware)
    if not problems or not problems[0].is_contiguous:
        raise ValueError(f"{case} has no layout to tune: name an operation over rows, such as softmax")
    return Search(case, problems[0], candidates=[None, *list_candidates(problems[0], hardware)])


def time_on_device(name: str, function: Callable[[], object]) -> float:
    from softwarp_harness.benchmarking.timing import time_interleaved

    return median(time_interleaved({name: function}).by_name[name].samples)


def run_searches(
    searches: Sequence[Search], hardware: Hardware, deadline: float, timer: Timer = time_on_device
) -> Iterator[Search]:
    """Yield each search as it completes. No batch of them starts after `deadline`, a `time.monotonic` value."""
    with closing(WorkerProcess()) as worker:
        worker.timeout_seconds = _TIMEOUT_SECONDS
        for batch in batched(searches, _CASES_PER_BATCH):
            if time.monotonic() >= deadline:
                return
            _compile_candidates(batch, hardware)
            for search in batch:
                _run_round(worker, search, timer, repeats=1)
                finalists = search.ranking[:2]
                hinted = list_hinted_choices(finalists[0], search.problem, hardware) if finalists else []
                search.candidates = [None, *finalists, *hinted]
            _compile_candidates(batch, hardware)
            for search in batch:
                _run_round(worker, search, timer, _FINAL_REPEATS)
                yield search


def _compile_candidates(searches: Sequence[Search], hardware: Hardware) -> None:
    """Fill the kernel cache on every core. A failure recurs when its candidate runs, and is reported then."""
    launches = []
    for search in searches:
        for candidate in search.candidates:
            with override_thresholds(search.make_thresholds(candidate)):
                launches += plan_case_launches(search.case, hardware)
    with suppress(BrokenExecutor):
        list(map_in_compilers(partial(_try_compile, hardware.target), deduplicate_launches(launches)))


def _try_compile(target: Target, launch: Launch) -> None:
    with suppress(Exception):
        cubins.get_cubin(launch.variant, cubins.get_arg_types(launch.argument), target)


def _run_round(worker: WorkerProcess, search: Search, timer: Timer, repeats: int) -> None:
    """Time the search's candidates. After one fails, the round restarts without it in a new process."""
    while True:
        by_name = {repr(candidate): candidate for candidate in search.candidates if candidate not in search.failures}
        overrides = {name: search.make_thresholds(candidate) for name, candidate in by_name.items()}
        try:
            seconds = worker.call_function(_measure_candidates, search.case, overrides, timer, repeats)
        except CallError as error:
            failed = by_name.get(error.active_implementation)
            if failed is None:
                raise RuntimeError(f"{search.case} fails with its current layout: {error}") from None
            search.failures[failed] = str(error)
        else:
            search.seconds = {by_name[name]: value for name, value in seconds.items()}
            return


def _measure_candidates(
    case: Case, overrides: Mapping[str, Thresholds], timer: Timer, repeats: int
) -> dict[str, float]:
    """Validate and time each candidate. This runs in a worker, since an illegal address destroys the CUDA context."""
    arrays = make_device_inputs(case)
    function = partial(run_softwarp, case, *arrays)
    samples: dict[str, list[float]] = {name: [] for name in overrides}
    for repeat in range(repeats):
        for name, override in overrides.items():
            set_active_implementation(name)
            with override_thresholds(override):
                results = function()
                synchronize_device()
                if repeat == 0 and (failure := validate_results(case, arrays, results).failure):
                    raise ValueError(f"its result is wrong: {failure}")
                del results
                samples[name].append(timer(name, function))
    return {name: median(values) for name, values in samples.items()}
