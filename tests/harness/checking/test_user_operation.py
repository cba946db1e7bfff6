"""Tests user-defined operations in `check`, `bench`, `compare` and `report`, with NumPy implementations."""

from pathlib import Path

import numpy as np
import pytest

from softwarp_harness import CheckError, Run, bench, check
from softwarp_harness.cases import definitions
from softwarp_harness.checking.edge_cases import CATEGORIES
from softwarp_harness.terminal import print_run
from synthetic_runs import invoke_cli, make_measurement, make_run, make_timed_outcome

DEFINITIONS = Path(__file__).parent / "kernels/definitions.py"
LAYER_NORM = {"reference": f"{DEFINITIONS}:layer_norm", "inputs": f"{DEFINITIONS}:make_x_and_weight"}
CHECK_OPTIONS = {"arrays": "numpy", "skip": ["long-rows", "many-rows"]}
BENCH_OPTIONS = {"arrays": "numpy", "shapes": "6x10", "dtypes": "f32"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns on the edge cases


def layer_norm(x, weight, out, eps=1e-5):
    upcast = x.astype(np.promote_types(np.float32, x.dtype if x.itemsize > 2 else np.float32))
    centered = upcast - upcast.mean(-1, keepdims=True)
    out[...] = centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + eps) * weight.astype(upcast.dtype)


def collect_faults(function, **options):
    with pytest.raises(CheckError) as raised:
        check(function, **CHECK_OPTIONS | options)
    return {(finding.variant, finding.kind): finding for finding in raised.value.report.faults}


def test_check_passes_a_correct_function_in_every_dtype():
    report = check(layer_norm, dtypes="f16,bf16,f32,f64", **LAYER_NORM, **CHECK_OPTIONS)
    assert [finding.status for finding in report.findings] == ["ok"] * 40


def test_check_tolerates_rounding_error_when_the_expected_row_is_zero():
    def scale_then_subtract(x, weight):
        """Leave the first product unrounded, as PyTorch's fused multiply-add does on a CPU."""
        mean = x.mean(-1, keepdims=True)
        scale = 1 / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5))
        return ((x.astype(np.float64) * scale - mean * scale) * weight).astype(x.dtype)

    assert not check(scale_then_subtract, **LAYER_NORM, **CHECK_OPTIONS).faults


def test_check_runs_every_value_of_a_parameter():
    faults = collect_faults(layer_norm, params={"eps": [1e-5, 1e-3]}, **LAYER_NORM)
    assert ("eps=0.001", "precision") in faults
    assert {variant for variant, _ in faults} == {"eps=0.001"}


def test_check_compares_only_where_the_reference_is_finite():
    assert not check(lambda x: np.where(np.isfinite(x), x, 7), reference=lambda x: x, **CHECK_OPTIONS).faults
    faults = collect_faults(lambda x: np.tanh(x) + 0 * x, reference=np.tanh)
    assert list(faults) == [("", "masks"), ("", "non-finite")]
    assert faults["", "masks"].trial.arrays[0].tolist() == [[-np.inf]]


def test_check_supports_scalars_integers_and_several_results():
    def make_inputs(rng, shape, dtype):
        return rng.random(shape), rng.integers(9, size=shape[0]), 0.5

    def compute_reference(x, steps, scale):
        return x * scale, steps + 1

    def scale_and_increment(out, x, steps, scale, step=1):
        assert (x.dtype, type(scale)) == (np.float32, float)
        out[0][...] = x * scale
        out[1][...] = steps + step

    faults = collect_faults(
        scale_and_increment, reference=compute_reference, inputs=make_inputs, params={"step": [1, 2]}
    )
    assert list(faults) == [("step=2", "ordinary")]
    assert "steps    [0]\n        scale    0.5" in str(faults["step=2", "ordinary"])


