"""Traces on meta tensors the schedule that each shape selects, and the memory that it allocates."""

import re

import pytest
from typer.testing import CliRunner

from softwarp.torch.fused_linear.schedule import (
    Method,
    Problem,
    TensorSize,
    count_peak_bytes,
    select_schedule,
    split_range,
)  # isort: skip
from softwarp_harness.cli import app
from softwarp_harness.costs.memory import (
    LOSSES,
    HeadConfig,
    measure_fused_peak_bytes,
    measure_unfused_peak_bytes,
    trace_fused_loss,
)  # isort: skip
from torch_support import torch

MB = 1_000_000
FEATURES = 4096
CLASSES = 128256
LARGE_HEAD = HeadConfig(8192, FEATURES, CLASSES)


def make_problem(row_count, is_frozen=False, **fields):
    input = TensorSize(element_count=row_count * FEATURES, itemsize=2, needs_grad=True)
    matrix = TensorSize(element_count=CLASSES * FEATURES, itemsize=2, needs_grad=not is_frozen)
    return Problem(row_count=row_count, class_count=CLASSES, itemsize=2, input=input, matrix=matrix, **fields)


@pytest.mark.parametrize(
    ("problem", "limit", "method"),
    [
        (make_problem(2048), None, Method.ONE_CHUNK),
        (make_problem(8192), None, Method.ONE_CHUNK),
        (make_problem(16384), None, Method.ROWS),
        (make_problem(16384), 10_000 * MB, Method.ONE_CHUNK),
        (make_problem(8192), 512 * MB, Method.CLASSES),
        (make_problem(16384), 2400 * MB, Method.CLASSES),  # row chunks would be too small
        (make_problem(8192, is_frozen=True), None, Method.ROWS),
        (make_problem(8192, is_frozen=True, can_fuse_backward=False), None, Method.ROWS_RECOMPUTED),
        (make_problem(16384, can_fuse_backward=False), None, Method.CLASSES),
        (make_problem(16384, can_fuse_backward=False, can_split_classes=False), None, Method.ROWS_RECOMPUTED),
    ],
)
def test_select_schedule_returns_the_expected_method_for_each_shape_and_limit(problem, limit, method):
    assert select_schedule(problem, limit).method is method


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("can_fuse_backward", [False, True])
def test_select_schedule_by_default_needs_no_more_memory_than_the_logits(is_frozen, can_fuse_backward):
    for row_count in (0, 1, 511, 1990, 2001, *range(4000, 14000, 333), 65536, 10**6):
        problem = make_problem(row_count, is_frozen, can_fuse_backward=can_fuse_backward)
        assert count_peak_bytes(problem, select_schedule(problem)) <= row_count * (CLASSES * 2 + 64)


