"""Finding a user's function from text: `FILE.py:function` or `module:function`."""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from bitparity.conformance.calling.watchdog import watched
from bitparity.conformance.core.float_modes import FloatMode
from bitparity.conformance.engine.declaring import Against, OldKernel
from bitparity.reference.base.errors import BitparityError, InputError, unknown_name

# After a kernel's own name: its reference or its old version, and their example.
_CLAUSE = re.compile(r"(.+) (against|like) (.+:[\w.]+) with (.+)", re.DOTALL)


class Named(NamedTuple):
    """A contract and keywords, with any function in them loaded. `clause` names that again."""

    contract: Against | None
    keywords: dict[str, Any]
    clause: str = ""


def named_in(spec: str, contract: str | None, keywords: Mapping[str, Any]) -> tuple[str, Named]:
    """The kernel's own spec, and what it is checked against."""
    if found := _CLAUSE.fullmatch(spec):
        own, word, reference, example = found.groups()
        return own, named(reference, {**keywords, "example": example}, word=word)
    return spec, named(contract, keywords)


def named(
    contract: Against | None,
    keywords: Mapping[str, Any],
    folder: Path = Path(),
    word: str = "against",
) -> Named:
    """Files lie in `folder`. An example's bare name is looked up beside its function."""
    if not isinstance(contract, str) or not (":" in contract or contract.endswith(".py")):
        return Named(contract, dict(keywords))

    def located(spec: str) -> str:
        place, name = split_spec(spec)
        return f"{folder / place if place.endswith('.py') else place}{name and ':'}{name}"

    function, example = load_function(located(contract)), keywords.get("example")
    if not isinstance(example, str):
        raise InputError(
            f"{contract} needs an example; name the function that makes its arguments, as in "
            f"--example {split_spec(contract)[0]}:inputs."
        )
    example = located(f"{split_spec(contract)[0]}:{example}" if example.isidentifier() else example)
    return Named(
        function if word == "against" else OldKernel(function),
        {**keywords, "example": load_function(example)},
        f" {word} {located(contract)} with {example}",
    )


def load_function(spec: str) -> Any:
    place, name = split_spec(spec)
    if not name:
        raise InputError(f"{spec!r} names no function; write {place}:FUNCTION.")
    found: Any = load_module(place)[0]
    for part in name.split("."):
        if not hasattr(found, part):
            callables = [key for key, value in vars(found).items() if callable(value)]
            raise unknown_name(f"function in {place}:", part, callables)
        found = getattr(found, part)
    return found


def split_spec(spec: str) -> tuple[str, str]:
    for suffix in (".py", ".cu"):
        head, found, name = spec.rpartition(f"{suffix}:")
        if found:
            return head + suffix, name
        if spec.endswith(suffix):
            return spec, ""
    place, _, name = spec.partition(":")
    return place, name


@cache
def load_module(place: str) -> tuple[ModuleType, FloatMode]:
    """With the floating-point mode that importing it left, which is for its own kernels only."""
    path = Path(place)
    if place.endswith(".py") and not path.is_file():
        raise InputError(
            f"{place} does not exist; give FILE.py[:function], module:function or FILE.cu:kernel."
        )
    if "/" in place and path.is_dir():
        raise InputError(
            f"{place} is a folder; name the files that hold kernels, such as {path / 'FILE.py'}, "
            f"or give the folder to pytest."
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
