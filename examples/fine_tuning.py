"""Fine-tune distilgpt2 with Hugging Face's `Trainer`, once unmodified and once after `softwarp.transformers.patch`.

The script downloads the 350 MB model from Hugging Face.
"""

import codecs
import contextlib
import io
from tempfile import TemporaryDirectory

import numpy as np
from common import save_figure
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import softwarp.transformers

MODEL = "distilbert/distilgpt2"
PROMPT = "A rule for programmers:"
SEQUENCE_LENGTH = 16
CREDIT = "Model: distilgpt2, by Hugging Face. Text: The Zen of Python, by Tim Peters, as shipped with Python."


def make_samples() -> list[dict[str, list[int]]]:
    """Return tokenized samples in which, as in instruction tuning, only the answer has labels."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(PROMPT)
    samples = []
    for rule in codecs.decode(this.s, "rot13").splitlines()[2:]:
        answer = tokenizer.encode(f" {rule}")[: SEQUENCE_LENGTH - len(prompt)]
        padding = SEQUENCE_LENGTH - len(prompt) - len(answer)
        samples.append(
            {
                "input_ids": prompt + answer + [tokenizer.eos_token_id] * padding,
                "labels": [-100] * len(prompt) + answer + [-100] * padding,
            }
        )
    return samples


def train_model(is_patched: bool, steps: int) -> np.ndarray:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if is_patched:
        softwarp.transformers.patch(model)
    with TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=steps,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, arguments, train_dataset=make_samples())
        trainer.train()
    return np.array([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def run_experiment(steps: int = 30) -> dict[str, np.ndarray]:
    return {"Transformers": train_model(False, steps), "with softwarp's patch": train_model(True, steps)}


def report_results(curves: dict[str, np.ndarray]) -> None:
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, curve), width in zip(curves.items(), (4, 1.2), strict=True):
        max_difference = np.abs(curve - curves["Transformers"]).max()
        print(
            f"{name:<25} loss {curve[0]:.4f} -> {curve[-1]:.4f}, at most {max_difference:.1e} from the unpatched model"
        )
        axes.plot(curve, label=name, linewidth=width)
    axes.set(title="distilgpt2, with and without the fused loss", xlabel="step", ylabel="cross-entropy (nats)")
    axes.legend()
    save_figure(figure, "fine_tuning.png", CREDIT)


if __name__ == "__main__":
    report_results(run_experiment())
