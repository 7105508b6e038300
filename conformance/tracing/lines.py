"""Which line of a user's function is running, or has raised."""

import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from bitparity.reference.base.errors import first_line
from bitparity.reference.formats import tensors

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), tensors.__file__)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """As "file.py:12: the line's text", for the first frame that is neither torch's nor ours."""
    for frame, line in frames:
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return f"{Path(file).name}:{line}: {linecache.getline(file, line).strip()}"
    return "the function"


def line_of(error: Exception) -> str:
    return users_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def raised_at(who: str, error: Exception) -> str:
    return f"{line_of(error)}\n{who} raises {type(error).__name__}: {first_line(error)}"
