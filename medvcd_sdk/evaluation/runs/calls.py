"""The notation `name(option=value)`, in which methods and conditions are asked and labelled."""

import ast
import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from medvcd_sdk.errors import OptionError

MAX_SETTINGS = 1000
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_WORDS = {"true": True, "false": False, "none": None}


def parse_calls(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Each name with its options. A list is a sweep: "a, b(x=[1, 2])" gives three."""
    calls = []
    for part in _split(text):
        name, bracket, arguments = part.partition("(")
        options = parse_options(arguments.removesuffix(")")) if bracket else {}
        sweeps = [value if isinstance(value, list) else [value] for value in options.values()]
        if not 0 < math.prod(map(len, sweeps)) <= MAX_SETTINGS:
            raise OptionError(f"{part!r} must give between 1 and {MAX_SETTINGS} settings.")
        calls += [
            (name.strip(), dict(zip(options, each, strict=True))) for each in product(*sweeps)
        ]
    if not calls:
        raise OptionError("A list of methods or conditions is empty. Name at least one.")
    return calls


def write_call(name: str, options: Mapping[str, Any]) -> str:
    """The label that `parse_calls` reads back as this name with these options."""
    arguments = ", ".join(f"{key}={options[key]!r}" for key in sorted(options))
    return f"{name}({arguments})" if options else name


def _split(text: str) -> list[str]:
    """At the commas outside brackets. Within brackets, quoted text is passed over."""
    parts, depth = [""], 0
    while text:
        quoted = _QUOTED.match(text) if depth else None
        piece = quoted[0] if quoted else text[0]
        text = text[len(piece) :]
        depth += (piece == "(") - (piece == ")")
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    if depth:
        raise OptionError(f"{parts[-1]!r} has an unmatched bracket.")
    return [part.strip() for part in parts if part.strip()]


def parse_options(text: str) -> dict[str, Any]:
    """From "alpha=0.5, calibrate_on=logits". Values are literals: nothing is evaluated."""
    try:
        match ast.parse(f"f({text})", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                options = {each.arg: _value(each.value) for each in keywords if each.arg}
                if len(options) == len(keywords):
                    return options
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise OptionError(
        f"Cannot read {text!r}. Write each option once, as in alpha=[0.1, 0.3], beta=0."
    )


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.List):
        return [_value(each) for each in node.elts]
    if isinstance(node, ast.Name):  # A bare word, which spares quotes in a shell.
        return _WORDS.get(node.id.lower(), node.id)
    return ast.literal_eval(node)
