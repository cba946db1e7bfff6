"""A patched model has the same loss and gradients as its unpatched copy."""

import contextlib
import copy
import inspect
import pickle
import warnings
from unittest import mock

import pytest

from torch_support import DEVICE, torch
from transformers_support import FAMILIES, MARKS, NotFusedWarning, is_lazy, make_model, patch, transformers

pytestmark = MARKS
TOKENS = torch.tensor([[3, 9, 1, 4], [7, 7, 2, 10]], device=DEVICE)
LABELS = torch.tensor([[3, 9, 1, 4], [-100, -100, 2, 10]], device=DEVICE)


def run_training_step(model, get_loss=lambda output: output[0], **options):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(input_ids=TOKENS, **{"labels": LABELS} | options)
    loss = get_loss(output)
    loss.backward()
    return output, {"loss": loss} | {name: parameter.grad for name, parameter in model.named_parameters()}


def compare_patched_step(model, modify=lambda model: model, tolerance=2e-5, **options):
    """Assert that a training step matches the unpatched model's, and return its output. `modify` changes both."""
    results = []
    for variant in (copy.deepcopy(model), patch(model)):
        torch.manual_seed(2)
        output, result = run_training_step(modify(variant), **options)
        results.append(result)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return output


@pytest.mark.parametrize("family", FAMILIES)
def test_patch_preserves_loss_and_gradients_and_defers_logits(family):
    output = compare_patched_step(make_model(family))
    assert is_lazy(output.logits)
    assert family != "mixtral" or output.aux_loss > 0


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 17},
        {"num_items_in_batch": torch.tensor([17])},
        {"shift_labels": LABELS.flip(1)},
        {"ignore_index": 2, "labels": TOKENS},
        {"logits_to_keep": 2, "labels": LABELS[:, 2:]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_patch_stays_fused_with_each_loss_keyword(options):
    assert is_lazy(compare_patched_step(make_model("llama"), **options).logits)


def test_patch_preserves_the_indices_of_a_tuple_output():
    model = make_model("llama")
    length = len(run_training_step(model, return_dict=False)[0])
    output = compare_patched_step(model, return_dict=False)
    assert len(output) == length
    assert is_lazy(output[1])


def test_patch_returns_a_float32_loss_under_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        output = compare_patched_step(make_model("gemma2"), tolerance=0.05)
    assert is_lazy(output.logits)
    assert output.loss.dtype == torch.float32


def make_lora_wrapper(*targets):
    peft = pytest.importorskip("peft")
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))


def test_patch_fuses_a_peft_model_with_no_adapter_on_its_head():
    assert is_lazy(compare_patched_step(make_lora_wrapper("q_proj")(make_model("llama"))).logits)


def add_forward_hook(model):
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits.flip(-1))
    return model


def add_backward_hook(model):
    model.lm_head.register_full_backward_pre_hook(lambda head, grads: (2 * grads[0],))
    return model


def replace_head_forward(model):
    model.lm_head.forward = lambda hidden: hidden.sin() @ model.lm_head.weight.T
    return model


@pytest.mark.parametrize(
    ("modify", "reason"),
    [
        (lambda model: make_lora_wrapper("q_proj", "lm_head")(model), r"its head is a peft\..*Linear"),
        (add_forward_hook, "its head has hooks"),
        (add_backward_hook, "its head has hooks"),
        (replace_head_forward, "forward has been replaced"),
    ],
    ids=["lora", "hook", "backward hook", "forward"],
)
def test_patch_keeps_logits_and_warns_once_for_a_modified_head(modify, reason):
    model = make_model("llama")
    with pytest.warns(NotFusedWarning, match=reason):
        assert compare_patched_step(model, modify).logits.shape == (2, 4, 11)
    run_training_step(model)  # a second warning would be an error


def test_patch_fuses_a_model_that_calls_cross_entropy_itself():
    model = make_model("bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    assert is_lazy(compare_patched_step(model).logits)


class CustomLlama(transformers.LlamaForCausalLM):
    """Applies `transform` to its logits, and adds `extra_loss` of them to its loss."""

    def forward(self, input_ids, labels):
        logits = self.transform(self.lm_head(self.model(input_ids).last_hidden_state))
        return self.loss_function(logits, labels, 11) + self.extra_loss(logits), logits


def make_custom_model(transform=lambda logits: logits, extra_loss=lambda logits: 0):
    model = CustomLlama(make_model("llama").config).to(DEVICE)
    model.loss_type = "ForCausalLM"
    model.transform = transform
    model.extra_loss = extra_loss
    return model


def mask_class(logits):
    logits[..., 5] = -torch.inf
    return logits


def scale_in_place(logits):
    alias = logits.float()
    alias *= 3
    return logits


def compute_mean_max_logit(logits):
    with torch.no_grad():
        argmax = logits.argmax(-1)
    return logits.gather(-1, argmax.unsqueeze(-1)).mean()


@pytest.mark.parametrize(
    "functions",
    [
        {"transform": mask_class},
        {"transform": scale_in_place},
        {"transform": lambda logits: logits * -2},
        {"transform": lambda logits: 1 + logits / torch.arange(1, 12, device=DEVICE)},
        {"transform": lambda logits: logits.tanh().tanh()},
        {"transform": lambda logits: torch.cat([logits[..., 1:], logits[..., :1]], -1)},
        {"transform": lambda logits: logits.bfloat16().float()},
        {"extra_loss": lambda logits: torch.logsumexp(logits, -1).square().mean()},
        {"extra_loss": compute_mean_max_logit},
    ],
)
def test_patch_materializes_logits_for_an_unsupported_operation(functions):
    with pytest.warns(NotFusedWarning, match="it uses the logits outside of"):
        assert type(compare_patched_step(make_custom_model(**functions))[1]) is torch.Tensor


def test_patch_fuses_a_chain_of_scales_and_a_soft_cap():
    model = make_custom_model(lambda logits: 3 * torch.tanh(logits.float().contiguous() * 20 / 1.5) / 0.5)
    assert is_lazy(compare_patched_step(model)[1])


def test_patched_model_compiles_without_graph_breaks():
    torch.compiler.reset()
    model = make_custom_model(lambda logits: 2 * torch.tanh(logits / 2))
    expected = run_training_step(model)[1]
    patch(model).compile(backend="eager", fullgraph=True)
    output, actual = run_training_step(model)
    torch.testing.assert_close(actual, expected)
    assert is_lazy(output[1])


def test_compiled_model_returns_stats_and_warns_without_labels():
    torch.compiler.reset()
    model = patch(make_model("llama"), return_stats=True)
    expected = model(TOKENS, labels=LABELS)
    model.compile(backend="eager", fullgraph=True)
    actual = model(TOKENS, labels=LABELS)
    assert is_lazy(actual.logits)
    torch.testing.assert_close(actual.token_stats, expected.token_stats)
    torch.testing.assert_close(actual.logits + 0, expected.logits)
    with pytest.warns(NotFusedWarning, match="without labels under torch.compile"):
        assert type(model(TOKENS).logits) is torch.Tensor


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits + logits)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def test_patch_keeps_the_gradient_through_a_custom_autograd_function():
    with pytest.warns(NotFusedWarning, match="it uses the logits outside of"):
        compare_patched_step(make_custom_model(Doubled.apply))


