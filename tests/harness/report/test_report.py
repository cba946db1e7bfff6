"""Tests the `softwarp report` command."""

import re
import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from math import nan
from xml.etree import ElementTree

import pytest

from softwarp_harness.benchmarking.hardware import SIMULATOR_NAME
from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.cases.presets import PRESETS, list_preset_cases
from softwarp_harness.implementations import PEERS
from softwarp_harness.report import charts, metrics
from softwarp_harness.report.grouping import find_sweeps
from synthetic_runs import (
    EMULATED_HARDWARE,
    USER_FUNCTION,
    assert_one_line_error,
    invoke_cli,
    make_counted_outcome,
    make_measurement,
    make_run,
    make_timed_outcome,
    save_runs,
)

SAME_SIZE = (100_000, 10), (1000, 1000), (10, 100_000)
STYLES = charts.assign_plot_styles([USER_FUNCTION])


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.attributes = []
        self.words = []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.words)
        self.charts = [b64decode(value.split(",")[1]).decode() for key, value in self.attributes if key == "src"]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.words += data.split()


@pytest.fixture
def run_report(tmp_path):
    def render_page(runs):
        result = invoke_cli("report", *save_runs(tmp_path, runs), "--output", tmp_path / "page.html")
        assert result.exit_code == 0, result.output
        return ParsedPage(tmp_path / "page.html")

    return render_page


def make_comparison(shape=(1000, 1000), softwarp_microseconds=10, **extra_outcomes):
    outcomes = {
        "softwarp": make_timed_outcome(softwarp_microseconds, noise=0),
        "copy": make_timed_outcome(8, noise=0),
        "CuPy": make_timed_outcome(40, noise=0),
    }
    return make_measurement(outcomes | extra_outcomes, shape)


def test_report_shows_all_values_and_loads_no_external_resource(run_report):
    liger = make_timed_outcome(20, wall=77e-6, extra_bytes=3_000_000, error=4.5e-6)
    cases = [make_comparison(shape, Liger=liger, quack=Outcome("refused", "unaligned")) for shape in SAME_SIZE]
    cases[0].throttled = ["power cap"]
    page = run_report({"a.json": make_run(*cases, l2_bytes=50 << 20, software={"torch": "2.13"})})
    for expected in (
        "Synthetic GPU",
        "50 MiB",
        "torch 2.13",
        "power cap",
        "100000x10 *",
        "refused on 3 cases unaligned",
    ):
        assert expected in page.text
    assert "10.0 µs ±0% 800 80%" in page.text
    assert "2.00x slower 77.0 µs 3 MB 4.5e-06" in page.text
    (chart,) = page.charts
    assert "GB/s" in ElementTree.fromstring(chart).itertext()
    assert not page.tags & {"script", "link"}
    assert all(value.startswith(("#", "data:")) for key, value in page.attributes if key in ("src", "href"))


def test_report_escapes_markup_in_every_name(run_report):
    def make_markup(label):
        return f'{label}"><script>$\\frac{{$&amp;{{{{1}}}}中'

    outcomes = {
        make_markup("right"): make_timed_outcome(9),
        make_markup("wrong"): Outcome("wrong", make_markup("note")),
        "copy": make_timed_outcome(8),
    }
    cases = [
        make_measurement(outcomes, shape, make_markup("op"), make_markup("dtype"), throttled=[make_markup("why")])
        for shape in SAME_SIZE
    ]
    run = make_run(
        *cases,
        gpu=make_markup("gpu"),
        software={make_markup("package"): make_markup("version")},
        **{make_markup("key"): make_markup("value")},
    )
    page = run_report({make_markup("file"): run, "again": run})
    assert "script" not in page.tags
    assert page.charts
    assert not any("script" in chart for chart in page.charts)
    for label in "right wrong note op dtype why gpu package version key value file".split():
        assert make_markup(label) in page.text


def test_find_sweeps_joins_only_shapes_of_similar_size():
    cases = {name: list_preset_cases(name, "softmax", "bfloat16") for name in PRESETS}
    (sweep,), remaining = find_sweeps([make_comparison(case.shape) for group in cases.values() for case in group])
    assert {tuple(measurement.shape) for measurement in remaining} == {
        case.shape for case in cases["decoding"] + cases["small"]
    }
    widths = [measurement.shape[1] for measurement in sweep.measurements]
    assert widths == sorted(PRESETS["classifiers"] + PRESETS["vocabularies"] + PRESETS["attention"])


def test_find_sweeps_joins_shapes_with_equal_row_counts():
    (sweep,), (other,) = find_sweeps(
        [make_comparison(shape) for shape in ((64, 100), (64, 1000), (2, 1000), (64, 10000))]
    )
    assert (sweep.caption, other.shape) == ("float32, 64 rows", [2, 1000])


def test_plot_bandwidth_draws_the_copy_and_leaves_gaps_for_missing_times():
    cases = [make_comparison(shape) for shape in SAME_SIZE]
    cases[1].outcomes["CuPy"] = Outcome("crashed")
    (sweep,), _ = find_sweeps(cases)
    copy_rates, softwarp_rates, peer_rates = (
        list(line.get_ydata()) for line in charts.plot_bandwidth(sweep, STYLES).lines
    )
    assert copy_rates + softwarp_rates + peer_rates == pytest.approx(
        [1000] * 3 + [800] * 3 + [200, nan, 200], nan_ok=True
    )


