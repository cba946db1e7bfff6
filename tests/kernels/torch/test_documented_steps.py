"""The training steps in the docs run, and give the expected losses and gradients."""

import re
from pathlib import Path

from torch_support import DEVICE, GPU_IF_AVAILABLE, make_labels, make_normal, torch

import softwarp.torch  # isort: skip

pytestmark = GPU_IF_AVAILABLE
DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
MASK = torch.tensor([[False, True, True], [True, True, False]], device=DEVICE)


def run_documented_step(function, page="pytorch.md", **variables):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)
    (code,) = [block for block in blocks if f"F.{function}(hidden" in block and "loss.backward()" in block]
    variables |= {"F": softwarp.torch, "torch": torch, "mask": MASK}
    exec(code, variables)
    return variables["loss"]


def make_head(features):
    torch.manual_seed(features)
    return torch.nn.Linear(features, 7, bias=False, dtype=torch.float64, device=DEVICE)


def assert_loss_and_gradients_match(loss, expected, leaves):
    gradients = torch.autograd.grad(expected, leaves)
    torch.testing.assert_close((loss, *(leaf.grad for leaf in leaves)), (expected, *gradients))


def test_documented_policy_gradient_step_matches_torch_distributions():
    hidden = make_normal(2, 3, 4)
    head = make_head(4)
    tokens = make_labels(7, 2, 3)
    advantages = make_normal(2, 1).detach()
    policy = torch.distributions.Categorical(logits=head(hidden) / 0.7)
    old_log_prob = (policy.log_prob(tokens) + 0.3 * make_normal(2, 3)).detach()
    ratio = (policy.log_prob(tokens) - old_log_prob).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.01 * policy.entropy()
    variables = {
        "hidden": hidden,
        "head": head,
        "tokens": tokens,
        "advantages": advantages,
        "old_log_prob": old_log_prob,
    }
    assert_loss_and_gradients_match(
        run_documented_step("linear_token_stats", **variables), -objective[MASK].mean(), [hidden, head.weight]
    )


def test_documented_distillation_step_matches_torch_distributions():
    variables = {
        "hidden": make_normal(2, 3, 4),
        "head": make_head(4),
        "teacher_hidden": make_normal(2, 3, 5),
        "teacher_head": make_head(5),
    }
    student = torch.distributions.Categorical(logits=variables["head"](variables["hidden"]) / 2)
    teacher = torch.distributions.Categorical(logits=variables["teacher_head"](variables["teacher_hidden"]) / 2)
    expected = 4 * torch.distributions.kl_divergence(teacher, student)[MASK].mean()
    assert_loss_and_gradients_match(
        run_documented_step("linear_distillation_loss", **variables),
        expected,
        [variables["hidden"], variables["head"].weight],
    )
    assert variables["teacher_head"].weight.grad is None


def test_documented_top_k_distillation_step_matches_the_terms_of_kl_div():
    hidden = make_normal(2, 3, 4)
    head = make_head(4)
    teacher_log_probs = make_normal(2, 3, 7).detach().log_softmax(-1)
    top_log_probs, top_tokens = teacher_log_probs.topk(3)
    terms = torch.nn.functional.kl_div(
        head(hidden).log_softmax(-1), teacher_log_probs, reduction="none", log_target=True
    )
    variables = {"hidden": hidden, "head": head, "top_tokens": top_tokens, "top_log_probs": top_log_probs}
    loss = run_documented_step("linear_gather_log_softmax", "language-models.md", **variables)
    assert_loss_and_gradients_match(loss, terms.gather(-1, top_tokens).sum(-1).mean(), [hidden, head.weight])
