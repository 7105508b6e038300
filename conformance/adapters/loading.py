"""Finding kernels from text: `FILE.py[:function]`, `module[:function]` or `FILE.cu[:kernel]`."""

import importlib
import importlib.util
import sys
import traceback
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bitparity.conformance.adapters.raw_cuda import kernels_in_file
from bitparity.conformance.calling.watchdog import watched
from bitparity.conformance.core.float_modes import FloatMode
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.api import amended, kernels_of
from bitparity.conformance.engine.claims import claims_in
from bitparity.reference.base.errors import BitparityError, InputError, unknown_name


def load_kernels(spec: str, contract: str | None, keywords: dict[str, Any]) -> list[Kernel]:
    place, name = _split(spec)
    if place.endswith(".cu"):
        return kernels_in_file(Path(place), name, contract, keywords)
    module, float_mode = _module(place)
    claims = [
        (found_as, claim)
        for found_as, claim in claims_in(vars(module))
        if contract in (None, claim.contract.name) and name in ("", found_as)
    ]
    kernels = [
        amended(claim, {"origin": f"{place}:{found_as}", **keywords}) for found_as, claim in claims
    ]
    if name and not kernels:
        kernels = kernels_of(load_function(spec), contract, {"origin": spec, **keywords})
    if not kernels:
        raise InputError(
            f"{place} has no function with @implements{f' for {contract}' if contract else ''}; "
            f"decorate one, or give {place}:FUNCTION with --contract."
        )
    return [replace(kernel, float_mode=copy(float_mode)) for kernel in kernels]


def load_function(spec: str) -> Any:
    place, name = _split(spec)
    if not name:
        raise InputError(f"{spec!r} names no function; write {place}:FUNCTION.")
    found: Any = _module(place)[0]
    for part in name.split("."):
        if not hasattr(found, part):
            callables = [key for key, value in vars(found).items() if callable(value)]
            raise unknown_name(f"function in {place}:", part, callables)
        found = getattr(found, part)
    return found


def _split(spec: str) -> tuple[str, str]:
    for suffix in (".py", ".cu"):
        head, found, name = spec.rpartition(f"{suffix}:")
        if found:
            return head + suffix, name
        if spec.endswith(suffix):
            return spec, ""
    place, _, name = spec.partition(":")
    return place, name


@cache
def _module(place: str) -> tuple[ModuleType, FloatMode]:
    """With the floating-point mode that importing it left, which is for its own kernels only."""
    path = Path(place)
    if place.endswith(".py") and not path.is_file():
        raise InputError(
            f"{place} does not exist; give FILE.py[:function], module:function or FILE.cu:kernel."
        )
    folder = path.absolute().parent if place.endswith(".py") else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        float_mode, is_file = FloatMode(), place.endswith(".py")
        with watched("importing", place), float_mode.applied():
            module = _run_file(path.absolute()) if is_file else importlib.import_module(place)
        return module, float_mode
    except (BitparityError, KeyboardInterrupt):
        raise
    except BaseException as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path.absolute())
        ]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise InputError(
            f"{place} cannot be imported{line}: {type(error).__name__}: {error}"
        ) from None


def _run_file(path: Path) -> ModuleType:
    earlier = sys.modules.get(path.stem)
    if earlier is not None and getattr(earlier, "__file__", None) == str(path):
        return earlier
    # A file called torch.py or test.py must not take the place of the real module.
    found = (
        importlib.util.find_spec(path.stem)
        if path.stem.isidentifier() and earlier is None
        else None
    )
    name = path.stem if found and found.origin == str(path) else f"bitparity_kernel_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
