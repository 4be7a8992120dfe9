"""The method that a request names. Unlike a command's, it can never be, or point to, a file."""

from dataclasses import fields
from typing import Any, get_args, get_type_hints

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.runs.calls import parse_calls
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.plugin.registry import make_method, registry, unknown


def named_method(text: str) -> Method:
    """From "medvcd(alpha=0.5)". A setting is a number, or a word from the method's own list."""
    (name, options), *others = parse_calls(text)
    if others:
        raise OptionError("`method` takes one method. Write a sequence in round brackets.")
    if (kind := registry().methods.get(name)) is None:
        raise unknown("method", name, registry().methods)
    types = get_type_hints(kind)
    for setting in options.keys() & {field.name for field in fields(kind)}:
        if not _is_plain(options[setting], words := _words(types[setting])):
            allowed = "".join(f", or {word!r}" for word in words)
            raise OptionError(f"In a request, {setting} must be a number or numbers{allowed}.")
    try:
        return make_method(kind, **options)
    except TypeError:
        raise OptionError(f"A setting of {name} has a value of the wrong type.") from None


def _words(hint: Any) -> list[str]:
    return [hint] if isinstance(hint, str) else [w for arg in get_args(hint) for w in _words(arg)]


def _is_plain(value: Any, words: list[str]) -> bool:
    # A plugin's setting could take any other text for a path or a URL.
    values = value if isinstance(value, tuple) else [value]
    return all(isinstance(each, int | float | None) or each in words for each in values)
