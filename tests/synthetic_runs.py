"""Builds synthetic runs and invokes the commands that read them."""

import subprocess
from math import prod

import numpy as np
from msgspec.structs import replace
from typer.testing import CliRunner

from softwarp_harness.benchmarking.runs import Measurement, Outcome, Run
from softwarp_harness.cli import app
from softwarp_harness.costs.counts import Costs

USER_FUNCTION = "mine.py:softmax"
EMULATED_HARDWARE = {"gpu": "Emulated H100", "emulated": True, "compute_capability": 90}  # for `make_run`
COSTS = Costs(
    launches=1,
    requested_bytes=1.0,
    distinct_sectors=1.0,
    request_sectors=1.0,
    instructions=4.0,
    float64_instructions=0.0,
    special_instructions=0.25,
    shared_wavefronts=0.5,
    registers=64,
    stack_bytes=0,
    shared_bytes=1056,
    blocks=1000,
    blocks_per_sm=4,
    input_bytes_per_sm=65536,
    resident_warps=32,
    active_sms=132,
    active_warps=4224,
)


def make_timed_outcome(microseconds, noise=0.005, seed=0, count=20, **fields):
    samples = microseconds * 1e-6 * np.random.default_rng(seed).lognormal(0, noise, count)
    return Outcome(samples=samples.tolist(), **{"error": 1e-7, "wall": 5e-4, "extra_bytes": 0} | fields)


def make_counted_outcome(**costs):
    return Outcome(error=1e-7, costs=replace(COSTS, **costs))


def make_measurement(outcomes, shape=(1000, 1000), operation="softmax", dtype="float32", **fields):
    return Measurement(operation, dtype, list(shape), 8 * prod(shape), outcomes, **fields)


def make_run(*measurements, gpu="Synthetic GPU", software=(), digest="0" * 64, **hardware):
    return Run({"name": gpu, **hardware}, software=dict(software), source_digest=digest, measurements=[*measurements])


def save_runs(directory, runs):
    for name, run in runs.items():
        run.save(directory / name)
    return [directory / name for name in runs]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_one_line_error(result, message):
    assert result.exit_code == 2, result.output
    (line,) = result.output.splitlines()
    assert message in line


def run_git(*arguments):
    """Run git in the working directory with a test identity, and return its output."""
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()
