"""Lets the pages be written for reading as plain files, and still build as a site."""

import re
from typing import Any


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Turn links that leave docs/ into paths, and unescape the bars in a table's code."""

    def path(link: re.Match[str]) -> str:
        text, target = link.groups()
        return f"`{target}`" if text.strip("`") in target else f"{text} (`{target}`)"

    def unescaped(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    markdown = re.sub(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)", path, markdown)
    return re.sub(r"(?m)^\|.*", unescaped, markdown)
