"""Lets the pages be written for reading as plain files, and still build as a site."""

import re
from typing import Any

from typer.testing import CliRunner

from medvcd_sdk.cli import app


def command_help() -> str:
    """Each command's `--help`, as Markdown."""
    sections = []
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        shown = CliRunner().invoke(app, [name, "--help"], prog_name="medvcd").stdout
        text = re.sub(r"\x1b\[[\d;]*m", "", shown).strip("\n")
        sections.append(f"## medvcd {name}\n\n```text\n{text}\n```")
    return "\n\n".join(sections)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fill in the commands, turn links that leave docs/ into paths, and unescape the bars in a
    table's code."""
    markdown = re.sub("<!-- commands -->", lambda _: command_help(), markdown)

    def path(link: re.Match[str]) -> str:
        text, target = link.groups()
        return f"`{target}`" if text.strip("`") in target else f"{text} (`{target}`)"

    def unescaped(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    markdown = re.sub(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)", path, markdown)
    return re.sub(r"(?m)^\|.*", unescaped, markdown)
