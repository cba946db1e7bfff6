"""Defines a function that Dynamo adds to its graph untraced. Importing this loads Dynamo, which takes seconds."""

from typing import Any

import torch

from softwarp.torch.transforms import call_under_transform


@torch.compiler.allow_in_graph
def call_untraced(name: str, *inputs: Any) -> Any:
    return call_under_transform(name, *inputs)
