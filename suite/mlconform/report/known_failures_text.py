"""Edit the text of a known-failures file entry by entry, and leave all else as it was typed."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import tomlkit

from mlconform.errors import UsageError
from mlconform.report.known_failures import KnownFailure, parse_known_failures

_HEADING = re.compile(r"^[ \t]*\[\[?(?P<name>[^\[\]\n]+)\]\]?(?P<remark>[ \t]*(#.*)?\n)", re.M)
_COMMENT = r"[ \t]*#.*\n"


@dataclass(frozen=True)
class Block:
    """One entry. A comment that touches it is its own."""

    name: str
    body: str
    above: str = ""
    remark: str = "\n"

    @classmethod
    def of(cls, entry: KnownFailure) -> Self:
        fields = {"case": entry.case, "device": entry.device, "reason": entry.reason}
        return cls(entry.requirement, tomlkit.dumps({k: v for k, v in fields.items() if v}))

    @property
    def entry(self) -> KnownFailure:
        (entry,) = parse_known_failures(tomllib.loads(f"[{self.name}]\n{self.body}"))
        return entry

    def only_on(self, device: str) -> Self:
        return replace(self, body=f'device = "{device}"\n{self.body}')


Piece = Block | str


def split(text: str) -> Iterator[Piece]:
    """`text` is a valid known-failures file."""
    text = text.removesuffix("\n") + "\n"
    # What looks like a heading may be a line of a long string.
    headings = [each for each in _HEADING.finditer(text) if _is_toml(text[: each.start()])]
    starts = [_start_of_comments(text, each.start()) for each in headings]
    head = text[: starts[0]] if starts else text
    if inline := sorted(tomllib.loads(head).keys() - {"format"}):
        raise UsageError(
            f"The known failure {inline[0]} is written inline, and cannot be updated so. "
            f"Put it under a line [{inline[0]}]."
        )
    yield head
    for heading, start, end in zip(headings, starts, [*starts[1:], len(text)], strict=False):
        rest = text[heading.end() : end]
        loose = re.search(rf"^[ \t]*\n({_COMMENT}|[ \t]*\n)*\Z", rest, re.M)
        cut = loose.start() if loose and _is_toml(rest[: loose.start()]) else len(rest)
        yield Block(heading["name"], rest[:cut], text[start : heading.start()], heading["remark"])
        yield rest[cut:]


def _start_of_comments(text: str, heading: int) -> int:
    """Comments at the very top are about the whole file."""
    comments = re.search(rf"^({_COMMENT})+\Z", text[:heading], re.M)
    is_own = comments and comments.start() and _is_toml(text[: comments.start()])
    return comments.start() if comments and is_own else heading


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def join(pieces: Sequence[Piece]) -> str:
    def key(block: Block) -> str:
        return block.name.strip(" \t\"'")

    uses = Counter(key(piece) for piece in pieces if isinstance(piece, Block))
    text = ""
    for piece in pieces:
        if isinstance(piece, str):
            text += piece.lstrip("\n") if text.endswith("\n\n") else piece
        else:
            heading = f"[[{piece.name}]]" if uses[key(piece)] > 1 else f"[{piece.name}]"
            text += piece.above + heading + piece.remark + piece.body
    return text.rstrip("\n") + "\n"