@pytest.mark.parametrize("size", [1, 3, 8, 100, 128, 200, 1920])
def test_split_range_covers_each_index_once_with_the_fewest_chunks(size):
    for total in (1, 7, 129, 1921, 8192):
        parts = [range(total)[chunk] for chunk in split_range(total, size)]
        assert [index for part in parts for index in part] == list(range(total))
        assert len(parts) == -(-total // size)
        assert 0 < min(map(len, parts)) <= max(map(len, parts)) == len(parts[0]) <= size


@pytest.mark.parametrize("loss", LOSSES)
def test_fused_losses_stay_within_their_memory_budgets_for_a_large_head(loss):
    logit_bytes = LARGE_HEAD.row_count * CLASSES * 2
    assert measure_unfused_peak_bytes(loss, LARGE_HEAD) > 3 * logit_bytes * 0.99
    assert (
        0.99 * logit_bytes
        < trace_fused_loss(loss, LARGE_HEAD).max_temporary_bytes
        < {"distillation": 1.3, "gather_log_softmax": 1.002}.get(loss, 1.001) * logit_bytes
    )
    assert trace_fused_loss(loss, LARGE_HEAD._replace(is_frozen=True)).max_temporary_bytes <= 512 * MB
    assert trace_fused_loss(loss, LARGE_HEAD._replace(ignored_fraction=0.9)).max_temporary_bytes < 0.22 * logit_bytes
    if loss != "distillation":
        assert 256 * MB < trace_fused_loss(loss, LARGE_HEAD, memory_limit=512 * MB).max_temporary_bytes <= 512 * MB


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("variant", ["bfloat16", "float32", "autocast", "temperature", "ignored", "logits_dtype"])
def test_fused_losses_respect_the_minimum_limit_in_their_error_message(loss, variant):
    dtype = torch.float32 if variant in ("float32", "autocast") else torch.bfloat16
    head = HeadConfig(24, 512, 8191, dtype, has_bias=True, ignored_fraction=0.5 * (variant == "ignored"))
    head = head._replace(logits_dtype=torch.float32 if variant == "logits_dtype" else None)
    large = head._replace(row_count=3000)
    options = {"learns_temperature": variant == "temperature"}
    with torch.autocast("cpu", enabled=variant == "autocast"):
        with pytest.raises(ValueError, match="need at least") as error:
            measure_fused_peak_bytes(loss, head, memory_limit=0, **options)
        min_limit = int(re.search(r"\d+$", str(error.value))[0])
        assert trace_fused_loss(loss, head, memory_limit=min_limit, **options).max_temporary_bytes <= min_limit
        with pytest.raises(ValueError, match="need at least"):
            measure_fused_peak_bytes(loss, head._replace(ignored_fraction=0), memory_limit=min_limit - 1, **options)
        assert trace_fused_loss(loss, large, memory_limit=48 * MB, **options).max_temporary_bytes <= 48 * MB


@pytest.mark.parametrize("logits_dtype", [None, torch.float32])
def test_linear_gather_log_softmax_allocates_far_less_than_the_logits_of_a_large_batch(logits_dtype):
    head = LARGE_HEAD._replace(row_count=32768, logits_dtype=logits_dtype)
    logit_bytes = head.row_count * CLASSES * 2
    assert trace_fused_loss("gather_log_softmax", head, memory_limit=2000 * MB).max_temporary_bytes <= 2000 * MB
    assert trace_fused_loss("gather_log_softmax", head).max_temporary_bytes < logit_bytes / 3


def test_memory_command_prints_peaks_and_rejects_a_two_axis_shape():
    result = CliRunner().invoke(app, ["memory", "--shape", "8192x4096x128256"])
    assert re.search(r"cross_entropy +8192x4096x128256 +6304 +2101 +\d+ +\d+ +\d+", result.output)
    assert re.search(r"distillation .* too low", result.output)
    assert "rows, features and classes" in CliRunner().invoke(app, ["memory", "--shape", "8x9"]).output


def test_memory_command_counts_float32_logits_and_their_16_bit_gradient():
    result = CliRunner().invoke(app, ["memory", "--shape", "1000x64x32000", "--logits-dtype", "f32"])
    assert re.search(r"cross_entropy +1000x64x32000 +384 +192 ", result.output)


def test_trace_fused_counts_no_copy_of_the_input_gradient_for_ignored_rows():
    trace = trace_fused_loss(
        "cross_entropy", HeadConfig(100, 768, 200, torch.float32, ignored_fraction=0.9), memory_limit=100_000
    )
    gathered_bytes = 10 * 768 * 4
    logit_bytes = 10 * 200 * 4
    assert trace.peak_bytes == pytest.approx(gathered_bytes, abs=200)
    assert trace.max_temporary_bytes == pytest.approx(2 * gathered_bytes + logit_bytes, abs=200)


def test_memory_shows_a_limit_with_a_unit_and_small_figures():
    result = CliRunner().invoke(app, ["memory", "--shape", "100x768x200", "--dtype", "f32", "--limit", "100kB"])
    assert "limit 0.1" in result.output
    assert re.search(r"cross_entropy .* 0\.031 ", result.output)


def test_memory_rejects_a_shape_that_is_too_large_to_trace():
    result = CliRunner().invoke(app, ["memory", "--shape", "1073741824x8x8"])
    assert result.exit_code == 2
    assert "got 1073741824x8x8" in result.output
