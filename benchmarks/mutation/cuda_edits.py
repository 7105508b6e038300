"""Every mechanical edit of a `.cu` kernel's text: a constant, an operator, a cast or an index."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from mutation.mutant import Mutant

_FACTORS = (2, 0.5, 10, 1.03, 0.9)
_OTHERS = {
    " + ": (" - ",),
    " - ": (" + ",),
    " * ": (" + ", " / "),
    " / ": (" * ",),
    " % ": (" / ",),
    " >> ": (" << ",),
    " << ": (" >> ",),
    " & ": (" | ",),
    " < ": (" <= ",),
    " > ": (" >= ",),
    " >= ": (" > ",),
    " == ": (" != ",),
    " += ": (" = ",),
    "max(": ("min(",),
    "fmaxf(": ("fminf(",),
    "fminf(": ("fmaxf(",),
    "fabsf(": ("(",),
    "rintf(": ("roundf(", "floorf(", "truncf("),
    "expf(": ("exp2f(",),
    "sqrtf(": ("(",),
    "__NV_SATFINITE": ("__NV_NOSAT",),
    "__NV_E4M3": ("__NV_E5M2",),
}
_ROUNDINGS = (
    "float(__nv_bfloat16({}))",
    "float(__half({}))",
    "__int_as_float(__float_as_int({}) & -65536)",
)
_OPERATOR = "|".join(r"\b" * (old[0] != " ") + re.escape(old) for old in _OTHERS)

# A kind of edit, the text that it changes, and what may stand in its place.
_RULES: list[tuple[str, str, Callable[[re.Match[str]], list[str]]]] = [
    ("operator", _OPERATOR, lambda found: list(_OTHERS[found[0]])),
    ("operator", r" [-+*/&] [\w.]+(?![\w.(\[-])", lambda found: [""]),
    (
        "constant",
        r"(?<![\w.])(?<!\de-)(0x[0-9A-F]+|\d+)(?![\w.])",
        lambda found: [str(int(found[0], 0) + by) for by in (1, -1)],
    ),
    (
        "constant",
        r"(?<![\w.])\d+(\.\d+|e-\d+)f",
        lambda found: [f"{float(f'{float(found[0][:-1]) * by:.4g}')}f" for by in _FACTORS],
    ),
    (
        "cast",
        r"(const float \w+ = )(.*);",
        lambda found: [f"{found[1]}{each.format(found[2])};" for each in _ROUNDINGS],
    ),
    ("index", r"\[([^][]*[a-z][^][]*)\]", lambda found: [f"[({found[1]}) ^ 1]", "[0]"]),
]


def mutants_of(path: Path) -> Iterator[Mutant]:
    """Of the lines that a comment gives a step."""
    lines = path.read_text().split("\n")

    def text_with(number: int, line: str) -> str:
        return "\n".join([*lines[: number - 1], line, *lines[number:]])

    for number, line in enumerate(lines, 1):
        code, _, step = line.partition("  // ")
        seen = {code}
        for kind, pattern, others in _RULES if step else ():
            for found in re.finditer(pattern, code):
                for other in others(found):
                    after = code[: found.start()] + other + code[found.end() :]
                    if after not in seen:
                        seen.add(after)
                        yield Mutant(kind, after.strip(), number, partial(text_with, number, after))
