"""Where xdist's workers are: on which machine, and on which of its GPUs."""

import os
import platform
import subprocess
import sys
from typing import Any

import pytest

_NAME = pytest.StashKey[str]()
_COUNT_GPUS = (
    "from cuda.bindings import driver as d; d.cuInit(0); print(d.cuDeviceGetCount()[1] or 0)"
)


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


def cuda_has_started() -> bool:
    """As when a conftest.py asks torch for a GPU. Until then the driver answers with an error."""
    from cuda.bindings import driver

    return not driver.cuDeviceGetCount()[0]


def take_seat(config: pytest.Config) -> None:
    """In a worker, before CUDA starts. Hiding the other GPUs makes any kernel's "cuda" its own."""
    given = config.workerinput  # type: ignore[attr-defined]
    names = [platform.node()] if given.get("parity_is_remote") else []
    count = count_gpus() if config.option.parity_spread else 0
    if count > 1 and cuda_has_started():
        names.append("not spread: CUDA had started before the plugin")
    elif count > 1:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else list(map(str, range(count)))
        own = os.environ["CUDA_VISIBLE_DEVICES"] = visible[given["parity_seat"] % count].strip()
        names.append(f"GPU {own}")
    config.stash[_NAME] = ", ".join(names)


def worker_name(config: pytest.Config) -> str:
    """Empty unless the worker is on another machine, or has a GPU of its own."""
    return config.stash.get(_NAME, "")
