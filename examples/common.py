"""The examples share these functions, which select the array module, load data, train a model and save a plot."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from softwarp import nn
from softwarp.system import driver

Array = Any  # a NumPy or CuPy array

PIXELS = 64
CLASSES = 10
# Described in E. Alpaydin and C. Kaynak (1998), Cascading Classifiers, Kybernetika.
CREDIT = "Data: Optical Recognition of Handwritten Digits, by E. Alpaydin (UCI, 1998), as shipped with scikit-learn."


class Samples(NamedTuple):
    features: Array
    labels: Array

    def select_rows(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(self.features[rows], self.labels[rows])


def get_array_module() -> ModuleType:
    """Return CuPy on a GPU, and NumPy in the simulator."""
    if driver.is_simulating():
        return np
    try:
        import cupy
    except ImportError:
        raise SystemExit(f"On a GPU the examples need CuPy: {driver.format_install_advice()}.") from None
    return cupy


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def load_digit_split(xp: ModuleType) -> tuple[Samples, Samples]:
    """Return a stratified 3:1 split into training and held-out images. It is random, so both sets share writers."""
    images, labels = load_digits(return_X_y=True)
    training, held_out = train_test_split(np.arange(len(labels)), test_size=0.25, stratify=labels, random_state=0)
    centered = (images - images[training].mean(0)) / 8  # Pixel values range from 0 to 16.
    samples = Samples(xp.asarray(centered, "float32"), xp.asarray(labels))
    return samples.select_rows(training), samples.select_rows(held_out)


def build_network(
    xp: ModuleType, hidden_widths: Sequence[int], activation: Callable[[], nn.Layer] = nn.ReLU
) -> nn.Sequential:
    """Return a network that maps pixels to logits. Its initial weights depend only on `hidden_widths`."""
    rng = np.random.default_rng(0)
    widths = [PIXELS, *hidden_widths]
    layers = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width, gain=2**0.5, xp=xp, rng=rng), activation()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES, xp=xp, rng=rng))


def compute_gradients(model: nn.Layer, batch: Samples) -> float:
    """Compute the gradients of `model` on `batch`, and return the mean cross-entropy."""
    criterion = nn.CrossEntropyLoss()
    loss = criterion(model(batch.features), batch.labels)
    model.backward(criterion.backward())
    return float(loss)


def train_model(name: str, model: nn.Layer, samples: Samples, epochs: int, lr: float) -> np.ndarray:
    """Run SGD with momentum on minibatches of about 64 samples, and return the loss of each minibatch."""
    rng = np.random.default_rng(0)
    sample_count = len(samples.labels)
    batches = [
        rows for _ in range(epochs) for rows in np.array_split(rng.permutation(sample_count), sample_count // 64)
    ]
    optimizer = nn.SGD(model.parameters(), lr, momentum=0.9)
    losses = []
    for rows in track(batches, f"{name:<20}"):
        losses.append(compute_gradients(model, samples.select_rows(rows)))
        optimizer.step()
    return np.array(losses)


def save_figure(figure: Figure, filename: str, credit: str = CREDIT) -> None:
    figure.supxlabel(credit, fontsize="small", color="dimgray")
    figure.savefig(filename, dpi=120)
    print(f"{credit}\nSaved {Path(filename).resolve()}")
