"""The table of ways in which a kernel is called."""

from collections.abc import Callable
from dataclasses import dataclass

from bitparity.conformance.calling import huge, memory, streams, views
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array


@dataclass(frozen=True)
class CallMode:
    """`cause` and `blame` name the fault when inputs fail this way and pass when called plainly."""

    name: str
    call: Callable[[Caller, Inputs], dict[str, Array]]
    cause: str = ""
    blame: str = ""
    declare: tuple[str, object] | None = None
    shrinks: bool = True


PLAIN = CallMode("plain", Caller.plainly)
POISONED = CallMode("poisoned memory", memory.poisoned)
FENCED_AT_END = CallMode("inputs that end at a page's end", memory.fenced(at_end=True))
FENCED_AT_START = CallMode("inputs that start at a page's start", memory.fenced(at_end=False))
MISALIGNED = CallMode(
    "misaligned",
    views.viewed(views.PLACEMENTS["misaligned"]),
    "misaligned",
    "it assumes that its input is aligned; the same values pass at an aligned address",
    ("alignment", 16),
)
STRIDED = tuple(
    CallMode(
        name,
        views.viewed(placement),
        "strides-ignored",
        "it misreads a strided view; the same values pass when contiguous",
        ("contiguous", True),
    )
    for name, placement in views.PLACEMENTS.items()
    if name != MISALIGNED.name
)
READ_LATE = CallMode(
    "read after another call",
    memory.before_another_call,
    "shared-output",
    "its outputs share memory between calls, so a later call overwrites them",
)
REFILLED = CallMode(
    "inputs refilled in place",
    memory.refilled,
    "stale-input",
    "it remembers what an input held in an earlier call; the same values pass in new tensors",
)
SIDE_STREAM = CallMode(
    "on a side stream",
    streams.on_a_side_stream,
    "wrong-stream",
    "it does not run on the current stream; the same input passes on the default stream",
    shrinks=False,
)
GRAPH = CallMode(
    "replayed from a graph",
    streams.in_a_graph,
    "not-captured",
    "a graph does not capture all of its work, as when it launches on another stream",
    shrinks=False,
)
LARGE = CallMode(
    "repeated past 2**31 elements",
    huge.stacked_past_2_to_31,
    "index-limit",
    "an index or the grid overflows on a huge tensor; the same values pass in a small one",
    shrinks=False,
)

CALL_MODES = {
    mode.name: mode
    for mode in (
        *(PLAIN, POISONED, FENCED_AT_END, FENCED_AT_START, MISALIGNED, *STRIDED),
        *(READ_LATE, REFILLED, SIDE_STREAM, GRAPH, LARGE),
    )
}
