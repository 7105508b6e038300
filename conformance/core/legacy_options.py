"""Reading a contract's options, and remembering which of them differ from their defaults."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from bitparity.conformance.core.options import VALUE_DTYPES, dtype_name
from bitparity.reference.base.errors import flag, one_of, unknown_name
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.tensor_scale_rules import fp8_format


class Options:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.defaults: dict[str, Any] = {}
        self.changed: dict[str, Any] = {}

    def take(self, name: str, default: Any, read: Callable[[Any], Any]) -> Any:
        """`read` checks the value and returns it in its canonical, JSON-like form."""
        self.defaults[name] = default
        value = read(self._given[name]) if name in self._given else default
        if value != default:
            self.changed[name] = value
        return value

    def choice(self, name: str, default: str, known: Collection[str]) -> str:
        return str(self.take(name, default, lambda value: one_of(name, value, known)))

    def flag(self, name: str) -> bool:
        return bool(self.take(name, False, lambda value: flag(name, value)))

    def layout(self, name: str, default: str) -> Layout:
        return get_layout(self.take(name, default, lambda value: get_layout(value).name))

    def fp8_format(self) -> Format:
        """One of the two that TransformerEngine scales to."""
        return get_format(self.take("format", "e4m3fn", lambda value: fp8_format(value).name))

    def out_dtype(self) -> str:
        def read(value: object) -> str:
            return one_of("out_dtype", dtype_name(value), VALUE_DTYPES)

        return str(self.take("out_dtype", "float32", read))

    def padding(self) -> str:
        return self.choice("padding", "zero", ("zero", "any"))

    def refuse_the_rest(self, contract: str, also_known: Collection[str] = ()) -> None:
        for name in self._given:
            if name not in self.defaults:
                raise unknown_name(f"option of {contract}:", name, [*self.defaults, *also_known])
