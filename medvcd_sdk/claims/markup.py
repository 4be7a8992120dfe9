"""From Markdown, HTML, JSON or plain text to blocks of prose, each with its place."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from html.parser import HTMLParser
from typing import Any, NamedTuple

from medvcd_sdk.claims.prose import Block, Prose
from medvcd_sdk.claims.records import blocks_of_json, blocks_of_table
from medvcd_sdk.thoughts import CLOSERS, OPENERS

_OPENERS, _CLOSERS = ("|".join(map(re.escape, marks)) for marks in (OPENERS, CLOSERS))
_THOUGHT_MARK = re.compile(f"({_OPENERS})|{_CLOSERS}", re.IGNORECASE)
# A terminal's colour codes, soft hyphens and the like, which would split or join words.
_UNSEEN = re.compile(r"\x1b\[[\d;]{0,32}m|[\0\xad\u200b-\u200f\u2060\ufeff]")
_TAG = re.compile(r"</?[A-Za-z][\w:-]{0,32}(?:\s[^<>]{0,2000}=[^<>]{0,2000})?\s?/?>")
_STRAY_BRACKET = re.compile(r"<(?=[A-Za-z][^<>=]{0,200}\s[^<>=/]{1,200}>)")
_JSON = re.compile(r'\{\s*"|\[\s*[{"]')
_BULLET = re.compile(r"^([ \t]*)[•·●○◦▪‣–—][ \t]*", re.MULTILINE)
_PIECE = re.compile(r"[^\W_]+|.", re.DOTALL)
_MOST_NESTING = 64
_FARTHEST = 4000  # Characters of markup between two words.
_INLINE = "a b i u em strong span code mark small sub sup font abbr"
_UNSHOWN = ("s", "del", "strike", "script", "style", "title")


def read_blocks(text: str) -> list[Block]:
    """The headings, paragraphs, list items and records of a text, less a model's thoughts."""
    spoken = Prose.joined([Prose.of(text, *span) for span in _outside_thoughts(text)], "\n\n")
    source = spoken.without(_UNSEEN)
    finder = _Finder(source)
    blocks: list[Block] = []
    for part in _parts(source.text):
        if isinstance(part, _Json):
            blocks += blocks_of_json(_placed(part.value, finder))
        else:
            page = _Page(finder)
            page.feed(_as_html(part))
            page.close()
            blocks += page.blocks
    return blocks


def _outside_thoughts(text: str) -> list[tuple[int, int]]:
    """A template may open the thought in the prompt, and a limit on tokens may leave it open."""
    spans: list[tuple[int, int]] = []
    start: int | None = 0
    for mark in _THOUGHT_MARK.finditer(text):
        if mark[1] and start is not None:
            spans.append((start, mark.start()))
        start = None if mark[1] else mark.end()
    return spans if start is None else [*spans, (start, len(text))]


class _Finder:
    """Finds the words that a parser gives in the source, since no parser says where they were."""

    def __init__(self, source: Prose) -> None:
        self._places, self._at = [*source.places, *source.places[-1:]], 0
        self._text = _TAG.sub(lambda tag: "\0" * len(tag[0]), source.text)

    def place(self, text: str) -> Prose:
        """`text` with its places. Texts must come in the order of the source."""
        places: list[int] = []
        for piece in _PIECE.findall(text):
            reach = _FARTHEST if piece.isalnum() else len(piece)
            found = self._text.find(piece, self._at, self._at + reach)
            if found < 0:  # It was written as an entity or an escape.
                places += [self._places[self._at]] * len(piece)
            else:
                self._at = found + len(piece)
                places += self._places[found : self._at]
        return Prose(text, places)


class _Json(NamedTuple):
    value: Any


def _parts(text: str) -> Iterator[str | _Json]:
    """The text, cut into JSON values and what lies between them."""
    at = 0
    # Numbers stay as written, so that they can be found again.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
    while opening := _JSON.search(text, at):
        try:
            value, end = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            if (value := _cut_short(text[opening.start() :])) is None:
                break
            end = len(text)
        yield text[at : opening.start()]
        yield _Json(value)
        at = end
    yield text[at:]


