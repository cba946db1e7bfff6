"""These tests cover policy files, and the layouts that their entries can request."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import softwarp as sw
from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import SHIPPED_DIRECTORY, PolicyEntry, read_policy_entries
from softwarp.planning.layouts.problem import Footprint
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp.runtime.compiler import compile_ptx
from softwarp.runtime.cubins import get_arg_types
from softwarp.runtime.dry_run import collect_launches
from softwarp.spec.hardware import H100, Hardware
from softwarp_harness.cases import OPERATIONS
from strategies import fewer_examples, generators
from support import check_operation, force_choices

SOFTMAX = Footprint("softmax", "bfloat16", True, register_bytes=4, state_field_count=2, prefers_direct_loads=False)
ENTRY = PolicyEntry(SOFTMAX, columns=(229377, 262144), rows=None, layout=LayoutChoice("register", 512, 8192))
DOCUMENT = json.dumps({"format": 1, "gpu": "NVIDIA H100", "entries": [asdict(ENTRY)]})


@pytest.fixture
def policy_path(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTWARP_POLICY_DIR", str(tmp_path))
    return tmp_path / "sm_90.json"


def plan_softmax(shape=(512, 262144), dtype="bfloat16", hardware=H100, **options):
    # New thresholds bypass the cache of plans.
    with override_thresholds(Thresholds(policy=lambda *arguments: Thresholds().policy(*arguments))):
        with collect_launches(hardware) as launches:
            sw.softmax(np.empty(shape, dtype), **options)
    layout = launches[0].variant.layout
    return layout.name, layout.threads_per_block, layout.threads_per_row


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_user_policy_overrides_shipped_policy_in_any_encoding(policy_path, encoding):
    policy_path.write_text(DOCUMENT, encoding=encoding)
    assert plan_softmax() == ("register", 512, 8192)


def test_shipped_policy_overrides_default_rule(policy_path):
    with override_thresholds(force_choices()), collect_launches() as launches:
        sw.softmax(np.empty((512, 262144), "bfloat16"))
    (entry,) = (
        entry
        for entry in read_policy_entries(SHIPPED_DIRECTORY / "sm_90.json")
        if (entry.footprint, entry.columns, entry.rows) == (SOFTMAX, ENTRY.columns, None)
    )
    assert plan_softmax()[1:] == (entry.layout.threads_per_block, entry.layout.threads_per_row)
    assert plan_softmax()[0] != launches[0].variant.layout.name


@pytest.mark.parametrize(
    "call",
    [
        {"shape": (512, 229376)},
        {"shape": (2, 262144)},
        {"shape": (262144, 512), "axis": 0},
        {"dtype": "float16"},
        {"causal": True},
        {"hardware": Hardware((10, 0), 148)},
        {"hardware": H100._replace(cluster_limit=8)},
    ],
    ids=repr,
)
def test_policy_entry_does_not_apply_to_other_calls(policy_path, call):
    policy_path.write_text(DOCUMENT)
    assert plan_softmax(**call) != ("register", 512, 8192)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "Expecting value"),
        (DOCUMENT[:-2], "Expecting"),
        ("[]", "Expected `object`"),
        ("[" * 100_000, "sm_90.json"),
        (DOCUMENT.replace('"format": 1', '"format": 0'), "its format is 0"),
        (DOCUMENT.replace('"register"', '"resident"'), "resident"),
        (DOCUMENT.replace("512,", "500,"), "multiple of 32 up to 1024, not 500"),
        (DOCUMENT.replace("8192", "1536"), "power of two"),
        (DOCUMENT.replace('"batch_size": 1', '"batch_size": 0'), "from 1 to 32"),
    ],
    ids=range(9),
)
def test_damaged_policy_is_ignored_with_one_warning(policy_path, text, reason):
    policy_path.write_text(text)
    with pytest.warns(UserWarning, match=reason) as warnings:
        layouts = {plan_softmax(), plan_softmax()}
    assert len(warnings) == len(layouts) == 1
    assert layouts != {("register", 512, 8192)}


@st.composite
def layout_choices(draw):
    threads = draw(st.sampled_from([32, 64, 96]))
    name = draw(st.sampled_from(["shared_tile", "register", "packed_register", "packed_shared", "streaming", "split"]))
    thread_counts = {"shared_tile": [1, 2, 8], "register": [1, 4, 32, threads, 2 * threads], "split": [threads]}
    threads_per_row = draw(st.sampled_from(thread_counts.get(name, [threads, 2 * threads])))
    threads = threads if threads_per_row % threads == 0 else 64
    return LayoutChoice(name, threads, threads_per_row, draw(st.sampled_from([1, 2, 4])), draw(st.integers(1, 3)))


@pytest.mark.gpu
@fewer_examples
@given(
    layout_choices(),
    st.sampled_from(["softmax", "softmax_backward", "logsumexp", "cross_entropy_with_grad", "token_stats"]),
    st.integers(1, 70) | st.integers(1, 3000),
    st.sampled_from(["bfloat16", "float32"]),
    generators,
)
def test_any_layout_choice_matches_reference(choice, operation, column_count, dtype, rng):
    with override_thresholds(force_choices(choice)):
        check_operation(operation, *OPERATIONS[operation].make_inputs(rng, (3, column_count), dtype))


@pytest.mark.needs_gpu
@pytest.mark.parametrize("cache_hint", ["L1::no_allocate", "L2::256B", "st.cs"])
def test_block_of_1024_threads_with_cache_hint_matches_reference(cache_hint):
    arrays = OPERATIONS["cross_entropy_with_grad"].make_inputs(np.random.default_rng(0), (2, 20001), "float16")
    with override_thresholds(force_choices(LayoutChoice("register", 1024, 1024, cache_hint=cache_hint))):
        check_operation("cross_entropy_with_grad", *arrays)
        with collect_launches() as launches:
            sw.cross_entropy_with_grad(*arrays)
    variant, _, argument = launches[0]
    assert f".{cache_hint.removeprefix('st.')}.v" in compile_ptx(variant, get_arg_types(argument), H100.target)
