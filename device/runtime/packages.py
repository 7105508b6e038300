"""What bitparity needs of the packages that it leaves to its user: torch, and CUDA's."""

import importlib
from functools import cache
from typing import Any

import torch
from packaging.version import Version

from bitparity.reference.base.errors import SetupError, first_line

OLDEST_TORCH = (2, 11)


def require_torch() -> None:
    """A bound among the dependencies would have pip replace the torch that is under test."""
    if Version(torch.__version__).release < OLDEST_TORCH:
        raise SetupError(
            f"torch is {torch.__version__}, but checking a kernel needs "
            f"{'.'.join(map(str, OLDEST_TORCH))} or later; use an environment that has one."
        )


@cache
def cuda_module(name: str) -> Any:
    """One of CUDA's Python modules, such as "bindings.driver"."""
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise missing_cuda(f"cuda.{name} cannot be imported ({first_line(error)})") from None


def missing_cuda(problem: str) -> SetupError:
    """With the command that adds the packages in torch's own version of CUDA."""
    bindings = toolkit = ""
    if version := torch.version.cuda:
        bindings, toolkit = f"=={version.partition('.')[0]}.*", f"=={version}.*"
    return SetupError(
        f"{problem}, and .cu kernels need that; pip install 'cuda-bindings{bindings}' "
        f"'cuda-toolkit[nvrtc,cudart,cccl,nvcc]{toolkit}'"
    )
