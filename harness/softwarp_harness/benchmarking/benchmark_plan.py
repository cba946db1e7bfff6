"""Defines `bench`, and converts its options to the cases and the implementations to measure."""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence

from softwarp_harness import options
from softwarp_harness.benchmarking.backends import Backend, detect_backend
from softwarp_harness.benchmarking.isolation import Worker, open_worker
from softwarp_harness.benchmarking.runs import COPY, Run
from softwarp_harness.cases import DEFAULT_OPERATIONS, Case, presets
from softwarp_harness.cases.definitions import Definition, make_definition
from softwarp_harness.cases.loading import FunctionSource, get_function_name
from softwarp_harness.costs.scaling import check_emulated_size, scale_down_case
from softwarp_harness.implementations import COUNTED_PEERS, PEERS, SOFTWARP, Implementation, user


def bench(
    operation: str,
    *functions: FunctionSource,
    shapes: Iterable[tuple[int, ...] | str] = (),
    dtypes: Iterable[object] = (),
    presets: Iterable[str] = (),
    peers: Iterable[str] | None = None,
    arrays: str | None = None,
    reference: FunctionSource | None = None,
    inputs: FunctionSource | None = None,
    product_dtype: str | None = None,
    params: Mapping[str, object] | None = None,
    baseline: str | None = None,
    arch: str | None = None,
) -> Run:
    """Validate `functions`, softwarp and its peers, then time them on a GPU or count their costs in the emulator.

    Parameters
    ----------
    operation : str
        One of softwarp's operations or, with `reference`, a name for your own.
    *functions : callable or str
        Your implementations, each as a function or as ``"FILE.py:NAME"``.
    shapes, dtypes, presets, peers : iterable, optional
        The values of ``--shape``, ``--dtype``, ``--preset`` and ``--peer`` in ``softwarp bench --help``.
    arrays, reference, inputs, product_dtype, params, arch : optional
        As in `check`.
    baseline : str, optional
        The implementation that the other times are compared with. The default is the first.

    Returns
    -------
    Run
        The measurements. An implementation that fails is recorded there, and raises no exception.
    """
    if not isinstance(operation, str):
        raise ValueError(f"operation must be a string, before the functions: got {operation!r}")
    with open_worker([reference, inputs, *functions], arch) as (backend, worker, sources):
        cases, implementations = plan_benchmark(
            backend,
            worker,
            [operation],
            sources[2:],
            shapes=shapes,
            dtypes=dtypes,
            preset_names=presets,
            peers=peers,
            arrays=arrays,
            definition=make_definition(sources[0], sources[1], product_dtype),
            params=params,
        )
        run = Run(worker.describe_hardware(), baseline=choose_baseline(baseline, implementations))
        run.measurements += [worker.measure_case(case, implementations) for case in cases]
    return run


def plan_benchmark(
    backend: Backend,
    worker: Worker,
    operations: Iterable[str],
    functions: Sequence[FunctionSource] = (),
    *,
    shapes: Iterable[tuple[int, ...] | str] = (),
    dtypes: Iterable[object] = (),
    preset_names: Iterable[str] = (),
    peers: Iterable[str] | None = None,
    arrays: str | None = None,
    definition: Definition | None = None,
    params: Mapping[str, object] | Iterable[str] | None = None,
) -> tuple[list[Case], list[Implementation]]:
    """Return the cases and the implementations that the options select. `worker` must run on `backend`."""
    operation_names = options.parse_list(str.strip if definition else options.parse_operation, operations)
    dtype_names = options.parse_list(options.parse_dtype, dtypes)
    shape_list = options.parse_shapes(shapes)
    preset_list = options.parse_list(options.parse_preset, preset_names)
    peer_names = _list_default_peers(backend) if peers is None else options.parse_list(options.parse_peer, peers)
    param_values = options.parse_params(params)
    if definition:
        operation_names = operation_names or [definition.name]
        if not functions or (peers is not None and PEERS.keys() & peer_names):
            raise ValueError("--reference needs --with and excludes --peer: only your functions can implement it")
    if functions and len(operation_names) != 1:
        raise ValueError(f"--with needs exactly one operation, or --reference: got {len(operation_names)} operations")

    # A user-defined operation gets the shapes of softmax.
    cases = _list_cases(backend, ["softmax"] if definition else operation_names, dtype_names, shape_list, preset_list)
    cases = [case._replace(definition=definition) for case in cases]
    if gpu := backend.emulated_gpu:
        cases = [case if case.shape in shape_list else scale_down_case(case, gpu) for case in cases]
        for case in cases:
            check_emulated_size(case)

    implementations = []
    if functions or param_values:
        implementations = worker.load_user_code(user.load_variants, functions, arrays, param_values)
    if definition:
        worker.load_user_code(definition.load_input_names)
        cases = [case._replace(operation=operation_names[0]) for case in cases]
    else:
        implementations = [SOFTWARP, *implementations, *(PEERS[name] for name in peer_names if name in PEERS)]
    return list(dict.fromkeys(cases)), _make_names_unique(implementations)


