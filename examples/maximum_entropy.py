"""Show that softmax is the maximum entropy distribution, in a classifier and in physics. docs/math.md derives this.

First, softmax regression is fit with no regularisation. At the minimum of the cross-entropy, which is the maximum
of the likelihood, the model has the data's feature moments, and more entropy than other distributions that have them.
Then the Boltzmann distribution, softmax(-E / T), is computed over a range of T, for degenerate energy levels.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from common import CLASSES, Array, Samples, get_array_module, save_figure, to_host
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.progress import Progress
from scipy.optimize import OptimizeResult, minimize
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import softwarp as sw
from softwarp import special

ENERGIES = (0.0, 1.0, 2.0, 4.0)
DEGENERACIES = (1.0, 3.0, 5.0, 7.0)  # the number of states in each level
LABEL_FRACTIONS = np.linspace(0, 0.9, 10)


class Fit(NamedTuple):
    cross_entropies: np.ndarray  # after each iteration
    entropies: np.ndarray  # the model's conditional entropy after each iteration
    log_likelihood: float  # per image
    accuracy: float
    model_moments: np.ndarray
    empirical_moments: np.ndarray
    mixture_entropies: np.ndarray  # for each of LABEL_FRACTIONS

    @property
    def max_moment_error(self) -> float:
        return np.abs(self.model_moments - self.empirical_moments).max()


class Boltzmann(NamedTuple):
    temperatures: np.ndarray
    probabilities: np.ndarray  # of each level
    log_partitions: np.ndarray
    entropies: np.ndarray  # over the states


def load_projected_digits(xp: ModuleType, sample_count: int | None) -> Samples:
    """Return two principal components and a constant. With all 64 pixels, the classes would be separable."""
    images, labels = (array[:sample_count] for array in load_digits(return_X_y=True))
    components = PCA(2, whiten=True, svd_solver="full").fit_transform(images)
    return Samples(xp.asarray(np.column_stack([components, np.ones(len(labels))])), xp.asarray(labels))


def compute_conditional_entropy(logits: Array) -> float:
    return float(sw.softmax_entropy(logits).mean())


@np.errstate(divide="ignore")  # a probability of 0 gives a logit of -inf, which is a mask
def fit_regression(xp: ModuleType, sample_count: int | None = None) -> Fit:
    """Fit softmax regression to the first `sample_count` images, or to all images if it is None."""
    features, labels = load_projected_digits(xp, sample_count)
    shape = (features.shape[1], CLASSES)
    cross_entropies = []
    entropies = []

    def compute_logits(weights: np.ndarray) -> Array:
        return features @ xp.asarray(weights.reshape(shape))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grad = sw.cross_entropy_with_grad(compute_logits(weights), labels)
        return float(loss), to_host(features.T @ grad).ravel()

    def record_iteration(intermediate_result: OptimizeResult) -> None:  # SciPy requires this parameter name.
        cross_entropies.append(intermediate_result.fun)
        entropies.append(compute_conditional_entropy(compute_logits(intermediate_result.x)))
        progress.update(task, description=f"L-BFGS iteration {len(entropies)}: loss {intermediate_result.fun:.12f}")

    def compute_moments(probabilities: Array) -> np.ndarray:
        return to_host(features.T @ probabilities) / len(labels)

    with Progress() as progress:
        task = progress.add_task("L-BFGS", total=None)
        options = {"ftol": 0, "gtol": 1e-8, "maxcor": 100}
        start = np.zeros(shape).ravel()
        solution = minimize(
            compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", callback=record_iteration, options=options
        )
        progress.update(task, total=1, completed=1)

    logits = compute_logits(solution.x)
    one_hot = xp.eye(CLASSES)[labels]
    probabilities = sw.softmax(logits)
    # The model and the labels have the same moments, and so does every mixture of them.
    mixtures = ((1 - fraction) * probabilities + fraction * one_hot for fraction in LABEL_FRACTIONS.tolist())
    return Fit(
        np.array(cross_entropies),
        np.array(entropies),
        log_likelihood=float((sw.log_softmax(logits) * one_hot).sum()) / len(labels),
        accuracy=float((logits.argmax(1) == labels).mean()),
        model_moments=compute_moments(probabilities),
        empirical_moments=compute_moments(one_hot),
        mixture_entropies=np.array([compute_conditional_entropy(xp.log(mixture)) for mixture in mixtures]),
    )


def compute_boltzmann(xp: ModuleType, steps: int = 41) -> Boltzmann:
    """Compute the distribution at `steps` temperatures, in one call with a temperature for each row."""
    temperatures = xp.asarray(np.geomspace(0.01, 100, steps))
    logits = xp.tile(-xp.asarray(ENERGIES), (steps, 1))
    degeneracies = xp.asarray(DEGENERACIES)
    options = {"temperature": temperatures, "bias": xp.log(degeneracies)}
    probabilities = sw.softmax(logits, **options)
    within_level_entropy = (probabilities * xp.log(degeneracies)).sum(1)  # Its states are equally likely.
    return Boltzmann(
        temperatures=to_host(temperatures),
        probabilities=to_host(probabilities),
        log_partitions=to_host(special.logsumexp(logits / temperatures[:, None], axis=1, b=degeneracies)),
        entropies=to_host(sw.softmax_entropy(logits, **options) + within_level_entropy),
    )


def report_fit(result: Fit, entropy_axes: Axes, moment_axes: Axes, mixture_axes: Axes) -> None:
    print(f"Softmax regression after {len(result.entropies)} iterations, with {result.accuracy:.1%} training accuracy")
    print(f"  -log likelihood per image  {-result.log_likelihood:.10f}")
    print(f"  cross-entropy              {result.cross_entropies[-1]:.10f}")
    print(f"  conditional entropy        {result.entropies[-1]:.10f}")
    print(f"  largest difference between the model's moments and the data's: {result.max_moment_error:.1e}")
    print(f"  entropy with {LABEL_FRACTIONS[1]:.0%} of the labels mixed in: {result.mixture_entropies[1]:.4f}")

    iterations = range(1, len(result.entropies) + 1)
    entropy_axes.semilogx(iterations, result.cross_entropies, label="cross-entropy")
    entropy_axes.semilogx(iterations, result.entropies, "--", label="conditional entropy")
    entropy_axes.set(title="The two entropies meet at the optimum", xlabel="L-BFGS iteration", ylabel="nats")
    entropy_axes.legend()
    moment_axes.axline((0, 0), slope=1, color="gray", linestyle=":")
    moment_axes.plot(result.empirical_moments.ravel(), result.model_moments.ravel(), "o", markersize=4)
    moment_axes.set(title="Feature moments, by feature and class", xlabel="data", ylabel="model")
    mixture_axes.plot(LABEL_FRACTIONS, result.mixture_entropies, "o-", markersize=4)
    mixture_axes.plot(0, result.mixture_entropies[0], "*", markersize=14, label="the model")
    mixture_axes.legend()
    mixture_axes.set(title="Same moments, less entropy", xlabel="weight of the labels in a mixture with the model")
    mixture_axes.set(ylabel="conditional entropy (nats)")


def report_boltzmann(result: Boltzmann, probability_axes: Axes, partition_axes: Axes, entropy_axes: Axes) -> None:
    state_count = int(sum(DEGENERACIES))
    print(f"Boltzmann distribution for energies {ENERGIES} with degeneracies {DEGENERACIES}")
    print(f"  log {state_count} = {np.log(state_count):.4f}")
    print(f"  {'T':>6} {'log Z':>8} {'entropy':>8}  probabilities")
    for i in np.linspace(0, len(result.temperatures) - 1, 5, dtype=int):
        columns = f"{result.temperatures[i]:6.3g} {result.log_partitions[i]:8.4f} {result.entropies[i]:8.4f}"
        print(f"  {columns} ", *(f"{p:.4f}" for p in result.probabilities[i]))

    probability_axes.semilogx(
        result.temperatures, result.probabilities, label=[f"E = {energy:g}" for energy in ENERGIES]
    )
    probability_axes.set(title="Boltzmann distribution, softmax(-E / T + log g)", ylabel="probability of a level")
    partition_axes.semilogx(result.temperatures, result.log_partitions)
    partition_axes.set(title="Log partition function", ylabel="log Z")
    entropy_axes.semilogx(result.temperatures, result.entropies)
    entropy_axes.set(title="Entropy", ylabel="nats")
    for axes in (partition_axes, entropy_axes):
        axes.axhline(np.log(state_count), color="gray", linestyle=":", label=f"log {state_count}")
    for axes in (probability_axes, partition_axes, entropy_axes):
        axes.set(xlabel="temperature T")
        axes.legend(loc="center left")


def report_results(fit: Fit, boltzmann: Boltzmann) -> None:
    figure = Figure((13, 8), layout="constrained")
    top_row, bottom_row = figure.subplots(2, 3)
    report_fit(fit, *top_row)
    report_boltzmann(boltzmann, *bottom_row)
    save_figure(figure, "maximum_entropy.png")


if __name__ == "__main__":
    xp = get_array_module()
    report_results(fit_regression(xp), compute_boltzmann(xp))
