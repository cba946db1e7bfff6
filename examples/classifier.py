"""Classify handwritten digits by softmax regression, O = XW + b, and then by a network with one ReLU layer.

The hyperparameters come from cross-validation within the training images.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from common import CLASSES, build_network, get_array_module, load_digit_split, save_figure, to_host, train_model
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

import softwarp as sw

HIDDEN_WIDTHS = {"Softmax regression": [], "ReLU network": [32]}


class Result(NamedTuple):
    training_losses: np.ndarray
    held_out_loss: float
    confusion: np.ndarray  # held-out images, by true and predicted digit

    @property
    def accuracy(self) -> float:
        return self.confusion.trace() / self.confusion.sum()


def run_experiment(xp: ModuleType, epochs: int = 10) -> dict[str, Result]:
    training, held_out = load_digit_split(xp)
    results = {}
    for name, hidden_widths in HIDDEN_WIDTHS.items():
        model = build_network(xp, hidden_widths)
        losses = train_model(name, model, training, epochs, lr=0.2)
        logits = model(held_out.features)
        confusion = confusion_matrix(to_host(held_out.labels), to_host(logits.argmax(1)))
        results[name] = Result(losses, float(sw.cross_entropy(logits, held_out.labels)), confusion)
    return results


def report_results(results: dict[str, Result]) -> None:
    figure = Figure((13, 4.5), layout="constrained")
    loss_axes, *confusion_axes = figure.subplots(1, 1 + len(results))
    for (name, result), axes in zip(results.items(), confusion_axes, strict=True):
        print(
            f"{name}: held-out accuracy {result.accuracy:.1%} ({result.confusion.trace()} of {result.confusion.sum()}),"
            f" cross-entropy {result.held_out_loss:.3f}"
        )
        loss_axes.semilogy(result.training_losses, label=name, linewidth=1)
        axes.imshow(result.confusion, cmap="Blues", norm="log", vmin=0.3, alpha=0.5)
        for actual, predicted in np.argwhere(result.confusion):
            axes.text(predicted, actual, result.confusion[actual, predicted], ha="center", va="center")
        axes.set(title=f"{name}: {result.accuracy:.1%} held out", xlabel="predicted digit", ylabel="true digit")
        axes.set(xticks=range(CLASSES), yticks=range(CLASSES))
    loss_axes.set(title="Training loss", xlabel="step", ylabel="minibatch cross-entropy (nats)")
    loss_axes.legend()
    save_figure(figure, "classifier.png")


if __name__ == "__main__":
    report_results(run_experiment(get_array_module()))
