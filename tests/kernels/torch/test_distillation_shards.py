"""The distillation kernels and formulas give the same results from the states of shards as from whole rows."""

import pytest

from softwarp.ops.distillation import DISTILLATION
from softwarp.runtime.execute import execute
from torch_support import DEVICE, make_normal, torch

from softwarp.torch.cpu import execute_formula  # isort: skip

SHARDS = slice(0, 8), slice(8, 16), slice(16, 16)


def compute_from_shards(executor, logits, teacher_logits, **options):
    """Return the losses as the last shard computes them, and the gradient of all shards."""
    partials = logits.new_zeros((len(SHARDS), 6, len(logits)), dtype=teacher_logits.dtype)

    def run_shard(classes, **arguments):
        operands = {"logits": logits[:, classes], "teacher_logits": teacher_logits[:, classes]}
        return executor(DISTILLATION, **operands, **arguments, **options)

    states = {}
    for name in ("partials", "second_partials")[: 2 if 0 < options["beta"] < 1 else 1]:
        new_partials = partials.clone()
        for index, classes in enumerate(SHARDS):
            run_shard(classes, with_loss=False, local_partials=new_partials[index : index + 1], **states)
        states[name] = new_partials
    losses, gradients = zip(*(run_shard(classes, with_grad=True, **states) for classes in SHARDS), strict=True)
    return losses[-1], torch.cat(gradients, 1)


@pytest.mark.parametrize("executor", [pytest.param(execute, marks=pytest.mark.gpu), execute_formula])
@pytest.mark.parametrize(("beta", "teacher_dtype"), [(0, torch.float32), (0.3, torch.float64), (1, torch.float32)])
def test_distillation_from_shard_states_matches_whole_rows(executor, beta, teacher_dtype):
    logits = make_normal(3, 16, dtype=torch.float32).detach().cpu()
    teacher_logits = make_normal(3, 16, dtype=teacher_dtype, seed=1).detach().cpu()
    logits[0, :8] = teacher_logits[0, :8] = -torch.inf  # a whole shard is masked
    (logits if beta == 1 else teacher_logits)[1, 8:] = -torch.inf
    options = {"beta": beta, "temperature": 0.7, "reduction": "none"}
    expected = execute_formula(DISTILLATION, logits=logits, teacher_logits=teacher_logits, with_grad=True, **options)
    device = DEVICE if executor is execute else "cpu"
    actual = compute_from_shards(executor, logits.to(device), teacher_logits.to(device), **options)
    torch.testing.assert_close(actual, expected, check_device=False)
