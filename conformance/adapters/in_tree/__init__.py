"""The in-tree CUDA kernels, claiming their contracts as anybody's kernel would."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitparity.conformance.adapters.in_tree import (
    attention,
    caches,
    casts,
    fused,
    gemms,
    layouts,
    moe,
    recipes,
)
from bitparity.conformance.adapters.in_tree.tensor_cores import (
    tensor_core_claims,
    tensor_core_kernel,
)
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.device.runtime.launching import kernels_from
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.device.runtime.targets import Target
from bitparity.reference.base.errors import InputError

NAME = "bitparity"

# Each has `claims` beyond every contract's defaults, a `launcher`, and `declarations`.
# Two fusions are kinds of `Decode`, so theirs is asked first.
_FAMILIES = (fused, casts, layouts, recipes, gemms, caches, attention, moe)


def in_tree_kernels(target: Target, thorough: bool, sources: Path | None = None) -> list[Kernel]:
    """`sources` is a folder of `.cu` files to use in place of the shipped ones."""
    claims = [
        *((name, {}) for name in contract_names()),
        *(claim for family in _FAMILIES for claim in family.claims(thorough)),
        *tensor_core_claims(target, thorough),
    ]
    kernels = (in_tree_kernel(name, options, target, sources, thorough) for name, options in claims)
    order = {name: place for place, name in enumerate(contract_names())}
    on_host = target.device.type == "cpu"
    distinct = {k.id: replace(k, takes_turns=on_host) for k in kernels if k is not None}
    return sorted(distinct.values(), key=lambda kernel: order[kernel.contract.name])


def in_tree_kernel(
    name: str, options: dict[str, Any], target: Target, sources: Path | None, thorough: bool = True
) -> Kernel | None:
    """None where we have no kernel: a user's own contract, or a GEMM of other arithmetic."""
    if sources is not None and not (sources / "cast/cast.cu").is_file():
        raise InputError(
            f"kernels is {str(sources)!r}, which has no cast/cast.cu; "
            f"give a copy of {KERNEL_FOLDER}."
        )
    contract = get_contract(name, options)
    origin = f"in-tree:{sources or ''}"

    def make(launcher: Callable[..., Any], /, **declared: Any) -> Kernel:
        function = kernels_from(sources)(launcher) if sources else launcher
        return make_kernel(
            function, contract=name, name=NAME, device=target.device, origin=origin, **declared
        )

    for family in _FAMILIES:
        if function := family.launcher(contract):
            function.__bitparity_cuda_source__ = True
            return make(function, **options, **family.declarations(contract, thorough))
    return tensor_core_kernel(contract, target, thorough, make)
