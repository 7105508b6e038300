"""A contract's options, as a pydantic model whose errors say what to give instead."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self

import pydantic

from bitparity.reference.base.errors import (
    InputError,
    did_you_mean,
    flag,
    one_of,
    whole_number,
)
from bitparity.reference.layouts.table import layout
from bitparity.reference.recipes.tensor_scale_rules import fp8_format

VALUE_DTYPES = ("float32", "float16", "bfloat16")


def dtype_name(dtype: object) -> str:
    """The plain name of a torch, NumPy or ml_dtypes type."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)


def read_by(read: Callable[[str, Any], Any]) -> pydantic.PlainValidator:
    """`read` takes the option's name and value, and returns the value as JSON would hold it."""
    return pydantic.PlainValidator(lambda value, info: read(info.field_name, value))


def read_after(read: Callable[[Any, dict[str, Any]], Any]) -> pydantic.PlainValidator:
    """`read` takes the value, and the fields that come before this one."""
    return pydantic.PlainValidator(lambda value, info: read(value, info.data))


def default_after(choose: Callable[[dict[str, Any]], Any]) -> Any:
    """A default that follows from the fields before this one."""
    return pydantic.Field(default_factory=choose)


def choice(known: Collection[str]) -> pydantic.PlainValidator:
    return read_by(lambda name, value: one_of(name, value, known))


def dtype_choice(known: Collection[str]) -> pydantic.PlainValidator:
    return read_by(lambda name, value: one_of(name, dtype_name(value), known))


def whole(least: int, most: int) -> pydantic.PlainValidator:
    return read_by(lambda name, value: whole_number(name, value, least, most))


Flag = Annotated[bool, read_by(flag)]
DTypeName = Annotated[str, dtype_choice(VALUE_DTYPES)]
LayoutName = Annotated[str, read_by(lambda name, value: layout(value).name)]
# One of the two formats that TransformerEngine scales to.
Fp8Name = Annotated[str, read_by(lambda name, value: fp8_format(value).name)]
Padding = Annotated[str, choice(("zero", "any"))]


class UnknownOption(InputError):
    """`others` are the caller's own keywords, which may have been meant too."""

    def __init__(
        self, contract: str, name: str, known: Collection[str], others: Collection[str] = ()
    ) -> None:
        self.contract, self.name, self.known = contract, name, known
        own = f"Its options are: {', '.join(known)}." if known else "It has none."
        nearest = did_you_mean(name, [*known, *others])
        super().__init__(f"unknown option of {contract}: {name!r}.{nearest} {own}")


class Options(pydantic.BaseModel):
    """The base of every contract's options. `subject` is the part of its name after the slash."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    subject: str = ""

    @classmethod
    def read(cls, contract: str, given: Mapping[str, Any]) -> Self:
        try:
            options = cls.model_validate({**given, "subject": contract.partition("/")[2]})
        except pydantic.ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None
        known = options.values()
        for name in given:
            if name not in known:
                raise UnknownOption(contract, name, known)
        return options

    def inapplicable(self) -> Collection[str]:
        """The fields that mean nothing beside the others. To give one is an error."""
        return ()

    def values(self) -> dict[str, Any]:
        left_out = {"subject", *self.inapplicable()}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults. They name the contract in ids and records."""
        fields, data = type(self).model_fields, vars(self)

        def default(name: str) -> Any:
            # pydantic's `get_default` inspects the factory's signature each time.
            choose: Any = fields[name].default_factory
            return choose(data) if choose else fields[name].default

        return {name: value for name, value in self.values().items() if value != default(name)}