def choose_baseline(text: str | None, implementations: Sequence[Implementation]) -> str:
    """Return the name of the implementation that `text` identifies, by its name, its function or its parameters."""
    names = [implementation.name for implementation in implementations]
    if text is None:
        return names[0]
    if text in names:
        return text
    short_name = get_function_name(text).replace(" ", "").lower()
    matches = [item.name for item in implementations if short_name in _list_short_names(item)]
    if len(matches) != 1:
        raise ValueError(
            f"--baseline {text!r} matches {len(matches)} implementations: expected one of {', '.join(matches or names)}"
        )
    return matches[0]


def _list_short_names(implementation: Implementation) -> set[str]:
    name = implementation.name.replace(" ", "").lower()
    names = {name, name.partition("[")[0]}  # with and without the parameters
    function_names = {name.rpartition(":")[2] for name in names}
    return {*names, *function_names, implementation.variant.replace(" ", "").lower()} - {""}


def _list_cases(
    backend: Backend, operations: list[str], dtypes: list[str], shapes: list[tuple[int, ...]], preset_names: list[str]
) -> list[Case]:
    """Return the requested cases, or the defaults of `backend` if `shapes` and `preset_names` are empty."""
    operation_names = operations or list(DEFAULT_OPERATIONS)
    dtype_names = dtypes or presets.DTYPES
    input_bytes = presets.SIMULATED_BYTES if backend.is_simulator else presets.LARGE_BYTES
    if cases := presets.list_requested_cases(operation_names, dtype_names, shapes, preset_names, input_bytes):
        return cases
    if backend.is_simulator:
        return presets.list_small_cases(operation_names, dtype_names)
    if backend.emulated_gpu:
        return presets.list_emulated_cases(operations, dtypes)
    return presets.list_timed_cases(operation_names, dtype_names, brief=not operations)


def _list_default_peers(backend: Backend) -> list[str]:
    if backend.emulated_gpu:
        return [name for name, package in COUNTED_PEERS.items() if importlib.util.find_spec(package)]
    return [] if backend.is_simulator else list(PEERS)


def _make_names_unique(implementations: list[Implementation]) -> list[Implementation]:
    by_name: dict[str, Implementation] = {}
    for implementation in implementations:
        name = implementation.name
        while name in by_name or name == COPY:
            name += "'"
        by_name[name] = implementation._replace(name=name)
    return list(by_name.values())


def require_gpu(purpose: str) -> None:
    """Raise RuntimeError, which names `purpose`, if kernels run in the simulator or the emulator."""
    backend = detect_backend()
    if backend.is_simulator:
        raise RuntimeError(f"{purpose} needs a GPU, and NUMBA_ENABLE_CUDASIM unset")
    if backend.emulated_gpu:
        raise RuntimeError(f"{purpose} needs a GPU, but this process uses the emulator, which cannot time kernels")
