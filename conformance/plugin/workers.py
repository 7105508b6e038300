"""Where xdist's workers are: on which machine, and on which of its GPUs."""

import os
import platform
import subprocess
import sys
from typing import Any

import pytest

from bitparity.conformance.calling.startup import lasting_objects

_NAME = pytest.StashKey[str]()
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


def _machine_of(spec: Any) -> str:
    """Empty for the controller's own."""
    return str(spec.via or spec.ssh or spec.socket or spec.vagrant_ssh or "")


class Seats:
    """In the controller: numbers the workers of each machine from 0."""

    def __init__(self) -> None:
        self._specs: dict[str, list[Any]] = {}

    def assign(self, node: Any) -> None:
        # A worker that replaces a dead one has the very same spec, and so takes over its GPU.
        spec = node.gateway.spec
        machine = _machine_of(spec)
        specs = self._specs.setdefault(machine, [])
        seat = next((n for n, each in enumerate(specs) if each is spec), len(specs))
        specs[seat : seat + 1] = [spec]
        node.workerinput.update(parity_seat=seat, parity_is_remote=bool(machine))


def count_gpus() -> int:
    """In another process, since the driver reads CUDA_VISIBLE_DEVICES only once."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True, check=False
    )
    return int(done.stdout) if done.stdout.strip().isdigit() else 0


def take_seat(config: pytest.Config) -> None:
    """In a worker, before CUDA starts."""
    given = config.workerinput  # type: ignore[attr-defined]
    names = [platform.node()] if given.get("parity_is_remote") else []
    if config.option.parity_spread and (count := count_gpus()) > 1:
        names.append(_keep_one_gpu(given["parity_seat"] % count))
    config.stash[_NAME] = ", ".join(names)


def _keep_one_gpu(number: int) -> str:
    """Hiding the others makes any kernel's "cuda" this one. Returns what to call the worker."""
    with lasting_objects():
        import torch

    # ROCm reads CUDA's variable only if its own is not set.
    variables = [*["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip), "CUDA_VISIBLE_DEVICES"]
    before = {name: os.environ[name] for name in variables if name in os.environ}
    listed = next(iter(before.values()), "")
    own = listed.split(",")[number].strip() if listed else str(number)
    os.environ.update(dict.fromkeys(variables, own))
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if torch.cuda.device_count() == 1:
        return f"GPU {own}"
    # As when a conftest.py has asked torch for a GPU.
    for name in variables:
        del os.environ[name]
    os.environ.update(before)
    return "not spread: CUDA had started before the plugin"


def worker_name(config: pytest.Config) -> str:
    """Empty unless the worker is on another machine, or has a GPU of its own."""
    return config.stash.get(_NAME, "")
