"""What a dead worker left in its machine's temporary folder, and how the controller gets it."""

import copy
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FILES = ("item", "call", "fault")
_FETCH = f"from {__name__} import take\nchannel.send(take(channel.receive()))"
_FETCH_SECONDS = 120


def folder_name(worker: Mapping[str, Any]) -> str:
    return f"bitparity-{worker['testrunuid']}-{worker['workerid']}"


def folder_of(name: str) -> Path:
    return Path(tempfile.gettempdir()) / name


def take(name: str) -> list[bytes] | None:
    """The contents of `FILES`, which it then removes. None if they are not on this machine."""
    folder = folder_of(name)
    try:
        return [(folder / file).read_bytes() for file in FILES]
    except OSError:
        return None
    finally:
        discard(name)


def discard(name: str) -> None:
    shutil.rmtree(folder_of(name), ignore_errors=True)


def remains_of(node: Any) -> list[bytes] | None:
    """From this machine, or else through a new gateway like the worker's own."""
    name = folder_name(node.workerinput)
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
