"""Implements stochastic gradient descent with momentum."""

from collections.abc import Iterable

from softwarp.nn.layers import Parameter
from softwarp.spec.options import MAX_SCALE, make_range_check


class SGD:
    """Updates parameters by stochastic gradient descent, with PyTorch's momentum rule.

    Parameters
    ----------
    parameters : iterable of Parameter
        The parameters to update.
    lr : float
        The learning rate.
    momentum : float
        The decay factor of the velocity, from 0 to 1.
    """

    def __init__(self, parameters: Iterable[Parameter], lr: float, momentum: float = 0.0) -> None:
        self.lr = make_range_check(MAX_SCALE)("lr", lr)
        self.momentum = make_range_check(1)("momentum", momentum)
        self._parameters = list(parameters)
        self._velocities = [parameter.grad.copy() for parameter in self._parameters]
        for velocity in self._velocities:
            velocity.fill(0)

    def step(self) -> None:
        """Update each parameter in place: `velocity = momentum * velocity + grad`, then `value -= lr * velocity`."""
        for parameter, velocity in zip(self._parameters, self._velocities, strict=True):
            if self.momentum:
                velocity *= self.momentum
                velocity += parameter.grad
            parameter.value -= self.lr * (velocity if self.momentum else parameter.grad)
