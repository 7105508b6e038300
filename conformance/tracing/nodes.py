"""What a traced node is: its operator's name, and its result's shape and dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.core.options import dtype_name
from bitparity.reference.base.arrays import Shape


def held_as(dtype: torch.dtype) -> torch.dtype:
    """torch cannot compute with pairs of FP4 values, so they are followed as bytes."""
    return torch.uint8 if dtype_name(dtype) == "float4_e2m1fn_x2" else dtype


def name_of(node: Node) -> str:
    """An operator that works in place on an intermediate has the rule of the plain one."""
    if node.target is torch.ops.aten.view.dtype:
        return "view_dtype"
    name = str(getattr(node.target, "__name__", "")).partition(".")[0]
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def example_of(node: Node) -> Tensor:
    """A tensor of the result's shape and dtype; of the first, if there are several."""
    example = node.meta["val"]
    first: Tensor = example[0] if isinstance(example, tuple | list) else example
    return first


def shape_of(node: Node) -> Shape:
    return tuple(example_of(node).shape)


def dtype_of(node: Any) -> torch.dtype:
    return held_as(example_of(node).dtype)


def is_float(node: Node) -> bool:
    return dtype_of(node).is_floating_point or dtype_of(node).is_complex


def ancestors(*nodes: Node) -> set[Node]:
    """These, and all that they follow from."""
    found, pending = set(nodes), list(nodes)
    while pending:
        earlier = set(pending.pop().all_input_nodes) - found
        pending += earlier
        found |= earlier
    return found
