"""Helpers for the tests of `softwarp.transformers`. Importing this module skips them if Transformers is missing."""

from contextlib import contextmanager

import pytest

from torch_support import DEVICE, GPU_IF_AVAILABLE, disable_cpu_kernels, torch

transformers = pytest.importorskip("transformers")

from softwarp.torch.tensors import gather_dtensor  # noqa: E402
from softwarp.transformers import NotFusedWarning, patch  # noqa: E402, F401
from softwarp.transformers.deferred import DeferredLogits  # noqa: E402
from softwarp.transformers.lazy_tensor import unwrap_logits  # noqa: E402

MARKS = [
    pytest.mark.filterwarnings("error::softwarp.transformers.NotFusedWarning"),
    *([GPU_IF_AVAILABLE] if GPU_IF_AVAILABLE else []),
]
# With these sizes, the logits are more than 4 times as large as any other tensor of a training step.
BATCH_SHAPE = 16, 16
CLASS_COUNT = 256
LOGITS_BYTES = 4 * BATCH_SHAPE[0] * BATCH_SHAPE[1] * CLASS_COUNT
MAX_FUSED_BYTES = int(0.45 * LOGITS_BYTES)  # less than 16-bit logits without their last position
MEMORY_LIMIT = int(0.3 * LOGITS_BYTES)  # by default, logits this small would be one chunk
SMALL_CONFIG = {
    "vocab_size": 11,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,  # logits large enough for a cap to matter
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GATED_CONFIG = {"intermediate_size": 8, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GATED_CONFIG,
    "gpt2": {},  # tied weights, and dropout
    "phi": GATED_CONFIG,  # a bias
    "gemma2": GATED_CONFIG | {"head_dim": 4, "final_logit_softcapping": 2.0},
    "cohere": GATED_CONFIG | {"logit_scale": 0.3},
    "granite": GATED_CONFIG | {"logits_scaling": 4.0},
    "mixtral": GATED_CONFIG | {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def make_model(family, device=DEVICE, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL_CONFIG | FAMILIES.get(family, {}) | options)
    # Fused attention on a GPU allocates a workspace of about the size of these logits.
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).train()


def make_batch(device=DEVICE, seed=0):
    tokens = torch.randint(3, CLASS_COUNT, BATCH_SHAPE, generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, :5] = -100
    return {"input_ids": tokens, "labels": labels}


def is_lazy(logits):
    """Return whether `logits` are a placeholder whose values have not been computed."""
    deferred = unwrap_logits(logits)
    return isinstance(deferred, DeferredLogits) and not deferred.head_call.is_computed


@contextmanager
def expect_logits_allocation(is_expected):
    """Assert whether the block allocates a tensor larger than `MAX_FUSED_BYTES`, in any operator.

    CPU tensors use PyTorch's formulas, because the simulator would take minutes at these sizes.
    """
    activities = [torch.profiler.ProfilerActivity.CPU]
    with disable_cpu_kernels(), torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # events of operators would double the time
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    # Workspaces of cuBLAS have megabytes.
    max_bytes = max(size for size in sizes if size < 4 * LOGITS_BYTES)
    assert (max_bytes > MAX_FUSED_BYTES) == is_expected, f"the largest allocation has {max_bytes} bytes"


def compare_with_stock_model(make_stock_model, run_step, prepare=lambda model: model, tolerance=1e-4, **patch_options):
    """Assert that `run_step` returns the same values and leaves the same gradients with the patch, but no logits."""
    results = []
    for is_patched in (False, True):
        model = make_stock_model()
        model = prepare(patch(model, memory_limit=MEMORY_LIMIT, **patch_options) if is_patched else model)
        with expect_logits_allocation(not is_patched):
            result = run_step(model)
        gradients = {name: gather_dtensor(parameter.grad) for name, parameter in model.named_parameters()}
        results.append((result, gradients))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
