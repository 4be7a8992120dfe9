"""Each page's templates, styles and scripts, with the shared ones under "shared/"."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup


@cache
def templates(package: str) -> Environment:
    """The templates in `package`. They escape every value but the files that `inline` joins."""

    def read(name: str) -> str:
        shared, _, file = name.rpartition("/")
        return files(__package__ if shared else package).joinpath(file).read_text("utf-8")

    environment = Environment(
        loader=FunctionLoader(read),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["inline"] = lambda *names: Markup("\n".join(map(read, names)))
    environment.filters["base64"] = base64
    environment.filters["sha256"] = lambda script: base64(sha256(script.encode()).digest())
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def data_url(content: bytes, media_type: str) -> str:
    """A file as an address that a page can hold."""
    return f"data:{media_type};base64,{base64(content)}"


def base64(content: bytes) -> str:
    """As a data URL or a Content-Security-Policy holds it."""
    return b64encode(content).decode()