def test_patch_restores_the_head_if_forward_raises():
    model = patch(make_custom_model(lambda logits: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        run_training_step(model)
    assert "forward" not in vars(model.lm_head)


def test_patched_model_fuses_under_torch_func():
    model = make_model("llama")
    expected = run_training_step(model)[1]

    def compute_loss(parameters):
        output = torch.func.functional_call(patch(model), parameters, (TOKENS,), {"labels": LABELS})
        assert output.logits is None
        return output.loss

    gradients, loss = torch.func.grad_and_value(compute_loss)(dict(model.named_parameters()))
    torch.testing.assert_close(gradients | {"loss": loss}, expected)


def test_data_parallel_replica_uses_its_own_modules():
    model = patch(make_model("llama"), return_stats=True)
    replica = model._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(model.lm_head)
    output = replica(TOKENS, labels=LABELS)
    output.loss.backward()
    assert output.logits is None
    assert output.token_stats.argmax.shape == LABELS.shape
    assert replica.lm_head.weight.grad.any()
    assert model.lm_head.weight.grad is None


def test_patch_leaves_generation_and_unlabeled_inference_unchanged():
    unpatched = make_model("llama").eval()
    model = patch(copy.deepcopy(unpatched))
    with mock.patch("softwarp.transformers.patching.DeferringHead", side_effect=AssertionError):
        assert model(TOKENS).logits.equal(unpatched(TOKENS).logits)
        assert torch.equal(
            *(variant.train().generate(TOKENS, max_new_tokens=2, do_sample=False) for variant in (model, unpatched))
        )
    assert model.state_dict().keys() == unpatched.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(unpatched.forward)


@pytest.mark.parametrize("is_fused", [True, False])
def test_return_stats_describes_each_position_against_the_next_label(is_fused):
    model = make_model("gemma2") if is_fused else add_forward_hook(make_model("gemma2"))
    logits = model(TOKENS).logits.detach()
    with contextlib.nullcontext() if is_fused else pytest.warns(NotFusedWarning, match="its head has hooks"):
        output = patch(model, return_stats=True)(TOKENS, labels=LABELS)
    next_labels = torch.nn.functional.pad(LABELS[:, 1:], (0, 1), value=-100)
    is_counted = next_labels != -100
    distribution = torch.distributions.Categorical(logits=logits)
    expected = (
        distribution.log_prob(next_labels.clamp(min=0)) * is_counted,
        distribution.entropy() * is_counted,
        logits.logsumexp(-1) * is_counted,
        logits.argmax(-1).where(is_counted, -1),
    )
    torch.testing.assert_close(tuple(output.token_stats), expected)
    assert is_lazy(output.logits) == is_fused
    assert pickle.loads(pickle.dumps(output)).token_stats.argmax.equal(expected[-1])
    assert model(TOKENS, labels=LABELS, return_dict=False)[-1].argmax.equal(expected[-1])


def test_patch_rejects_return_stats_that_is_not_a_bool():
    with pytest.raises(TypeError, match="return_stats must be a bool: got 'no'"):
        patch(make_model("llama"), return_stats="no")


def test_unpickled_model_stays_patched_and_uses_its_own_head():
    model = patch(patch(make_model("llama")))
    unpickled = pickle.loads(pickle.dumps(model))
    output, gradients = run_training_step(unpickled)
    assert is_lazy(output.logits)
    assert gradients["lm_head.weight"].any()
    assert model.lm_head.weight.grad is None


def test_patch_passes_memory_limit_to_the_fused_layer():
    with pytest.raises(ValueError, match="memory_limit is 10 bytes"):
        run_training_step(patch(make_model("llama"), memory_limit=10))


def test_patch_warns_for_a_custom_loss_and_rejects_a_model_without_a_head():
    model = make_model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(NotFusedWarning, match="LlamaForCausalLM is not patched"):
        compare_patched_step(model)
    with warnings.catch_warnings(action="error"), pytest.raises(TypeError, match="with a head: got LlamaModel"):
        patch(model.model)
