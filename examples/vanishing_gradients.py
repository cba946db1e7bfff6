"""Train one deep network on handwritten digits twice, from the same weights: with sigmoid, and with ReLU.

The derivative of sigmoid is at most 1/4, so each layer shrinks the backpropagated gradient. That of ReLU is 0 or 1.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from common import (
    CLASSES,
    build_network,
    compute_gradients,
    get_array_module,
    load_digit_split,
    save_figure,
    train_model,
)
from matplotlib.figure import Figure

from softwarp import nn

ACTIVATIONS = {"Sigmoid": nn.Sigmoid, "ReLU": nn.ReLU}
CHANCE_LOSS = np.log(CLASSES)
FINAL_STEPS = 5


class Result(NamedTuple):
    gradient_norms: np.ndarray  # of each layer's weights before training, from input to output
    losses: np.ndarray

    @property
    def gradient_norm_ratio(self) -> float:
        return self.gradient_norms[0] / self.gradient_norms[-1]

    @property
    def final_loss(self) -> float:
        return self.losses[-FINAL_STEPS:].mean()


def run_experiment(xp: ModuleType, hidden_layers: int = 6, epochs: int = 3) -> dict[str, Result]:
    training, _ = load_digit_split(xp)
    results = {}
    for name, activation in ACTIVATIONS.items():
        model = build_network(xp, [32] * hidden_layers, activation)
        compute_gradients(model, training.select_rows(slice(64)))
        norms = [float(xp.linalg.norm(layer.weight.grad)) for layer in model.layers if isinstance(layer, nn.Linear)]
        results[name] = Result(np.array(norms), train_model(name, model, training, epochs, lr=0.03))
    return results


def report_results(results: dict[str, Result]) -> None:
    figure = Figure((11, 4.5), layout="constrained")
    gradient_axes, loss_axes = figure.subplots(1, 2)
    for name, result in results.items():
        print(name)
        print("  gradient norms, input to output:", *(f"{norm:.1e}" for norm in result.gradient_norms))
        print(f"  ratio of the first layer's norm to the last layer's: {result.gradient_norm_ratio:.2g}")
        print(f"  loss over the last {FINAL_STEPS} steps: {result.final_loss:.3f} (chance is {CHANCE_LOSS:.3f})")
        gradient_axes.semilogy(range(1, len(result.gradient_norms) + 1), result.gradient_norms, "o-", label=name)
        loss_axes.plot(result.losses, label=name)
    gradient_axes.set(
        title="Gradient before training", xlabel="layer, from input to output", ylabel="norm of the weight gradient"
    )
    gradient_axes.locator_params("x", integer=True)
    gradient_axes.legend()
    loss_axes.axhline(CHANCE_LOSS, color="gray", linestyle=":", label="Chance")
    loss_axes.set(title="Training loss", xlabel="step", ylabel="minibatch cross-entropy (nats)", ylim=(0, None))
    loss_axes.legend()
    save_figure(figure, "vanishing_gradients.png")


if __name__ == "__main__":
    report_results(run_experiment(get_array_module()))
