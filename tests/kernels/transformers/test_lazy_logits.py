"""The logits of a patched model's output behave as the unpatched model's, but are computed on their first use."""

import copy
import pickle

import pytest

from torch_support import DEVICE, disable_cpu_kernels, torch
from transformers_support import (
    CLASS_COUNT,
    MARKS,
    NotFusedWarning,
    compare_with_stock_model,
    is_lazy,
    make_batch,
    make_model,
    patch,
)

pytestmark = MARKS
functional = torch.nn.functional
BATCH = make_batch()
TOKENS = BATCH["input_ids"]
LABELS = BATCH["labels"]


@pytest.fixture(autouse=True)
def _use_cpu_formulas():
    with disable_cpu_kernels():
        yield


def make_wide_model(family="llama"):
    return make_model(family, vocab_size=CLASS_COUNT)


def compute_shifted_cross_entropy(logits):
    rows = logits[..., :-1, :].contiguous().float().view(-1, logits.size(-1))
    return functional.cross_entropy(rows, LABELS[:, 1:].flatten(), label_smoothing=0.1)


def compute_policy_loss(logits):
    log_probs = torch.gather(torch.log_softmax(logits[:, 2:] / 0.7, 2), 2, TOKENS[:, 2:, None])
    return log_probs.exp().mean()


def compute_accuracy_weighted_loss(logits):
    with torch.no_grad():
        argmax = logits[:, :-1].argmax(-1)
    return compute_shifted_cross_entropy(logits) * argmax.float().mean() / CLASS_COUNT


