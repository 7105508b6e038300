"""Finding the declaration under which a kernel is spared a shape that it refuses."""

import math
from collections.abc import Callable, Mapping, Sequence

from bitparity.reference.base.arrays import Shape, round_up

_MULTIPLES = tuple(1 << power for power in range(1, 11))


def declaration_that_excludes(
    shape: Shape, units: Shape, plain: Shape, takes: Callable[[Shape], bool]
) -> str | None:
    """The `multiple_of`, or else the `max_shape`, under which a kernel is spared a refused shape.

    `units` are the multiples so far. They belong to the last sizes, after any experts.
    """
    experts, own = shape[: -len(units)], shape[-len(units) :]

    # With every size just past each multiple, one declaration serves the other shapes too.
    ragged = [n - n % (_MULTIPLES[-1] * unit) + unit for n, unit in zip(own, units, strict=True)]

    def takes_multiples(multiples: Sequence[int]) -> bool:
        rounded, other = (tuple(map(round_up, sizes, multiples)) for sizes in (own, ragged))
        is_near = math.prod(rounded) <= max(4 * math.prod(own), 1 << 28)
        return rounded != own and is_near and all(takes((*experts, *s)) for s in {rounded, other})

    for multiple in _MULTIPLES:
        multiples = [math.lcm(unit, multiple) for unit in units]
        if not takes_multiples(multiples):
            continue
        for axis, unit in enumerate(units):
            for least in (math.lcm(unit, each) for each in (1, *_MULTIPLES) if each < multiple):
                if takes_multiples([*multiples[:axis], least, *multiples[axis + 1 :]]):
                    multiples[axis] = least
                    break
        return f"multiple_of={tuple(multiples)}"
    for axis in reversed(range(len(units))):
        limit = 1 << (own[axis] - 1).bit_length() >> 1
        while limit >= max(plain[-2:]):
            if takes((*experts, *own[:axis], limit - limit % units[axis], *own[axis + 1 :])):
                return f"max_shape={tuple(limit if n == axis else None for n in range(len(own)))}"
            limit //= 2
    return None


def named_declaration_that_excludes(
    shape: Shape, units: Mapping[str, int], plain: Shape, takes: Callable[[Shape], bool]
) -> str | None:
    """The same for dimensions of any meaning, each of which is tried with the others plain."""
    multiples, limits = {}, {}
    for at, (name, unit) in enumerate(units.items()):

        def takes_size(size: int, at: int = at) -> bool:
            return takes((*plain[:at], size, *plain[at + 1 :]))

        size = shape[at]
        if size == plain[at] or takes_size(size):
            continue
        fitting = (math.lcm(unit, each) for each in _MULTIPLES if plain[at] % each == 0)
        if multiple := next(
            (m for m in fitting if size % m and all(map(takes_size, {round_up(size, m), 3 * m}))), 0
        ):
            multiples[name] = multiple
            continue
        powers = (1 << power for power in reversed(range((size - 1).bit_length())))
        larger = (round_up(each, unit) for each in powers if each > plain[at])
        if size > plain[at]:
            limits[name] = next(filter(takes_size, larger), plain[at])
    found = {"multiple_of": multiples, "max_shape": limits}
    return " and ".join(f"{name}={sizes}" for name, sizes in found.items() if sizes) or None
