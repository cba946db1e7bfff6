"""Under Trainer, Accelerate, PEFT, FSDP2 and DDP, a patched model trains as before and allocates no logits."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest

from torch_support import DEVICE, disable_cpu_kernels, run_on_ranks, torch
from transformers_support import (
    BATCH_SHAPE,
    CLASS_COUNT,
    MARKS,
    MEMORY_LIMIT,
    NotFusedWarning,
    compare_with_stock_model,
    expect_logits_allocation,
    make_batch,
    make_model,
    patch,
    transformers,
)

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

pytestmark = MARKS
BATCH = make_batch()
SAMPLES = [{name: values[index].cpu() for name, values in BATCH.items()} for index in range(BATCH_SHAPE[0])]
make_llama = partial(make_model, "llama", vocab_size=CLASS_COUNT)


def run_step(model, batch=BATCH):
    loss = model(**batch).loss
    loss.backward()
    return loss


def run_smoothed_step(model, batch=BATCH):
    loss = transformers.trainer_pt_utils.LabelSmoother()(model(batch["input_ids"]), batch["labels"], shift_labels=True)
    loss.backward()
    return loss


@pytest.mark.parametrize(
    "call_model",
    [
        lambda model: model.forward(**BATCH),
        lambda model: model(BATCH["input_ids"], None, None, None, None, BATCH["labels"]),
    ],
    ids=["forward method", "positional labels"],
)
@pytest.mark.parametrize("is_training", [True, False])
def test_patch_fuses_each_calling_convention(call_model, is_training):
    def run_call(model):
        loss = call_model(model.train(is_training)).loss
        loss.backward()
        return loss

    compare_with_stock_model(make_llama, run_call)


def add_dispatch_hooks(model):
    return accelerate.dispatch_model(model, {"model": model.device, "lm_head": model.device}, force_hooks=True)


def add_lora_with_saved_head(model):
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(2)  # so that the two heads differ
    return model


@pytest.mark.parametrize("wrap", [add_dispatch_hooks, add_lora_with_saved_head])
def test_patch_fuses_before_and_after_wrapping(wrap):
    compare_with_stock_model(lambda: wrap(make_llama()), run_step)
    compare_with_stock_model(make_llama, run_step, prepare=wrap)


def test_patch_uses_the_original_head_while_adapters_are_disabled():
    def compute_reference_loss(model):
        with model.disable_adapter(), torch.no_grad():
            return model(**BATCH).loss

    compare_with_stock_model(make_llama, compute_reference_loss, prepare=add_lora_with_saved_head)


def test_patch_fuses_evaluation_with_an_offloaded_head():
    def evaluate(model):
        with torch.no_grad():
            output = model.eval()(**BATCH)
        assert model.lm_head.weight.is_meta
        return output.loss, output.logits.argmax(-1)

    compare_with_stock_model(make_llama, evaluate, prepare=partial(accelerate.cpu_offload, execution_device=DEVICE))


def make_trainer(model, output_directory, trainer_type=transformers.Trainer, compute_loss_func=None, **options):
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=2,
        per_device_train_batch_size=BATCH_SHAPE[0],
        per_device_eval_batch_size=BATCH_SHAPE[0],
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to="none",
        use_cpu=DEVICE == "cpu",
        disable_tqdm=True,
        **options,
    )
    return trainer_type(model, arguments, train_dataset=SAMPLES, compute_loss_func=compute_loss_func)


def compute_custom_loss(output, labels, num_items_in_batch):
    return transformers.loss.loss_utils.ForCausalLMLoss(output.logits, labels, CLASS_COUNT, num_items_in_batch)


class AccuracyTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.log({"accuracy": (output.logits[:, :-1].argmax(-1) == inputs["labels"][:, 1:]).float().mean().item()})
        return (loss, output) if return_outputs else loss


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bf16": True}),
        ("phi", {"label_smoothing_factor": 0.2}),
        ("cohere", {"label_smoothing_factor": 0.2}),
        ("gemma2", {"label_smoothing_factor": 0.2}),
        ("llama", {"compute_loss_func": compute_custom_loss}),
        ("llama", {"trainer_type": AccuracyTrainer}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_trainer_trains_and_evaluates_without_logits(family, options, tmp_path):
    def train_and_evaluate(model):
        trainer = make_trainer(model, tmp_path, **options)
        losses = trainer.train().training_loss, trainer.evaluate(SAMPLES)["eval_loss"]
        return losses, model.state_dict(), [entry.get("accuracy") for entry in trainer.state.log_history]

    tolerance = 0.02 if "bf16" in options else 1e-4
    make_stock_model = partial(make_model, family, vocab_size=CLASS_COUNT)
    compare_with_stock_model(make_stock_model, train_and_evaluate, tolerance=tolerance)


def test_trainer_predicts_logits_followed_by_token_stats(tmp_path):
    with disable_cpu_kernels():
        expected = make_trainer(make_llama(), tmp_path).predict(SAMPLES).predictions
        logits, stats = make_trainer(patch(make_llama(), return_stats=True), tmp_path).predict(SAMPLES).predictions
    torch.testing.assert_close(logits, expected)
    assert (stats.argmax == expected.argmax(-1))[1:, :-1].all()


def shard_with_accelerate(model, mesh):
    """Call Accelerate's own function, with a stub for the `Accelerator`, which rejects FSDP on CPUs."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=mesh,
        parallelism_config=SimpleNamespace(fsdp_dim_names=["shard"]),
        mixed_precision="no",
        device=torch.device("cpu"),
    )
    return accelerate.utils.fsdp2_prepare_model(accelerator, model)


