"""Run TRL's SFT and GRPO trainers on softwarp's fused head, and compare them with TRL's own.

TRL's trainers bypass the model's head, so `patch` alone changes nothing there. Each subclass below overrides
`compute_loss`, the public extension point, to call the patched model. The model is small and random.
"""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Trainer, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import softwarp.transformers

VOCABULARY_SIZE = 256
BATCH_SIZE = 16
SEQUENCE_LENGTH = 16
MEMORY_LIMIT = 100_000  # bytes; without a limit, logits this small would be one chunk


class FusedSFTTrainer(SFTTrainer):
    """Uses the model's own loss. For metrics, pass `return_stats=True` to `patch` and read `output.token_stats`."""

    compute_loss = Trainer.compute_loss


class FusedGRPOTrainer(GRPOTrainer):
    """Computes the clipped objective of `loss_type="grpo"` for text, with no KL term."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if self.args.loss_type != "grpo" or self.args.beta:
            raise ValueError(f"expected loss_type='grpo' and beta=0: got {self.args.loss_type!r} and {self.args.beta}")
        completion_ids = inputs["completion_ids"]
        completion_mask = inputs["completion_mask"]
        output = model(
            input_ids=torch.cat([inputs["prompt_ids"], completion_ids], 1),
            attention_mask=torch.cat([inputs["prompt_mask"], completion_mask], 1),
            use_cache=False,
        )
        # The patch turns these two lines into one call of `linear_token_stats`.
        logits = output.logits[:, -completion_ids.shape[1] - 1 : -1] / self.args.temperature
        log_probs = logits.log_softmax(-1).gather(-1, completion_ids.unsqueeze(-1)).squeeze(-1)

        ratios = torch.exp(log_probs - inputs.get("old_per_token_logps", log_probs.detach()))
        clipped_ratios = ratios.clamp(1 - self.args.epsilon, 1 + (self.args.epsilon_high or self.args.epsilon))
        advantages = inputs["advantages"].unsqueeze(1)
        token_losses = -torch.minimum(ratios * advantages, clipped_ratios * advantages) * completion_mask
        loss = (token_losses.sum(1) / completion_mask.sum(1).clamp(min=1)).mean()
        return loss / self.current_gradient_accumulation_steps if model.training else loss


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer whose words are decimal numbers."""
    words = ["<pad>", "<eos>", *map(str, range(2, VOCABULARY_SIZE))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def make_model(is_patched: bool) -> torch.nn.Module:
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY_SIZE, pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return softwarp.transformers.patch(model, memory_limit=MEMORY_LIMIT) if is_patched else model


def reward_large_numbers(completion_ids: list[list[int]], **kwargs) -> list[float]:
    return [sum(ids) / len(ids) / VOCABULARY_SIZE for ids in completion_ids]


def make_trainer(method: str, is_fused: bool, output_directory: str, steps: int) -> Trainer:
    """Return a trainer for `method`, which is "SFT" or "GRPO", with softwarp's head or with TRL's."""
    options = {
        "max_steps": steps,
        "per_device_train_batch_size": BATCH_SIZE,
        "optim": "sgd",
        "learning_rate": 0.5,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
    }
    arguments = {"model": make_model(is_fused), "processing_class": make_tokenizer()}
    sequences = [list(range(start, start + SEQUENCE_LENGTH)) for start in range(2, 2 + BATCH_SIZE)]
    if method == "SFT":
        return (FusedSFTTrainer if is_fused else SFTTrainer)(
            args=SFTConfig(output_directory, **options),
            train_dataset=Dataset.from_dict({"input_ids": sequences}),
            **arguments,
        )
    options |= {"loss_type": "grpo", "num_generations": 4, "max_completion_length": SEQUENCE_LENGTH, "temperature": 0.8}
    return (FusedGRPOTrainer if is_fused else GRPOTrainer)(
        args=GRPOConfig(output_directory, **options),
        train_dataset=Dataset.from_dict({"prompt": [str(sequence[0]) for sequence in sequences]}),
        reward_funcs=reward_large_numbers,
        **arguments,
    )


def compute_update(trainer: Trainer) -> torch.Tensor:
    """Train, and return the change of all parameters as one vector."""
    initial = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - initial


if __name__ == "__main__":
    for method in ("SFT", "GRPO"):
        with TemporaryDirectory() as directory:
            expected, actual = (compute_update(make_trainer(method, fused, directory, 3)) for fused in (False, True))
        difference = (actual - expected).norm() / expected.norm()
        print(f"{method}: the update with softwarp's head differs from TRL's by {difference:.1e} of its norm")
