"""Reads `messages`, transformers' chat format, into turns. It opens no image and needs no torch."""

import os
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.prompts import Messages, Template

Exchange = tuple[Any, str, str]
"""What the user showed and said, and the answer."""

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_IMAGE_KEYS = ("image", "url", "path")


class Chat(NamedTuple):
    """A conversation up to the user's last message, which is `image` and `text`."""

    system: str | None
    earlier: list[Exchange]
    image: list[Any] | None
    text: str


class _Picture(NamedTuple):
    source: Any


_Part = str | _Picture


def images_in(image: Any) -> list[Any]:
    """The sources in what `ask` takes as its image: one, a list of them, or None."""
    if image is None:
        return []
    return list(image) if isinstance(image, list | tuple) else [image]


def read_messages(messages: Messages, image: Any = None) -> Chat:
    """The turns in `messages`. Neighbours of one role count as one message.

    `image` fills, in order, the image parts that name none. Without any such part, it joins the
    last message.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('`messages` is a list such as [{"role": "user", "content": "Why?"}].')
    read = [_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    runs = [
        (role, [part for _, parts in run for part in parts])
        for role, run in groupby(read, key=lambda each: each[0])
    ]
    system = _words(runs.pop(0)[1]) if runs[0][0] == "system" else ""
    if [role for role, _ in runs] != [*["user", "assistant"] * (len(runs) // 2), "user"]:
        raise InputError(
            "`messages` must have any system prompt first, and then start and end with the user."
        )
    said = _filled([parts for _, parts in runs[::2]], images_in(image))
    *earlier, last = map(_shown_and_said, said)
    answers = (_words(parts) for _, parts in runs[1::2])
    exchanges = [(*asked, answer) for asked, answer in zip(earlier, answers, strict=True)]
    return Chat(system or None, exchanges, *last)


def read_template(template: Template) -> Chat:
    """A prompt's system text, examples and own words. Its last message is the question's."""
    if isinstance(template, str):
        return Chat(None, [], None, template)
    if not isinstance(template, list | tuple):
        raise OptionError("A template is a string, such as '{question} Be brief.', or messages.")
    own_image = object()
    chat = read_messages(template, own_image)
    if [each is own_image for each in chat.image or ()] != [True]:
        raise InputError(
            "A prompt's last message shows the question's own image, and each earlier image "
            'part needs its "path".'
        )
    return chat


def with_paths(template: Any, locate: Callable[[str], str]) -> Any:
    """A copy of a prompt, with `locate` applied to the path of each of its examples' images."""

    def located(key: str, value: Any) -> Any:
        if key not in _IMAGE_KEYS or not isinstance(value, str | os.PathLike):
            return with_paths(value, locate)
        path = os.fspath(value)
        return path if _is_url(path) or _is_data(path) else locate(path)

    if isinstance(template, Mapping):
        return {key: located(key, value) for key, value in template.items()}
    if isinstance(template, list):
        return [with_paths(each, locate) for each in template]
    return template


def _message(message: Any, where: str) -> tuple[str, list[_Part]]:
    if not isinstance(message, Mapping) or (role := _ROLES.get(str(message.get("role")))) is None:
        raise InputError(f'{where} needs a "role": system, user or assistant.')
    content = message.get("content")
    if not isinstance(content, str | list | tuple):
        raise InputError(f'{where} needs a "content": a string, or a list of parts.')
    if isinstance(content, str):
        return role, [content]
    parts = [_part(each, where) for each in content]
    if role != "user" and not all(isinstance(part, str) for part in parts):
        raise InputError(f"{where} shows an image, which only the user can.")
    return role, parts


def _part(part: Any, where: str) -> _Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _Picture(_source(url, where))
        case {"type": "image", "base64": str(data)}:
            return _Picture(_decoded(data, where))
        case {"type": "image"} if given := [k for k in _IMAGE_KEYS if part.get(k) is not None]:
            return _Picture(_source(part[given[0]], where))
        case {"type": "image"} if all(part[key] is None for key in part.keys() - {"type"}):
            return _Picture(None)
    raise InputError(
        f'{where} has a part that is neither {{"type": "text", "text": ...}} nor '
        '{"type": "image", "image": ...}.'
    )


def _source(given: Any, where: str) -> Any:
    if _is_url(given):
        raise InputError(f"{where} names a URL, and none is fetched. Pass a path or the bytes.")
    return _decoded(given, where) if _is_data(given) else given


def _is_url(given: Any) -> bool:
    return isinstance(given, str) and "://" in given[:8]


def _is_data(given: Any) -> bool:
    return isinstance(given, str) and given[:5].lower() == "data:"


def _decoded(data: str, where: str) -> bytes:
    try:
        return b64decode("".join(data.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise InputError(f"{where} has an image whose data is not base64.") from None


def _filled(messages: list[list[_Part]], images: list[Any]) -> list[list[_Part]]:
    def is_open(part: _Part) -> bool:
        return isinstance(part, _Picture) and part.source is None

    given: Iterator[_Part] = map(_Picture, images)
    if not (places := sum(is_open(part) for parts in messages for part in parts)):
        return [*messages[:-1], [*given, *messages[-1]]]
    if places != len(images):
        raise InputError(
            f"{places} image parts name no image, and {len(images)} came beside the messages. "
            'Give each part its "image".'
        )
    return [[next(given) if is_open(part) else part for part in parts] for parts in messages]


def _shown_and_said(parts: Sequence[_Part]) -> tuple[list[Any] | None, str]:
    """Each family has its own place for images. Words between them are kept with a number."""
    parts = [part for part in parts if isinstance(part, _Picture) or part.strip()]
    places = [place for place, part in enumerate(parts) if isinstance(part, _Picture)]
    if len(places) == len(parts):
        raise InputError("A message of the user's has no text. Say what is asked of the image.")
    shown = [part.source for part in parts if isinstance(part, _Picture)]
    if places and places[-1] - places[0] >= len(places):
        numbers = count(1)
        parts = [part if isinstance(part, str) else f"(image {next(numbers)})" for part in parts]
    return shown or None, _words(parts)


def _words(parts: Sequence[_Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str) and part.strip())
