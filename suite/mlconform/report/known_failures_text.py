"""Edit a known-failures file entry by entry, and leave all else as it was typed."""

import itertools
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import tomlkit
from tomlkit.items import AoT, Comment, Item, Key, Table

from mlconform.core.errors import UsageError
from mlconform.core.known_failures import KnownFailure, parse_known_failures

_Lines = list[tuple[Key | None, Item]]
"""As tomlkit holds them. Comments and blank lines have no key."""


@dataclass(frozen=True)
class Block:
    """One entry, with the comments that touch it."""

    entry: KnownFailure
    name: str
    """The requirement's ID, as it was typed."""
    body: str
    above: str = ""
    remark: str = "\n"
    """The rest of the heading's line."""

    @classmethod
    def of(cls, entry: KnownFailure) -> Self:
        fields = {key: getattr(entry, key) for key in ("case", "device", "kind", "reason")}
        body = tomlkit.dumps({key: str(value) for key, value in fields.items() if value})
        return cls(entry, entry.requirement, body)

    def only_on(self, device: str) -> Self:
        body = tomlkit.dumps({"device": device}) + self.body
        return replace(self, entry=replace(self.entry, device=device), body=body)


Piece = Block | str


def split(text: str) -> Iterator[Piece]:
    """`text` is a valid known-failures file."""
    head, tables = _in_file_order(text.removesuffix("\n") + "\n")
    # Comments at the very top are about the whole file.
    is_top = all(isinstance(item, Comment) for _, item in head)
    head, above = _cut_last_comments(head) if tables and not is_top else (head, [])
    yield _text(head)
    for key, table in tables:
        # tomlkit counts the comments above a heading to the table before it.
        lines = table.value.body
        lines, below = (lines, []) if table is tables[-1][1] else _cut_last_comments(lines)
        own, apart = _cut_at_last_gap(lines)
        (entry,) = parse_known_failures({key: table.unwrap()})
        style = table.trivia
        remark = style.comment_ws + style.comment + style.trail
        yield Block(entry, table.display_name or key, _text(own), _text(above), remark)
        yield _text(apart)
        above = below


def _in_file_order(text: str) -> tuple[_Lines, list[tuple[str, Table]]]:
    """What precedes the first heading, and each table with its key."""
    head: _Lines = []
    by_key: dict[str, Iterator[Table]] = {}
    for key, item in tomlkit.parse(text).body:
        if key is None or key.key == "format":
            head.append((key, item))
        elif isinstance(item, AoT | Table) and not key.is_dotted():
            by_key[key.key] = iter(item.body if isinstance(item, AoT) else [item])
        else:
            raise UsageError(
                f"The known failure {key.key} is written inline, and only entries with a heading "
                f"can be updated. Put its keys under a line [{key.key}], one per line."
            )
    # tomlkit gathers the [[tables]] of one key, even where other tables stand between them.
    tables, position = [], len(_text(head))
    while position < len(text):
        end_of_heading = text.index("\n", position) + 1
        (name,) = tomllib.loads(text[position:end_of_heading])
        tables.append((name, table := next(by_key[name])))
        position = end_of_heading + len(table.as_string())
    return head, tables


def _cut_last_comments(lines: _Lines) -> tuple[_Lines, _Lines]:
    comments = itertools.takewhile(lambda line: isinstance(line[1], Comment), reversed(lines))
    at = len(lines) - len(list(comments))
    return lines[:at], lines[at:]


def _cut_at_last_gap(lines: _Lines) -> tuple[_Lines, _Lines]:
    """Comments after the last key are the entry's own, up to the first blank line."""
    at = 1 + max(number for number, (key, _) in enumerate(lines) if key is not None)
    while at < len(lines) and isinstance(lines[at][1], Comment):
        at += 1
    return lines[:at], lines[at:]


def _text(lines: _Lines) -> str:
    document = tomlkit.document()
    document.body.extend(lines)
    return document.as_string()


def join(pieces: Sequence[Piece]) -> str:
    def key(block: Block) -> str:
        return block.name.strip(" \t\"'")

    uses = Counter(key(piece) for piece in pieces if isinstance(piece, Block))
    parts: list[str] = []
    ending = ""
    for piece in pieces:
        if isinstance(piece, str):
            parts.append(piece.lstrip("\n") if ending == "\n\n" else piece)
        else:
            heading = f"[[{piece.name}]]" if uses[key(piece)] > 1 else f"[{piece.name}]"
            parts.append(piece.above + heading + piece.remark + piece.body)
        ending = (ending + parts[-1])[-2:]
    return "".join(parts).rstrip("\n") + "\n"
