"""Tests `bench`, its validation, its options and its run files."""

import json
import textwrap
from functools import partial

import numpy as np
import pytest

import softwarp
from softwarp.system import driver
from softwarp_harness import Run, bench
from softwarp_harness.benchmarking import hardware, measure, validation
from softwarp_harness.benchmarking.backends import detect_backend
from softwarp_harness.benchmarking.benchmark_plan import plan_benchmark
from softwarp_harness.benchmarking.isolation import InProcessWorker, Worker
from softwarp_harness.benchmarking.runs import Measurement, Outcome
from softwarp_harness.cases import OPERATIONS, Case
from softwarp_harness.cases.definitions import Definition
from softwarp_harness.implementations import PEERS, SOFTWARP, Implementation
from softwarp_harness.options import parse_byte_count, parse_dtype, parse_shapes, split_functions
from synthetic_runs import assert_one_line_error, invoke_cli

ONE_CASE = ["bench", "softmax", "--shape", "40x10", "--dtype", "f32"]
IS_TIMED = not driver.is_simulating() and not hardware.is_emulating()
MEMORY_BOUND = [name for name, spec in OPERATIONS.items() if not spec.multiplies_matrices]
USER_FUNCTION = Implementation("user", None, None, is_user_function=True)
UNSUPPORTED = {"PyTorch": {"training_step"}, "CuPy": {"torch_cross_entropy", "vocab_parallel_cross_entropy"}}


@pytest.mark.gpu
def test_bench_command_prints_and_saves_the_run(tmp_path):
    result = invoke_cli(*ONE_CASE, "--peer", "cupy,quack", "--json", tmp_path / "run.json")
    assert result.exit_code == 0, result.output
    assert ("measures no times" in result.output) == driver.is_simulating()
    assert ("GB/s" in result.output, "ceiling" in result.output) == (IS_TIMED, hardware.is_emulating())
    run = Run.load(tmp_path / "run.json")
    (measurement,) = run.measurements
    assert (run.format, measurement.shape, measurement.ideal_bytes) == (4, [40, 10], 3200)
    assert run.hardware["name"] in result.output
    assert 0 < measurement.outcomes["softwarp"].error < 2e-5
    assert measurement.outcomes["quack"].status in ("missing", "refused")
    timed = {name for name, outcome in measurement.outcomes.items() if len(outcome.samples) >= 10}
    assert timed == ({"softwarp", "CuPy", "copy"} if IS_TIMED else set())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "operation", [*MEMORY_BOUND, *(sorted(OPERATIONS.keys() - MEMORY_BOUND) if driver.is_simulating() else ())]
)
@pytest.mark.usefixtures("few_threads")
def test_measure_case_accepts_softwarp_and_a_peer_on_every_operation(operation, monkeypatch):
    """Validate in chunks and on repeated rows, as for a large input. In the simulator, the peer is PyTorch."""
    monkeypatch.setattr(measure, "_MAX_GENERATED_ELEMENTS", 0)
    monkeypatch.setattr(validation, "_CHUNK_ELEMENTS", 150)
    peer = PEERS["PyTorch" if driver.is_simulating() else "CuPy"]
    pytest.importorskip(peer.library)
    if OPERATIONS[operation].library:
        pytest.importorskip("torch")
    softwarp_outcome, peer_outcome = measure.measure_case(
        Case(operation, "float32", (40, 10)), [SOFTWARP, peer], False
    ).outcomes.values()
    if (
        softwarp_outcome.status == "missing" and OPERATIONS[operation].library and not driver.is_simulating()
    ):  # PyTorch has no GPU
        pytest.skip(softwarp_outcome.note)
    assert softwarp_outcome.status == "ok", softwarp_outcome.note
    assert peer_outcome.status == ("unsupported" if operation in UNSUPPORTED[peer.name] else "ok"), peer_outcome.note


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_measure_case_accepts_a_peers_gradient_when_a_probability_is_near_one(dtype):
    torch = pytest.importorskip("torch")
    if not driver.is_simulating() and not hardware.is_emulating() and not torch.cuda.is_available():
        pytest.skip("PyTorch cannot use this GPU")
    case = Case("cross_entropy_with_grad", dtype, (4000, 2))
    assert measure.measure_case(case, [PEERS["PyTorch"]], False).outcomes["PyTorch"].status == "ok"


