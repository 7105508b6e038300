"""What `run` or `check` is asked to do, as pytest's arguments and environment."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from bitparity.conformance import suite
from bitparity.conformance.adapters.selection import Selection
from bitparity.conformance.cli.arguments import RunOptions
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.inputs.tensors import locate
from bitparity.reference.base.errors import InputError

# Each holds about 1 GB of host memory, and half as much on a GPU.
_MOST_WORKERS_UNASKED = 16
_GATEWAY = re.compile(r"([1-9][0-9]{0,2}\*)?(.+//)?(popen|(ssh|socket|vagrant_ssh)=.+)(//.+)?")
# None of the surrounding project's configuration, conftest files or plugins applies.
ISOLATION = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def may_spread(selection: Selection) -> bool:
    """Whether the user left the choice of a GPU open."""
    chosen = selection.device or "auto" if selection.specs else selection.target
    return chosen in ("auto", "cuda")


def gpus_to_spread_over(selection: Selection, kernels: Sequence[Kernel]) -> int:
    """1 if the workers stay on the GPUs that the kernels name."""
    on_gpus = {kernel.device for kernel in kernels if kernel.device.startswith("cuda")}
    return torch.cuda.device_count() if may_spread(selection) and on_gpus == {"cuda:0"} else 1


def default_workers(selection: Selection, gpus: int) -> int:
    """A user's few kernels get one worker on each GPU, since each worker imports them."""
    return min(usable_cores(), max(gpus, 1 if selection.specs else _MOST_WORKERS_UNASKED))


def gateway_arguments(options: RunOptions) -> list[str]:
    if options.workers or options.sanitize:
        raise InputError("--tx goes with neither -n nor --sanitize; write N*SPEC for N workers.")
    gateways, proxies = options.gateways or [], options.proxies or []
    for spec in (*gateways, *proxies):
        if not _GATEWAY.fullmatch(spec):
            raise InputError(
                f"{spec!r} is no gateway of xdist's; write one like '4*ssh=HOST//python=PATH'."
            )

    def isolated(spec: str) -> str:
        settings = {"OMP_NUM_THREADS": "1", **ISOLATION}.items()
        return spec + "".join(f"//env:{k}={v}" for k, v in settings if f"env:{k}=" not in spec)

    return [*(f"--px={s}" for s in proxies), *(f"--tx={isolated(s)}" for s in gateways)]


def pytest_arguments(selection: Selection, options: RunOptions) -> list[str]:
    """No argument is a path of this machine on its own, which xdist would want to copy."""
    tensors = options.tensors
    for_the_plugin: dict[str, Any] = {
        "target": selection.target,
        "profile": selection.profile,
        "kernels": selection.sources,
        "library": selection.libraries,
        "check": selection.specs,
        "contract": selection.contract,
        "set": selection.keywords,
        "device": selection.device,
        "tensors": tensors if tensors is None or options.gateways else locate(tensors),
        "out": options.out,
        "seed": options.seed,
        "skip": options.skip,
        "known-failures": options.known_failures,
        "timeout": options.timeout,
        "shard": options.shard,
    }
    return [
        *("--pyargs", f"{suite.__name__}.test_kernels"),
        *(f"--config-file={os.devnull}", "--noconftest", "--import-mode=importlib"),
        # A root outside the package gives an item the same node id on every machine.
        f"--rootdir={os.path.dirname(os.devnull)}",
        *("-p", "xdist.plugin", "-p", "bitparity.conformance.plugin", "-p", "no:cacheprovider"),
        *("-p", "no:faulthandler", "-p", "no:warnings", "-p", "no:logging", "-p", "no:tmpdir"),
        *("-qq", "--tb=short", "--assert=plain"),
        "--dist=worksteal",
        "--max-worker-restart=1000000",
        *([f"-k={options.pattern}"] if options.pattern else []),
        *(
            f"--parity-{name}={value}"
            for name, values in for_the_plugin.items()
            for value in (values if isinstance(values, list | tuple) else [values])
            if value is not None
        ),
    ]
