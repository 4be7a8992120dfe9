"""The pieces of HTML in which results show themselves in Jupyter. Users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape


def paragraph(text: str, small: bool = False) -> str:
    """`text` with its line breaks kept."""
    inner = f"<small>{escape(text)}</small>" if small else escape(text)
    return f'<p style="white-space: pre-wrap">{inner}</p>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of text, or nothing if it has no rows."""

    def line(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return body and f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def output(*pieces: str) -> str:
    """A cell's output. Jupyter would otherwise set text between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


def framed(page: str) -> str:
    """A whole page, whose styles and scripts cannot reach the notebook around it."""
    style = "width: 100%; height: 48em; border: 0; background: white"
    return output(
        f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'
    )