@pytest.mark.needs_gpu
@pytest.mark.skipif(hardware.is_emulating(), reason="memory is measured only when calls are timed")
def test_bench_excludes_inputs_and_results_from_extra_bytes():
    import cupy

    def copy_then_softmax(x):
        return softwarp.softmax(x.copy())

    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        (measurement,) = bench(
            "softmax", copy_then_softmax, shapes="64x64", dtypes="f32", peers=(), arrays="cupy"
        ).measurements
    assert [outcome.extra_bytes for outcome in measurement.outcomes.values()] == [0, 64 * 64 * 4, None]


@pytest.mark.gpu
def test_bench_applies_tighter_tolerances_to_softwarp_than_to_user_functions(monkeypatch):
    exact_softmax = softwarp.softmax

    def compute_inexact_softmax(x):
        return exact_softmax(x) * np.float32(1.0001)

    def compute_uniform_softmax(x):
        return exact_softmax(x * 0)

    monkeypatch.setattr(softwarp, "softmax", compute_inexact_softmax)
    run = bench(
        "softmax",
        compute_inexact_softmax,
        compute_uniform_softmax,
        shapes=(2, 4096),
        dtypes=np.float32,
        peers=(),
        arrays="numpy",
    )
    softwarp_outcome, inexact_outcome, uniform_outcome, *_ = run.measurements[0].outcomes.values()
    assert (softwarp_outcome.status, softwarp_outcome.samples, inexact_outcome.status, uniform_outcome.status) == (
        "wrong",
        [],
        "ok",
        "wrong",
    )
    assert inexact_outcome.error == pytest.approx(1e-4, rel=0.1)
    assert run.list_failures()[0].startswith("softwarp wrong on softmax float32 2x4096: element [0, 0] is")


def compute_softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


@pytest.mark.parametrize("definition", [None, Definition(compute_softmax)], ids=["softmax", "user-defined"])
@pytest.mark.parametrize(
    ("dtype", "factor", "is_user_correct"),
    [("bfloat16", 1.05, False), ("bfloat16", 1.008, True), ("float16", 1.01, False), ("float16", 1.001, True)],
)
def test_validator_allows_a_users_16_bit_result_only_a_few_ulps(dtype, factor, is_user_correct, definition):
    case = Case("softmax", dtype, (9, 100), definition)
    (x,) = case.make_inputs()
    results = [(compute_softmax(x.astype(np.float64)) * factor).astype(dtype)]
    compare_results = validation.Validator(case, [x]).compare_results
    assert (compare_results(results, USER_FUNCTION).failure is None) == is_user_correct
    if not definition:
        assert compare_results(results, PEERS["PyTorch"]).failure is None


@pytest.mark.parametrize(("operation", "index"), [("bias_silu_backward", 1), ("linear_cross_entropy", 0)])
def test_validator_rejects_a_users_bfloat16_sum_that_is_5_percent_off(operation, index):
    case = Case(operation, "bfloat16", (32, 100))
    arrays = case.make_inputs()
    results = [np.array(expected.value, np.float32) for expected in case.compute_expected(*arrays)]
    compare_results = partial(validation.Validator(case, arrays).compare_results, implementation=USER_FUNCTION)
    assert compare_results(results).failure is None
    results[index] *= 1.05
    assert compare_results(results).failure


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("operation", ["softmax", "log_softmax_backward", "cross_entropy_with_grad", "silu_backward"])
def test_validator_accepts_pytorchs_16_bit_results_from_a_users_function(operation, dtype):
    torch = pytest.importorskip("torch")
    if IS_TIMED and not torch.cuda.is_available():
        pytest.skip("PyTorch cannot use this GPU")
    implementation = PEERS["PyTorch"]._replace(is_user_function=True)
    outcome = measure.measure_case(Case(operation, dtype, (2000, 10)), [implementation], False).outcomes["PyTorch"]
    assert outcome.status == "ok", outcome.note


