"""A YAML file as text, lists and mappings that know their places. Nothing in it is constructed."""

import codecs
import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from bitparity.reference.base.errors import InputError

MOST_BYTES = 1 << 18
MOST_DEPTH = 20
MOST_VALUES = 50_000  # with every alias written out

_NULLS = ("", "~", "null")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOMS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_PLAIN_TAGS = ("str", "int", "bool", "seq", "map")
# By a part of the parser's complaint.
_SYNTAX_FIXES = {
    "'\\t'": "use spaces in place of tabs",
    "'`'": "remove the ``` lines around it",
    "escape": "put a pattern with backslashes in single quotes",
    "": "check the indentation, brackets and quotes here and just above",
}
_LISTED_AT_MOST = 12
_QUOTED_AT_MOST = 80


class PolicyWarning(UserWarning):
    """Part of a policy has no effect."""


@dataclass(frozen=True, eq=False)
class Node:
    """`key` names it in messages. `size` and `depth` count what its aliases stand for."""

    value: "str | list[Node] | dict[str, Node] | None"
    place: str
    key: str = "the file"
    size: int = 1
    depth: int = 0

    def error(self, text: str) -> InputError:
        return InputError(f"{self.place}: {text}")

    def entries(self, known: Collection[str] | None = None, example: str = "") -> dict[str, "Node"]:
        """Those of a mapping, which may have only `known` keys."""
        if not isinstance(self.value, dict):
            example = example or next(iter(known or ["key"]))
            raise self._is_not(f"it lines such as `{example}: ...`, indented under it")
        for key, entry in self.value.items():
            if known is not None and key not in known:
                raise entry.error(f"{self.key} takes no key {quoted(key)}. {advice(key, known)}")
        return self.value

    def mapping(
        self, known: Collection[str] | None = None, required: str = ""
    ) -> dict[str, "Node"]:
        """Its entries that have a value."""
        given = {k: v for k, v in self.entries(known, required).items() if v.value is not None}
        if required and required not in given:
            example = _EXAMPLES.get(required, "")
            raise self.error(f"{self.key} has no `{required}`; add it{example}.")
        return given

    def items(self) -> list["Node"]:
        """A list's entries. Anything else is a list of one."""
        entries = self.value if isinstance(self.value, list) else [self]
        return [replace(entry, key=self.key) for entry in entries]

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value:
            raise self._is_not("a name")
        return self.value

    def choice(self, known: Collection[str]) -> str:
        """The one of `known` that it spells, in any letter case."""
        text = self.text().strip()
        if found := spelt(text, known):
            return found
        fix = "Put brackets around a list: [a, b]." if "," in text else advice(text, known)
        raise self.error(f"{self.key} cannot be {quoted(text)}. {fix}")

    def flag(self) -> bool:
        if not isinstance(self.value, str) or self.value.lower() not in _FLAGS:
            raise self._is_not("true or false")
        return _FLAGS[self.value.lower()]

    def whole(self, least: int) -> int:
        try:
            number = int(self.text())
        except ValueError:
            number = least - 1
        if number < least:
            raise self._is_not(f"a whole number, {least} or more")
        return number

    def _is_not(self, wanted: str) -> InputError:
        kinds = {list: "a list", dict: "a mapping", type(None): "empty"}
        found = kinds.get(type(self.value)) or quoted(str(self.value))
        return self.error(f"{self.key} is {found}; give {wanted}.")


_EXAMPLES = {
    "enabled": ", as in `enabled: true`",
    "layers": ", as in `layers: {layer_types: [all]}`",
}


def quoted(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_AT_MOST else f"{text[:_QUOTED_AT_MOST]}...")


def spelt(text: str, known: Collection[str]) -> str | None:
    return next((name for name in known if name.lower() == text.lower()), None)


def advice(text: str, known: Collection[str]) -> str:
    lowered = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(text.lower()[:_QUOTED_AT_MOST], lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]!r}?"
    more = ", ..." if len(known) > _LISTED_AT_MOST else "."
    return f"Choose from: {', '.join(list(known)[:_LISTED_AT_MOST])}{more}"


def read_document(path: Path) -> Node:
    text = _text_of(path)
    try:
        documents = [each for each in _Composer(path, text).documents() if each.value is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        fix = next(fix for sign, fix in _SYNTAX_FIXES.items() if sign in str(error.problem))
        raise InputError(f"{path}:{line}: this is no YAML ({error.problem}); {fix}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: there is a control character here; save the file as plain text."
        ) from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here; remove the `---` above it.")
    return documents[0] if documents else Node({}, f"{path}:1")


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); give a YAML file.") from None
    if len(data) > MOST_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MOST_BYTES >> 10} KiB; select layers by number, "
            "type or pattern instead of listing them."
        )
    # Editors leave tabs at the ends of lines, and web pages no-break spaces. YAML takes neither.
    return "\n".join(line.rstrip() for line in decoded(data).replace("\xa0", " ").splitlines())


def decoded(data: bytes) -> str:
    """UTF-8, UTF-16 with its mark, or Windows-1252. A character cut off at the end is dropped."""
    try:
        return codecs.getincrementaldecoder(_BOMS.get(data[:2], "utf-8-sig"))().decode(data)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


class _Composer:
    """Works on the parser's events, so that a limit is met before the rest of the file is read."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._events = yaml.parse(text, Loader=yaml.SafeLoader)
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def _node(self, event: yaml.NodeEvent, level: int) -> Node:
        node = Node(None, f"{self._path}:{event.start_mark.line + 1 if event.start_mark else 1}")
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._anchors:
            raise node.error(
                f"*{event.anchor} names nothing that is complete by this line; define "
                f"&{event.anchor} above, or put a pattern in quotes."
            )
        if is_alias:
            node = replace(self._anchors[str(event.anchor)], place=node.place)
        self._admit(node, level, getattr(event, "tag", None))
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value.lower() in _NULLS
            node = replace(node, value=None if is_null else event.value)
        elif not is_alias:
            node = self._collection(node, level, isinstance(event, yaml.MappingStartEvent))
        if event.anchor and not is_alias:
            self._anchors[event.anchor] = node
        return node

    def _admit(self, node: Node, level: int, tag: str | None) -> None:
        self._values += node.size
        if self._values > MOST_VALUES:
            raise node.error(
                f"with its aliases written out, the file passes the limit of {MOST_VALUES:,} "
                "values; use fewer aliases and shorter lists."
            )
        if level + node.depth > MOST_DEPTH:
            raise node.error(f"this is nested past the limit of {MOST_DEPTH} levels; flatten it.")
        if tag and tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            raise node.error(f"a policy holds only plain values; remove the tag {quoted(tag)}.")

    def _collection(self, node: Node, level: int, is_mapping: bool) -> Node:
        children = []
        while isinstance(event := next(self._events), yaml.NodeEvent):
            children.append(self._node(event, level + 1))
        return replace(
            node,
            value=_entries(children) if is_mapping else children,
            size=1 + sum(child.size for child in children),
            depth=1 + max((child.depth for child in children), default=0),
        )


def _entries(children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = replace(key, key="a key").text()
        entry = replace(value, key=name, place=key.place)
        if name == "<<":
            for source in entry.items():
                merged = source.mapping() | merged
        elif own.setdefault(name, entry) is not entry:
            raise key.error(
                f"{quoted(name)} is already given at {own[name].place}; join the two, or rename "
                "a section."
            )
    return merged | own
