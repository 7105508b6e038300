"""`kernel<<<grid, block, shared>>>(arguments)`, read as data and never executed as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.errors import InputError, unknown_name

_LINE = re.compile(r"\s*(.+?)\s*<<<(.+)>>>\s*\((.*)\)\s*;?\s*", re.DOTALL)
_LONGEST = 1000
_SIZES = ("experts", "rows", "cols", "numel")
_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    # As in C, integers divide to an integer.
    ast.Div: lambda a, b: a // b if isinstance(a + b, int) else a / b,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil_div": ceil_div,
    "min": min,
    "max": max,
    "dim3": lambda *sizes: sizes,
    "float": lambda value: np.float32(float(value)),
    "double": lambda value: np.float64(float(value)),
    "stride": lambda tensor, axis: tensor.stride(axis),
}


@dataclass(frozen=True)
class LaunchLine:
    kernel: str
    configuration: list[ast.expr]
    arguments: list[ast.expr]

    @classmethod
    def parse(cls, text: str) -> "LaunchLine":
        found = _LINE.fullmatch(text) if len(text) <= _LONGEST else None
        try:
            configuration, arguments = map(_expressions, found.groups()[1:]) if found else ([], [])
        except SyntaxError:
            configuration = arguments = []
        if found is None or len(configuration) not in (2, 3):
            raise InputError(
                f"launch is {text[:_LONGEST]!r}; write kernel<<<grid, block>>>(arguments), in at "
                f"most {_LONGEST} characters, with shared bytes after the block if it needs any."
            )
        return cls(found[1], configuration, arguments)

    def check_names(self, ports: Collection[str]) -> None:
        known = list(dict.fromkeys([*ports, *_SIZES, *_FUNCTIONS]))
        allowed = (
            ast.Name,
            ast.Constant,
            ast.BinOp,
            ast.Call,
            ast.Load,
            ast.UnaryOp,
            ast.USub,
            *_OPERATORS,
        )
        for expression in (*self.configuration, *self.arguments):
            for node in ast.walk(expression):
                if isinstance(node, ast.Name) and node.id not in known:
                    raise unknown_name("name in the launch line:", node.id, known)
                is_text = isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
                if is_text or not isinstance(node, allowed):
                    raise InputError(
                        f"the launch line cannot hold {ast.unparse(expression)!r}; use numbers, "
                        f"+ - * / % and {', '.join(known)}."
                    )

    def evaluate(
        self, ports: Mapping[str, Any], shape: tuple[int, ...]
    ) -> tuple[Any, Any, int, list[Any]]:
        """The grid, the block, the dynamic shared bytes and the arguments."""
        sizes = (math.prod(shape[:-2]), *(1, 1, *shape)[-2:], math.prod(shape))
        names = {**_FUNCTIONS, **dict(zip(_SIZES, sizes, strict=True)), **ports}
        grid, block, *shared = (_value(expression, names) for expression in self.configuration)
        values = [_value(expression, names) for expression in self.arguments]
        return grid, block, sum(shared), [np.float32(v) if type(v) is float else v for v in values]


def _expressions(text: str) -> list[ast.expr]:
    parsed = ast.parse(f"[{text}]", mode="eval").body
    return parsed.elts if isinstance(parsed, ast.List) else []


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(id=name):
            return names[name]
        case ast.UnaryOp(operand=operand):
            return -_value(operand, names)
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_value(left, names), _value(right, names))
        case ast.Call(func=function, args=arguments):
            return _value(function, names)(*(_value(argument, names) for argument in arguments))
    return ast.literal_eval(node)
