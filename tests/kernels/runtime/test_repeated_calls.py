"""Tests that one call's cache entries do not change the next call's validation or settings."""

import numpy as np
import pytest

import softwarp as sw
from softwarp.ops.softmax import LOGSUMEXP
from softwarp.runtime.dry_run import collect_launches
from softwarp.runtime.execute import execute

X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize("name", ["axis", "temperature"])
def test_softmax_rejects_true_after_caching_settings_for_one(name):
    with collect_launches():
        sw.softmax(X, **{name: 1})
        with pytest.raises(TypeError, match=name):
            sw.softmax(X, **{name: True})


@pytest.mark.parametrize("axis", [np.array(0), [0]], ids=["array", "list"])
def test_logsumexp_rereads_axis_that_is_mutated_in_place(axis):
    with collect_launches():
        assert sw.logsumexp(X, axis).shape == (3,)
        axis[0 if isinstance(axis, list) else ...] = 1
        assert sw.logsumexp(X, axis).shape == (2,)


def test_execute_distinguishes_arguments_of_same_types_by_name():
    with collect_launches():
        assert execute(LOGSUMEXP, x=X, axis=1, keepdims=True)[0].shape == (2, 1)
        assert execute(LOGSUMEXP, x=X, axis=1, causal=True)[0].shape == (2,)
        assert execute(LOGSUMEXP, x=X, axis=1, causal=True, keepdims=True)[0].shape == (2, 1)
        with pytest.raises(TypeError, match="no option casual"):
            execute(LOGSUMEXP, x=X, axis=1, casual=True, keepdims=True)
