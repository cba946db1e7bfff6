"""Measures cases in worker processes, so that an implementation that crashes or hangs does not end the run."""

import math
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import LifoQueue
from typing import Any

from softwarp_harness.benchmarking import hardware
from softwarp_harness.benchmarking.backends import Backend, choose_backend, detect_backend
from softwarp_harness.benchmarking.measure import measure_case
from softwarp_harness.benchmarking.runs import COPY, Measurement, Outcome
from softwarp_harness.cases import Case
from softwarp_harness.cases.loading import FunctionSource, load_function, serialize_function
from softwarp_harness.common.processes import CallError, CrashError, WorkerProcess
from softwarp_harness.implementations import Implementation


class Worker(WorkerProcess):
    """Loads a user's code and measures cases in a worker process."""

    def describe_hardware(self) -> dict[str, Any]:
        return self.call_function(hardware.describe_hardware)

    def load_user_code(self, loader: Callable[..., Any], *arguments: Any) -> Any:
        """Return `loader(*arguments)`, which imports the user's files. Raise any failure as ValueError."""
        try:
            return self.call_function(loader, *arguments)
        except CrashError as error:
            raise ValueError(f"your code could not be imported: {error}") from None
        except CallError as error:
            raise ValueError(str(error)) from None

    def measure_case(self, case: Case, implementations: Sequence[Implementation], timed: bool = True) -> Measurement:
        """Measure `case`. After a crash or a timeout, repeat it without the implementation that was running."""
        crashed_outcomes: dict[str, Outcome] = {}
        while True:
            remaining = [item for item in implementations if item.name not in crashed_outcomes]
            try:
                measurement = self.call_function(measure_case, case, remaining, timed)
                break
            except CallError as error:
                if error.active_implementation in ("", COPY):
                    raise RuntimeError(f"{case} could not be measured: {error}") from None
                crashed_outcomes[error.active_implementation] = Outcome("crashed", str(error))
        ordered_names = dict.fromkeys(item.name for item in implementations)
        measurement.outcomes = ordered_names | measurement.outcomes | crashed_outcomes
        return measurement


class InProcessWorker(Worker):
    """Runs each call in this process, with no timeout."""

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


@contextmanager
def open_worker(
    sources: Sequence[FunctionSource | None], arch: str | None = None
) -> Iterator[tuple[Backend, Worker, list[Any]]]:
    """Yield a backend, a worker on it, and `sources` in a form that this worker can load.

    The worker is the calling process, unless the emulator needs a new one.
    """
    backend = choose_backend(arch)
    if backend.environment:
        with closing(Worker(environment=backend.environment)) as worker:
            try:
                serialized = [None if source is None else serialize_function(source) for source in sources]
                worker.load_user_code(_unpickle_functions, serialized)
            except ValueError as error:
                message = f"{error}. The emulator runs in another process, so pass the function as FILE.py:NAME"
                if arch is not None:
                    raise ValueError(message) from None
                warnings.warn(f"{message}. The simulator is used instead.", RuntimeWarning, stacklevel=4)
            else:
                yield backend, worker, serialized
                return
        backend = detect_backend()
    yield backend, InProcessWorker(), list(sources)


def _unpickle_functions(sources: Sequence[FunctionSource | None]) -> None:
    for source in sources:
        if not isinstance(source, str | None):
            load_function(source)


def map_in_workers[Item, Result](
    task: Callable[[Worker, Item], Result],
    items: Sequence[Item],
    worker_count: int,
    environment: Mapping[str, str],
    deadline: float = math.inf,
    started_worker: Worker | None = None,
) -> Generator[Result, None, None]:
    """Yield `task(worker, item)` for `items` in order. Closing this generator closes all workers."""
    workers = [Worker(deadline, environment) for _ in range(worker_count - 1)]
    workers.append(started_worker or Worker(deadline, environment))
    idle_workers: LifoQueue[Worker] = LifoQueue()  # so that a started process is reused before a new one starts
    for worker in workers:
        idle_workers.put(worker)

    def run_task(item: Item) -> Result:
        worker = idle_workers.get()
        try:
            return task(worker, item)
        finally:
            idle_workers.put(worker)

    executor = ThreadPoolExecutor(len(workers))
    try:
        yield from executor.map(run_task, items)
    finally:
        for worker in workers:
            worker.cancel_calls()
        executor.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()