def test_check_skips_a_case_when_the_reference_raises():
    def compute_reference(x):
        return x - x.max()

    report = check(
        compute_reference, reference=compute_reference, arrays="numpy", skip=CATEGORIES.keys() - {"ordinary", "empty"}
    )
    assert str(report.findings[1]).startswith(
        "none    float32 empty (skipped 0x3, where compute_reference raises ValueError"
    )
    assert report.summary.endswith("faults in 0 of 1 categories; 1 more skipped")


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"reference": LAYER_NORM["reference"]}, "layer_norm raises TypeError.*'weight'"),
        ({"reference": lambda x: None}, "must return NumPy arrays or numbers, not NoneType"),
        ({"reference": lambda x: x * np.nan}, "no finite result"),
        ({"reference": f"{DEFINITIONS}:EPS"}, "is a float, not a function"),
        ({"reference": np.tanh, "inputs": lambda shape: shape}, "<lambda> raises TypeError"),
    ],
)
def test_check_and_bench_reject_an_invalid_definition(definition, message):
    with pytest.raises(ValueError, match=message):
        check(np.tanh, arrays="numpy", **definition)
    with pytest.raises(ValueError, match=message):
        bench("tanh", np.tanh, **BENCH_OPTIONS, **definition)


def test_check_detects_numpy_when_the_function_copies_to_the_host():
    report = check(lambda x: np.tanh(np.asarray(x)), reference=np.tanh, skip=CATEGORIES.keys() - {"ordinary"})
    assert "with NumPy arrays (auto-detected" in report.environment


def test_bench_validates_every_row_of_each_variant(monkeypatch):
    monkeypatch.setattr(definitions, "_CHUNK_ELEMENTS", 20)

    def corrupt_rows(x, weight, out, row):
        layer_norm(x, weight, out)
        out[row:] += 1

    run = bench("softmax", corrupt_rows, params={"row": [5, 6]}, baseline="row=6", **BENCH_OPTIONS, **LAYER_NORM)
    (measurement,) = run.measurements
    wrong, correct, *_ = measurement.outcomes.values()
    assert (run.baseline, measurement.ideal_bytes) == ("corrupt_rows[row=6]", 4 * (60 + 10 + 60))
    assert "softwarp" not in measurement.outcomes
    assert (correct.status, correct.arrays, wrong.status) == ("ok", "numpy", "wrong")
    assert wrong.note.startswith("counting from row 4, element [1, 0] is")


def test_bench_accepts_a_builtin_loss_written_to_out():
    def compute_loss(logits, labels, out):
        out[0] = (np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(labels)), labels]).mean()

    assert not bench("cross_entropy", compute_loss, peers=(), **BENCH_OPTIONS).list_failures()


@pytest.mark.parametrize(
    ("baseline", "message"), [("layer_norm", "matches 2 implementations"), ("softwarp", "matches 0 implementations")]
)
def test_bench_rejects_an_ambiguous_or_unknown_baseline(baseline, message):
    with pytest.raises(ValueError, match=message):
        bench("norm", layer_norm, params={"eps": [0, 1]}, baseline=baseline, **BENCH_OPTIONS, **LAYER_NORM)


def test_print_run_and_report_show_speedups_relative_to_the_baseline(tmp_path, capsys):
    def save_run(name, slowest_time):
        outcomes = {
            "f[block=32]": make_timed_outcome(slowest_time, 0),
            "f[block=64]": make_timed_outcome(20, 0),
            "f[block=96]": make_timed_outcome(10, 0),
        }
        run = make_run(make_measurement(outcomes | {"copy": make_timed_outcome(9, 0)}, operation="rms_norm"))
        run.baseline = "f[block=64]"
        run.save(tmp_path / name)
        return tmp_path / name

    old = save_run("old.json", 30)
    print_run(Run.load(old))
    assert invoke_cli("report", old, "--output", tmp_path / "page.html").exit_code == 0
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert text.index("than f[block=64]") < text.index("1.50x slower") < text.index("2.00x faster")
    result = invoke_cli("compare", old, save_run("new.json", 60))
    assert result.exit_code == 1
    assert "rms_norm" in result.output


def test_run_load_reads_format_2():
    run = Run.load(Path(__file__).parents[2] / "data/run_format_2.json")
    outcome = run.measurements[0].outcomes["softwarp"]
    assert (run.format, run.baseline, outcome.costs.launches, outcome.arrays) == (2, "softwarp", 1, None)
