"""Edit the text of a known-failures file entry by entry, and leave all else as it was typed."""

import functools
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
_COMMENT = re.compile(r"[ \t]*#.*\n")
_BLANK = re.compile(r"^[ \t]*\n", re.M)
_COMMENT_OR_BLANK = re.compile(r"[ \t]*(#.*)?\n")
_COMMENT_OR_STRING = re.compile(
    r"#[^\n]*"
    r'|(?P<long>"""(?:[^\\]|\\.)*?"{3,5}' + r"|'''.*?'{3,5})"
    r'|"(?:[^"\\]|\\.)*"' + r"|'[^']*'",
    re.S,
)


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

    @functools.cached_property
    def entry(self) -> KnownFailure:
        (entry,) = parse_known_failures(tomllib.loads(f"[{self.name}]\n{self.body}"))
        return entry

    def only_on(self, device: str) -> Self:
        return replace(self, body=f'device = "{device}"\n{self.body}')


Piece = Block | str


def split(text: str) -> Iterator[Piece]:
    """`text` is a valid known-failures file."""
    text = text.removesuffix("\n") + "\n"
    # What looks like a heading or a comment may be a line of a long string.
    outline = _COMMENT_OR_STRING.sub(lambda m: "x" * len(m[0]) if m["long"] else m[0], text)
    headings = list(_HEADING.finditer(outline))
    starts = []
    for heading in headings:
        start = _start_of_lines(outline, heading.start(), _COMMENT)
        starts.append(start or heading.start())  # Those at the very top are about the whole file.
    head = text[: starts[0]] if starts else text
    if inline := sorted(tomllib.loads(head).keys() - {"format"}):
        raise UsageError(
            f"The known failure {inline[0]} is written inline, and cannot be updated so. "
            f"Put it under a line [{inline[0]}]."
        )
    yield head
    for heading, start, end in zip(headings, starts, [*starts[1:], len(text)], strict=False):
        # Comments after a blank line are no longer the entry's.
        blank = _BLANK.search(outline, _start_of_lines(outline, end, _COMMENT_OR_BLANK), end)
        cut = blank.start() if blank else end
        body, above = text[heading.end() : cut], text[start : heading.start()]
        yield Block(heading["name"], body, above, heading["remark"])
        yield text[cut:end]


def _start_of_lines(text: str, end: int, pattern: re.Pattern[str]) -> int:
    """Where the run of matching lines begins that stops at `end`."""
    while end and pattern.fullmatch(text, start := text.rfind("\n", 0, end - 1) + 1, end):
        end = start
    return end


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