@pytest.fixture
def failing_functions_path(tmp_path):
    source = """
        import os, signal, time

        def kill_process(x):
            os.kill(os.getpid(), signal.SIGKILL)

        def sleep_forever(x):
            time.sleep(1000)

        def raise_error(x):
            raise ValueError("[bold]too wide\\nsecond line")

        def drop_last_row(x):
            return x[:-1]

        def return_none(x):
            pass
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    return tmp_path / "mine.py"


@pytest.mark.gpu
def test_bench_command_continues_after_an_implementation_fails(failing_functions_path, tmp_path):
    functions = [
        f"--with={failing_functions_path}:{name}"
        for name in ("raise_error", "kill_process", "drop_last_row", "return_none")
    ]
    result = invoke_cli(*ONE_CASE, *functions, "--arrays=numpy", "--peer=none", "--json", tmp_path / "run.json")
    outcomes = Run.load(tmp_path / "run.json").measurements[0].outcomes.values()
    assert [outcome.status for outcome in outcomes][:5] == ["ok", "refused", "crashed", "wrong", "refused"]
    assert result.exit_code == 1
    for line in ("ValueError: [bold]too wide\n", "SIGKILL\n", "expected shape (40, 10), got (39, 10)\n", "NoneType"):
        assert line in result.output


def test_worker_records_a_timeout_when_an_implementation_hangs(failing_functions_path):
    (case,), (_, hanging) = plan_benchmark(
        detect_backend(),
        InProcessWorker(),
        ["relu"],
        [f"{failing_functions_path}:sleep_forever"],
        shapes="2x2",
        dtypes="f32",
        peers=(),
        arrays="numpy",
    )
    worker = Worker()
    worker.measure_case(case, [])  # start the process, which may exceed the timeout
    worker.timeout_seconds = 1
    try:
        assert worker.measure_case(case, [hanging]).outcomes[hanging.name].note == "the call timed out after 1 s"
    finally:
        worker.close()


def test_plan_benchmark_expands_presets_to_their_widths():
    cases, _ = plan_benchmark(
        detect_backend(), InProcessWorker(), ["softmax"], dtypes="bf16", preset_names=["Classifiers,vocab"]
    )
    assert [case.shape[1] for case in cases] == [2, 10, 1000, 21843, 32000, 50257, 128256, 152064, 262144]


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-20], "not a valid run file"),
        (lambda text: "[]", "not a valid run file"),
        (lambda text: text.replace('"format": 4', '"format": 5, "new": 0'), "has format 5.*upgrade"),
        (lambda text: text.replace('"samples": []', '"samples": ["1"]'), r"got `str` - at .*samples\[0\]"),
        (lambda text: text.replace('"extra_bytes": null', '"extra_bytes": []'), "got `array` - at .*extra_bytes"),
        (lambda text: text.replace('"wall": null', f'"wall": {10**400}'), "out of range - at .*wall"),
        (lambda text: text.replace('"ideal_bytes": 16', f'"ideal_bytes": {2**64}'), "<= .*ideal_bytes"),
        (lambda text: text.replace('"samples": []', '"samples": [0]'), "> 0.*samples"),
        (lambda text: text.replace('"samples": []', '"samples": [NaN]'), "samples"),
        (lambda text: text.replace('"samples": []', '"samples": [Infinity]'), "samples"),
        (lambda text: text.replace('"ok"', '"fine"'), "'fine' - at .*status"),
        (lambda text: text.replace('"note"', '"remark"'), "unknown field `remark`"),
        (lambda text: text.replace('"name"', '"model"'), "missing required field `name`"),
        (lambda text: text.replace('"measurements"', '"results"'), "missing required field `measurements`"),
        (lambda text: "[" * 100_000, "not a valid run file"),
    ],
)
def test_run_load_accepts_unicode_encodings_and_rejects_a_corrupt_file(corrupt_text, message, tmp_path):
    run = Run({"name": "é"})
    path = tmp_path / "run.json"
    run.measurements.append(Measurement("relu", "float32", [1, 2], 16, {"softwarp": Outcome()}))
    run.save(path)
    text = path.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(json.dumps(json.loads(text), ensure_ascii=False), encoding)
        assert Run.load(path) == run
    path.write_text(corrupt_text(text))
    with pytest.raises(ValueError, match=message):
        Run.load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmin"], "unknown operation 'softmin'"),
        (["--dtype", "int8"], "unknown dtype 'int8'"),
        (["--peer", "jax"], "unknown peer 'jax'"),
        (["--preset", "huge"], "unknown preset 'huge'"),
        (["--with", "mine.py:softmax"], "--with needs exactly one operation"),
        (["--shape", "0x5"], "such as 4096x50257"),
        (["--shape", "4,096x10"], "such as 4096x50257"),
        (["--shape", "2x50,257"], "ambiguous"),
        (["--shape", "50,257"], "ambiguous"),
        (["--shape", "2x10 4"], "ambiguous"),
        (["--shape", "10,1000,4096"], "ambiguous"),
        (["--shape", ","], "such as 4096x50257"),
        (["--dtype", "torch.float16 torch.float32"], "unknown dtype"),
        (["--shape", "9999999x9999999"], "too"),
        (["--json", "no/such/directory/run.json"], "cannot save"),
        (["--json", "."], "cannot save"),
    ],
)
def test_bench_command_rejects_an_invalid_option_in_one_line(arguments, message):
    assert_one_line_error(invoke_cli("bench", *arguments), message)


def test_parse_shapes_accepts_common_notations():
    for shape in ("4096x50257", "4096,50257", "(4096, 50257)", "4096 X 50_257", np.array([4096, 50257])):
        assert parse_shapes(shape) == [(4096, 50257)]
    for shapes in ("2x10,4x100", "2x10, 4 x 100", "2x10 4x100", "[(2, 10), (4, 100)]", [(2, 10), "4x100", "2x10"]):
        assert parse_shapes(shapes) == [(2, 10), (4, 100)]
    assert parse_shapes(["10", "2x3x4", "(2, 3, 5)", "(7,)"]) == [(1, 10), (2, 3, 4), (2, 3, 5), (1, 7)]


def test_split_functions_keeps_a_comma_in_a_path():
    assert split_functions(["a,b.py:f, c.py:g", "d:h"]) == ["a,b.py:f", "c.py:g", "d:h"]


def test_parse_dtype_accepts_abbreviations_and_module_prefixes():
    assert {parse_dtype(text) for text in ("bf16", "BFloat16", "torch.bfloat16")} == {"bfloat16"}
    assert {parse_dtype(text) for text in ("f16", "FP16", "half")} == {"float16"}


def test_parse_byte_count_accepts_units_and_defaults_to_megabytes():
    texts = "512", "512MB", " 512 mb", "512M", "0.512GB", "512_000kB", "512e6B"
    assert {parse_byte_count(text) for text in texts} == {512_000_000}
    assert [parse_byte_count(text) for text in ("1.5GiB", "0.1", "0")] == [3 << 29, 100_000, 0]


@pytest.mark.parametrize("text", ["", "-1", "inf", "512XB", "1,5GB", "MB"])
def test_parse_byte_count_rejects_other_text(text):
    with pytest.raises(ValueError, match=f"512MB.*got {text!r}"):
        parse_byte_count(text)
