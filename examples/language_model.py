"""Train a small character model from the same initial weights with PyTorch's loss and with two of softwarp's."""

import codecs
import contextlib
import io
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import torch
from common import save_figure
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn

import softwarp.torch

CONTEXT_LENGTH = 6
HIDDEN_SIZE = 64
BATCH_SIZE = 64
CREDIT = "Text: The Zen of Python, by Tim Peters, as shipped with Python."


def compute_unfused_loss(F: ModuleType, hidden: Tensor, head: nn.Linear, target: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden), target, label_smoothing=0.01)


def compute_fused_loss(hidden: Tensor, head: nn.Linear, target: Tensor) -> Tensor:
    return softwarp.torch.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias, label_smoothing=0.01)


LOSSES = {
    "PyTorch": partial(compute_unfused_loss, torch.nn.functional),
    "softwarp cross_entropy": partial(compute_unfused_loss, softwarp.torch),
    "softwarp linear_cross_entropy": compute_fused_loss,
}


def load_token_ids() -> Tensor:
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return torch.tensor(list(codecs.decode(this.s, "rot13").encode())).unique(return_inverse=True)[1]


def train_model(name: str, loss_function: Callable[..., Tensor], steps: int) -> np.ndarray:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = load_token_ids().unfold(0, CONTEXT_LENGTH + 1, 1).to(device)
    class_count = int(windows.max()) + 1
    body = nn.Sequential(
        nn.Embedding(class_count, 16), nn.Flatten(), nn.Linear(16 * CONTEXT_LENGTH, HIDDEN_SIZE), nn.Tanh()
    ).to(device)
    head = nn.Linear(HIDDEN_SIZE, class_count).to(device)
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], 0.01)
    losses = []
    for _ in track(range(steps), f"{name:<30}"):
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))]
        loss = loss_function(body(batch[:, :-1]), head, batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def run_experiment(steps: int = 200) -> dict[str, np.ndarray]:
    return {name: train_model(name, loss_function, steps) for name, loss_function in LOSSES.items()}


def report_results(curves: dict[str, np.ndarray]) -> None:
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, curve), width in zip(curves.items(), (5, 2.5, 0.8), strict=True):
        max_difference = np.abs(curve - curves["PyTorch"]).max()
        print(f"{name:<30} loss {curve[0]:.4f} -> {curve[-1]:.4f}, at most {max_difference:.1e} from PyTorch")
        axes.plot(curve, label=name, linewidth=width)
    axes.set(title="Training loss with each implementation", xlabel="step", ylabel="minibatch cross-entropy (nats)")
    axes.legend()
    save_figure(figure, "language_model.png", CREDIT)


if __name__ == "__main__":
    report_results(run_experiment())