FUSED_LOSSES = {
    "shifted": compute_shifted_cross_entropy,
    "policy": compute_policy_loss,
    "top-k": lambda logits: -logits.log_softmax(-1).gather(-1, torch.stack([TOKENS, TOKENS // 2], -1)).mean(),
    "argmax": compute_accuracy_weighted_loss,
    "mask": lambda logits: functional.cross_entropy(logits[LABELS > 9], LABELS[LABELS > 9], reduction="none").mean(),
    "flatten": lambda logits: functional.cross_entropy(logits.flatten(0, 1), LABELS.flatten(), ignore_index=-100),
    "sum": lambda logits: (-functional.log_softmax(logits, dim=-1)).sum(-1).mean() / CLASS_COUNT,
}


@pytest.mark.parametrize("name", FUSED_LOSSES)
@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_loss_on_lazy_logits_allocates_no_logits(family, name):
    def run_step(model):
        loss = FUSED_LOSSES[name](model(TOKENS).logits)
        loss.backward()
        return loss

    compare_with_stock_model(lambda: make_wide_model(family), run_step)


class Reversed(torch.autograd.Function):
    """Applies `function` in the forward pass, and negates the gradient."""

    forward = staticmethod(lambda ctx, logits, function: function(logits))
    backward = staticmethod(lambda ctx, grad: (-grad, None))


def modify_source_of_view_and_copy(logits):
    view = logits[:, :-1]
    duplicate = view.contiguous()
    scaled = logits * 2
    logits[..., 5] = 7
    return view + duplicate + scaled[:, 1:]


def modify_view(logits):
    logits.view(-1, CLASS_COUNT)[3:].mul_(3)
    return logits


def modify_index(logits):
    index = torch.tensor([1, 2], device=DEVICE)
    selected = logits.detach()[index]
    index.zero_()
    return selected * logits[0]


UNFUSED_FUNCTIONS = {
    "softmax": lambda logits: logits.softmax(-1),
    "class slice": lambda logits: logits[..., 1:],
    "class index": lambda logits: logits[:, :, 3],
    "class mask": lambda logits: logits[torch.ones(logits.shape, dtype=torch.bool, device=DEVICE)],
    "reshaped classes": lambda logits: logits.reshape(-1, 2).log_softmax(-1),
    "flattened classes": lambda logits: logits.flatten(1),
    "other axis": lambda logits: logits.log_softmax(1).gather(-1, TOKENS[..., None]),
    "gathered logits": lambda logits: logits.gather(-1, TOKENS[..., None]),
    "scaled log-softmax": lambda logits: (2 * logits.log_softmax(-1)).sum(-1) / CLASS_COUNT,
    "transposed": lambda logits: functional.cross_entropy(logits.transpose(1, 2), LABELS),
    "detached": lambda logits: logits.detach() * logits,
    "source modified": modify_source_of_view_and_copy,
    "view modified": modify_view,
    "index modified": modify_index,
    "function of clone": lambda logits: compute_shifted_cross_entropy(Reversed.apply(logits, torch.clone)),
    "function of self": lambda logits: compute_shifted_cross_entropy(Reversed.apply(logits, lambda x: x)),
    "function of alias": lambda logits: compute_shifted_cross_entropy(Reversed.apply(logits, lambda x: x.float())),
}


@pytest.mark.parametrize("name", UNFUSED_FUNCTIONS)
def test_other_function_of_lazy_logits_matches_and_warns(name):
    def run_step(model):
        result = UNFUSED_FUNCTIONS[name](model(TOKENS).logits)
        result.square().mean().backward()
        return result, [parameter.grad for parameter in model.parameters()]

    expected = run_step(make_wide_model())
    with pytest.warns(NotFusedWarning, match="its caller applies a function to output.logits") as records:
        actual = run_step(patch(make_wide_model()))
    assert len(records) == 1
    torch.testing.assert_close(actual, expected)


def test_logits_after_a_fused_loss_have_the_stock_values_and_gradient():
    results = []
    for model in (make_wide_model("gemma2"), patch(make_wide_model("gemma2"))):
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(**BATCH).logits
        metadata = logits.shape, logits.dtype, logits.device, logits.requires_grad, logits.ndim, len(logits)
        was_lazy = is_lazy(logits)
        with torch.inference_mode():
            maximum = logits.max()
        logits.float().square().mean().backward()
        results.append((metadata, (logits, maximum, model.lm_head.weight.grad)))
    assert was_lazy
    assert results[1][0] == results[0][0]
    torch.testing.assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize(
    "convert",
    [copy.deepcopy, lambda logits: pickle.loads(pickle.dumps(logits)), lambda logits: logits.cpu().numpy()],
    ids=["deepcopy", "pickle", "numpy"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_logits_can_be_copied(mode, convert):
    with mode():
        expected = make_wide_model().eval()(**BATCH).logits
        logits = patch(make_wide_model()).eval()(**BATCH).logits
    assert is_lazy(logits)
    torch.testing.assert_close(convert(logits), convert(expected))
    assert not logits.requires_grad


@pytest.mark.parametrize(
    "update",
    [
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: model.lm_head.weight.data[7, 3].add_(1e-3),
        lambda model: model.lm_head.bias.data[7].add_(1e-3),
    ],
    ids=["optimizer", "negation", "element", "bias"],
)
def test_lazy_logits_raise_after_an_update_of_the_head(update):
    model = patch(make_wide_model("phi"))
    output = model(**BATCH)
    output.loss.backward()
    update(model)
    for use in (torch.exp, lambda logits: logits.argmax(-1)):
        with pytest.raises(RuntimeError, match=r"softwarp\.transformers\.patch .* has been modified"):
            use(output.logits)


def test_logits_that_are_modified_and_passed_to_a_function_raise_in_backward():
    logits = patch(make_wide_model())(**BATCH).logits
    logits.mul_(2)
    with pytest.raises(RuntimeError, match=r"softwarp\.transformers\.patch cannot differentiate"):
        Reversed.apply(logits, torch.exp).sum().backward()


def test_moving_lazy_logits_to_another_device_computes_nothing():
    logits = patch(make_wide_model())(**BATCH).logits.to("meta", non_blocking=False)
    assert is_lazy(logits)
    assert logits.argmax(-1).is_meta
    assert logits.exp().is_meta
