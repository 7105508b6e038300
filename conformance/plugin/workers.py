"""Where xdist's workers are, on which machine and GPU, and what a dead one leaves there."""

import copy
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from bitparity.conformance.calling.startup import lasting_objects

_NAME = pytest.StashKey[str]()
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"

# In a worker's temporary folder.
SPOOLED = ("item", "call", "fault")
_FETCH = f"from {__name__} import take\nchannel.send(take(channel.receive()))"
_FETCH_SECONDS = 120


def is_check(report: pytest.TestReport) -> bool:
    """Whether the report's node is named by a canonical id."""
    return re.search(r"::\w+/[^:]+:[^:]+:\w+$", report.nodeid) is not None


class Seats:
    """In the controller: numbers the workers of each machine from 0."""

    def __init__(self) -> None:
        self._specs: dict[str, list[Any]] = {}

    def assign(self, node: Any) -> None:
        # A worker that replaces a dead one has the very same spec, and so takes over its GPU.
        spec = node.gateway.spec
        machine = str(spec.via or spec.ssh or spec.socket or spec.vagrant_ssh or "")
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
    runtimes = ("HIP", "CUDA") if torch.version.hip else ("CUDA",)
    variables = [f"{runtime}_VISIBLE_DEVICES" for runtime in runtimes]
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


def spool_name(worker: Mapping[str, Any]) -> str:
    return f"bitparity-{worker['testrunuid']}-{worker['workerid']}"


def spool_folder(name: str) -> Path:
    return Path(tempfile.gettempdir()) / name


def take(name: str) -> list[bytes] | None:
    """The contents of `SPOOLED`, which it then removes. None if they are not on this machine."""
    folder = spool_folder(name)
    try:
        return [(folder / file).read_bytes() for file in SPOOLED]
    except OSError:
        return None
    finally:
        discard(name)


def discard(name: str) -> None:
    shutil.rmtree(spool_folder(name), ignore_errors=True)


def remains_of(node: Any) -> list[bytes] | None:
    """From this machine, or else through a new gateway like the worker's own."""
    name = spool_name(node.workerinput)
    found: list[bytes] | None = take(name)
    if found:
        return found
    spec = copy.copy(node.gateway.spec)
    spec.id = f"remains-of-{node.gateway.id}"
    try:
        gateway = node.nodemanager.group.makegateway(spec)
        try:
            channel = gateway.remote_exec(_FETCH)
            channel.send(name)
            found = channel.receive(_FETCH_SECONDS)
        finally:
            gateway.exit()
    except Exception:
        # The machine went with its worker. The check keeps no result, and the run is incomplete.
        return None
    return found or None