def shard_and_reshard_head(model, mesh):
    torch.distributed.fsdp.fully_shard([model.model.norm, model.lm_head], mesh=mesh, reshard_after_forward=True)
    return torch.distributed.fsdp.fully_shard(model, mesh=mesh)


def shard_root(model, mesh):
    return torch.distributed.fsdp.fully_shard(model, mesh=mesh, reshard_after_forward=True)


def check_distributed_training(rank, rank_count):
    warnings.simplefilter("error", NotFusedWarning)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (rank_count,), mesh_dim_names=("shard",))
    batch = make_batch("cpu", seed=rank)
    make_untied = partial(make_llama, "cpu")
    make_tied = partial(make_llama, "cpu", tie_word_embeddings=True)
    data_parallel = torch.nn.parallel.DistributedDataParallel
    setups = [
        (make_untied, partial(shard_with_accelerate, mesh=mesh)),
        (make_tied, partial(shard_with_accelerate, mesh=mesh)),
        (make_untied, lambda model: shard_with_accelerate(add_lora_with_saved_head(model), mesh)),
        (make_untied, partial(shard_and_reshard_head, mesh=mesh)),
        (make_tied, partial(shard_root, mesh=mesh)),
        (make_untied, partial(data_parallel, find_unused_parameters=True)),
    ]

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        losses = []
        for step in (run_smoothed_step, run_step):
            optimizer.zero_grad()
            losses.append(step(model, batch))
            optimizer.step()
        with torch.no_grad():
            output = model.eval()(**batch)
        return losses, output.loss, output.logits.argmax(-1)

    for make_stock_model, prepare in setups:
        compare_with_stock_model(make_stock_model, train, prepare, return_stats=True)

    with disable_cpu_kernels(), warnings.catch_warnings(action="ignore", category=NotFusedWarning):
        models = [data_parallel(model, static_graph=True) for model in (make_untied(), patch(make_untied()))]
        for model in models:
            run_smoothed_step(model, batch)
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))

    model = shard_with_accelerate(patch(make_untied(), memory_limit=MEMORY_LIMIT, return_stats=True), mesh)
    with expect_logits_allocation(False):
        output = model(**batch)
        output.loss.backward()
    assert output.token_stats.log_prob.shape == BATCH_SHAPE
    with pytest.raises(RuntimeError, match=r"softwarp\.transformers\.patch .* has been resharded"):
        output.logits.exp()


@pytest.mark.timeout(600)  # each rank imports PyTorch and Transformers
def test_patch_fuses_under_fsdp2_and_ddp_on_two_ranks(tmp_path):
    run_on_ranks(check_distributed_training, 2, tmp_path)