def _cut_short(text: str) -> Any:
    """What there is of a JSON value that a limit on tokens has ended, or None if it is not one."""
    from pydantic_core import from_json  # Late, since few texts need it.

    try:
        return from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def _placed(value: Any, finder: _Finder, depth: int = 0) -> Any:
    """A JSON value with Prose for each key and scalar. An object becomes a tuple of pairs."""
    if isinstance(value, dict) and depth < _MOST_NESTING:
        return tuple(
            (finder.place(key.replace("_", " ")), _placed(each, finder, depth + 1))
            for key, each in value.items()
        )
    if isinstance(value, list) and depth < _MOST_NESTING:
        return [_placed(each, finder, depth + 1) for each in value]
    return finder.place(value if isinstance(value, str) else json.dumps(value))


@cache
def _markdown() -> Any:
    from markdown_it import MarkdownIt

    # Reports indent their lines, which is no code. A line like a link's definition is text too.
    parser = MarkdownIt("commonmark", {"maxNesting": 2 * _MOST_NESTING})
    return parser.enable(["table", "strikethrough"]).disable(["code", "reference"])


def _as_html(text: str) -> str:
    parser = _markdown()
    tokens = parser.parse(_STRAY_BRACKET.sub("&lt;", _BULLET.sub(r"\1- ", text)))
    if any(token.level > _MOST_NESTING for token in tokens):  # The parser drops what lies deeper.
        return escape(text)
    return str(parser.renderer.render(tokens, parser.options, {}))


@dataclass(eq=False)
class _Page(HTMLParser):
    """Gathers the blocks of an HTML text."""

    finder: _Finder
    blocks: list[Block] = field(default_factory=list)
    _pieces: list[Prose] = field(default_factory=list)
    _rows: list[list[Prose]] = field(default_factory=list)
    _headed: bool = False
    _in_cell: bool = False
    _depth: int = 0
    _unshown: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def handle_data(self, data: str) -> None:
        placed = self.finder.place(data)
        if not self._unshown:
            self._pieces.append(placed)

    def handle_starttag(self, tag: str, attrs: Sequence[Any]) -> None:
        self._unshown += tag in _UNSHOWN
        if tag in ("td", "th", "tr"):
            self._end_cell()
            self._rows += [[]] * (tag == "tr" or not self._rows)
            self._headed |= tag == "th" and len(self._rows) == 1 and bool(self._rows[0])
            self._in_cell = tag != "tr"
        else:
            self._boundary(tag)
            self._depth += tag in ("ul", "ol", "dd")

    def handle_endtag(self, tag: str) -> None:
        self._unshown -= self._unshown > 0 and tag in _UNSHOWN
        if tag == "table":
            self._end_table()
        elif tag in ("td", "th", "tr"):
            self._end_cell()
        else:
            self._boundary(tag, heading=bool(re.fullmatch(r"h\d|dt", tag)))
            self._depth -= self._depth > 0 and tag in ("ul", "ol", "dd")

    def close(self) -> None:
        super().close()
        self._end_table()
        self._boundary("p")

    def _boundary(self, tag: str, heading: bool = False) -> None:
        if tag in _UNSHOWN or tag in _INLINE.split():
            return
        if self._in_cell or tag == "br":
            self._pieces.append(self.finder.place("\n"))
        elif (prose := self._taken()).text:
            self.blocks.append(Block(prose, self._depth, heading))

    def _taken(self) -> Prose:
        prose, self._pieces = Prose.joined(self._pieces).stripped(), []
        return prose

    def _end_cell(self) -> None:
        if self._in_cell:
            self._rows[-1].append(self._taken())
        self._in_cell = False

    def _end_table(self) -> None:
        self._end_cell()
        self.blocks += blocks_of_table(self._rows, self._headed, self._depth + 1)
        self._rows, self._headed = [], False
