"""TRL's trainers use softwarp's head through the subclasses of the example, and otherwise get a warning."""

from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from torch_support import torch
from transformers_support import MARKS, NotFusedWarning, expect_logits_allocation, patch

pytest.importorskip("trl", "1.21")

pytestmark = MARKS


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return import_module("post_training")


@pytest.mark.parametrize("method", ["SFT", "GRPO"])
def test_post_training_example_matches_trl_and_allocates_no_logits(example, method, tmp_path):
    updates = []
    for is_fused in (False, True):
        trainer = example.make_trainer(method, is_fused, tmp_path, steps=1)
        with expect_logits_allocation(not is_fused):  # one tile of TRL's head covers logits of this size
            updates.append(example.compute_update(trainer))
    assert updates[0].norm() > 1e-3
    torch.testing.assert_close(updates[1], updates[0], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_patch_warns_once_that_trl_uses_its_own_head(example, is_patched_first, tmp_path):
    trainer = example.make_trainer("SFT", is_patched_first, tmp_path, steps=2)
    patch(trainer.model)
    compute_loss = partial(example.SFTTrainer.compute_loss, trainer, trainer.model)
    batch = next(iter(trainer.get_train_dataloader()))
    with pytest.warns(NotFusedWarning, match="uses TRL's own fused head"):
        compute_loss(batch)
    compute_loss(batch)  # a second warning would be an error