def test_plot_by_shape_uses_time_when_there_is_no_copy(run_report):
    case = make_comparison()
    assert charts.plot_by_shape([case], STYLES).lines[0].get_xdata() == pytest.approx([0.8])
    del case.outcomes["copy"]
    assert charts.plot_by_shape([case], STYLES).lines[0].get_xdata() == pytest.approx([10])
    (chart,) = run_report({"a": make_run(case)}).charts
    assert "device time" in chart


def test_compute_summary_statistics_counts_only_correct_results():
    run = make_run(
        make_comparison(softwarp_microseconds=10),
        make_comparison((5, 5), softwarp_microseconds=160),
        make_comparison((6, 6), CuPy=Outcome("wrong", error=0.5)),
    )
    peer = metrics.compute_summary_statistics(run, "CuPy")
    assert (peer.timed_count, peer.fastest_count, peer.worst_errors) == (2, 1, {"float32": 1e-7})
    assert [*peer.time_ratios, peer.mean_time_ratio, peer.median_copy_fraction] == pytest.approx([4, 0.25, 1, 0.2])


def test_report_compares_several_runs_side_by_side(run_report):
    simulated = make_run(make_measurement({"softwarp": Outcome(error=2e-7)}), gpu=SIMULATOR_NAME)
    page = run_report(
        {
            "s": simulated,
            "a": make_run(make_comparison()),
            "b": make_run(make_comparison(softwarp_microseconds=5), gpu="Card B"),
            "e": make_run(),
        }
    )
    assert "softwarp ok 10.0 µs 5.0 µs 2.00x faster" in page.text
    assert "The hardware differs" in page.text
    assert "This run has no cases" in page.text
    ids = [value for key, value in page.attributes if key == "id"]
    assert len(ids) == len(set(ids))
    assert {value[1:] for key, value in page.attributes if key == "href"} <= set(ids)


def test_report_shows_errors_and_no_times_for_a_simulator_run(run_report):
    outcomes = {"softwarp": Outcome(error=2e-7), USER_FUNCTION: Outcome("wrong", "element 3 is nan")}
    page = run_report({"a": make_run(make_measurement(outcomes), gpu=SIMULATOR_NAME)})
    for expected in ("validated with no GPU", "2.0e-07", "element 3 is nan"):
        assert expected in page.text
    assert not page.charts
    assert not re.search("µs|of copy rate", page.text)


def test_report_shows_costs_and_ceilings_for_an_emulated_run(run_report):
    outcomes = {
        "softwarp": make_counted_outcome(),
        "CuPy": make_counted_outcome(launches=5, instructions=200.0),
        USER_FUNCTION: make_counted_outcome(registers=255),
    }
    outcomes[USER_FUNCTION].status = "wrong"
    page = run_report({"a": make_run(make_measurement(outcomes), **EMULATED_HARDWARE)})
    assert "softwarp 111% memory 1.00 1.00 1.00 4.0 0 0.25 0.5" in page.text
    assert "softwarp 1 64 0 1056 1000 4 65536" in page.text
    assert "CuPy 11% issue" in page.text
    assert "CuPy 5 64" in page.text
    assert "Advice" not in page.text
    assert "It is a bound" in page.text
    assert not page.charts
    assert not re.search("µs|of copy rate| 255 ", page.text)


def test_report_shows_advice_for_user_functions(run_report):
    outcomes = {name: make_counted_outcome(stack_bytes=96) for name in ("softwarp", USER_FUNCTION)}
    page = run_report({"a": make_run(make_measurement(outcomes), **EMULATED_HARDWARE)})
    (advice,) = re.findall(
        r"(\S+) ?, spills ?: on float32 \w+, each thread uses 96 bytes .*? only with constants", page.text
    )
    assert advice == USER_FUNCTION


def test_report_omits_the_ceiling_for_an_unknown_gpu(run_report):
    page = run_report(
        {
            "a": make_run(
                make_measurement({"softwarp": make_counted_outcome()}),
                **EMULATED_HARDWARE | {"compute_capability": 990},
            )
        }
    )
    assert "softwarp 1.00 1.00" in page.text


@pytest.mark.parametrize("output", ["run", "link", "other.json"])
def test_report_refuses_to_overwrite_a_run_file(tmp_path, output):
    run, _ = save_runs(tmp_path, {"run": make_run(), "other.json": make_run()})
    (tmp_path / "link").symlink_to(run)
    original_content = (tmp_path / output).read_bytes()
    assert_one_line_error(invoke_cli("report", run, "--output", tmp_path / output), "would replace")
    assert (tmp_path / output).read_bytes() == original_content


def test_report_rejects_invalid_paths_without_writing(tmp_path):
    (run,), page = save_runs(tmp_path, {"run": make_run()}), tmp_path / "page.html"
    assert_one_line_error(invoke_cli("report", run, tmp_path / "absent", "-o", page), "cannot read")
    assert_one_line_error(invoke_cli("report", run, "-o", tmp_path / "absent" / "page.html"), "cannot save")
    assert not page.exists()


def test_report_names_the_extra_when_its_packages_are_missing(tmp_path):
    code = "import sys; sys.modules.update(jinja2=None, matplotlib=None); from softwarp_harness.cli import app; app()"
    command = [sys.executable, "-c", code, "report", *save_runs(tmp_path, {"run": make_run()})]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "softwarp[report]" in line


def test_assign_plot_styles_gives_each_implementation_its_own_color_and_marker():
    assert STYLES.keys() > PEERS.keys()
    for values in zip(*STYLES.values(), strict=True):
        assert len(set(values)) == len(STYLES)
