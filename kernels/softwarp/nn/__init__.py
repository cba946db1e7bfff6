"""Provides small layers for CuPy and NumPy arrays, with explicit `forward` and `backward` methods and no autograd."""

from softwarp.nn.layers import Layer, Linear, Parameter, ReLU, Sequential, Sigmoid
from softwarp.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss
from softwarp.nn.sgd import SGD

__all__ = [
    "SGD",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Layer",
    "Linear",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
]
