"""Which line of a user's function is running, or has raised."""

import inspect
import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from bitparity.reference.base.errors import InputError, first_line
from bitparity.reference.formats import tensors

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), tensors.__file__)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """As "file.py:12: the line's text", for the first frame that is neither torch's nor ours."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        is_generated = file == "<string>" and frame.f_globals.get("__name__") != "__main__"
        if not (is_generated or file.startswith(_NOT_THE_USERS)):
            return f"{Path(file).name}:{line}: {linecache.getline(file, line).strip()}"
    return "the function"


def current_line() -> str:
    return users_line(traceback.walk_stack(inspect.currentframe()))


def refusal(reason: str) -> InputError:
    """Of the line that is running."""
    return InputError(f"{current_line()}\n{reason}")


def line_of(error: Exception) -> str:
    return users_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def raised_at(who: str, error: Exception) -> str:
    return f"{line_of(error)}\n{who} raises {type(error).__name__}: {first_line(error)}"
