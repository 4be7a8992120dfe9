"""What a client may send, and the limits on it. All of this is checked before a request queues."""

import base64
import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from medvcd_sdk.claims.verification import MOST_CHARACTERS
from medvcd_sdk.errors import MedVCDError
from medvcd_sdk.serve.files import File, is_deflated, work_of

MAX_BYTES = 128 * 2**20  # A mammogram of 90 MB fits, in base64.
MAX_IMAGES = 32
MAX_MESSAGES = 200
MAX_CHARACTERS = 200_000
MAX_TOKENS = 4096
# Parsed JSON takes tens of bytes a value, so the values are counted first, by their commas.
_MOST_COMMAS = 2 * MAX_CHARACTERS
# Below this, dividing by the temperature overflows, and sampling is greedy anyway.
_COLDEST = 1e-4
# None of these binds a reply. A model may always answer without the tools that it is offered.
_IDLE_FIELDS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control"),
    *("tools", "parallel_tool_calls"),
}


class Refusal(Exception):
    """Why a request gets no answer. The client is told, and the log is not."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message, code)
        self.status, self.message, self.code = status, message, code

    @classmethod
    def past_context(cls, status: int, cause: str) -> Self:
        """Clients act on the code, or on the message: LangChain and LiteLLM each seek a part."""
        code = "context_length_exceeded"
        return cls(status, f"This model's maximum context length is passed ({code}). {cause}", code)


def _file_in(url: Any) -> bytes:
    header, _, data = str(url).partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError(
            "this server fetches no URL and opens no path. Send the file itself, as "
            "data:image/png;base64,... or data:application/dicom;base64,..."
        )
    return base64.b64decode("".join(data.split()), validate=True)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_image(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Fields(BaseModel):
    """A null means the default, as in OpenAI's API. An unknown field is refused, never ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and k not in _IDLE_FIELDS}

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []  # Every field may hold patient data.


class ImageFile(_Fields):
    """An image's bytes, and how to show them: see `read_image`."""

    file: Annotated[bytes, BeforeValidator(_file_in), Field(alias="url")]
    detail: str = "auto"
    """Has no say: the model's processor decides."""
    window: Annotated[str, Field(max_length=100)] | tuple[float, float] | None = None
    frame: int | None = Field(None, ge=0)
    series: int | Annotated[str, Field(max_length=100)] | None = None


class ImagePart(_Fields):
    """An image in a message."""

    type: Literal["image_url"]
    image_url: ImageFile


class TextPart(_Fields):
    """Text in a message."""

    type: Literal["text"]
    text: str


class Message(_Fields):
    """One turn. Clients send an earlier reply back whole, so its other fields are let through."""

    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(max_length=200, fail_fast=True),
        BeforeValidator(_as_parts),
    ]


class StreamOptions(_Fields):
    """Whether a stream ends with a count of the tokens."""

    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


_Phrase = Annotated[str, Field(min_length=1, max_length=500)]
# A template writes its options into the prompt as they are, so none may hold a special token.
_Word = Annotated[str, Field(pattern=r"^[A-Za-z]\w{0,63}$")]


class Body(_Fields):
    """The body of any request that queues."""

    model: str | None = None

    @classmethod
    def read(cls, body: bytes | bytearray) -> Self:
        """The request in `body`, if it is within every limit. No image is decoded."""
        if body.count(b",") > _MOST_COMMAS:
            raise Refusal(413, f"The request has over {_MOST_COMMAS:,} JSON values.")
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise Refusal(400, _explained(error)) from None
        request.check_size()
        try:
            _ = request.work
        except MedVCDError as error:
            raise Refusal(400, str(error)) from None
        return request

    @cached_property
    def work(self) -> float:
        """What `work_of` its files is, or infinity if finding that out is heavy work itself."""
        files = self.files()
        return math.inf if any(map(is_deflated, files)) else work_of(files)

    @abstractmethod
    def check_size(self) -> None:
        """Refuse too much text, or too many images."""

    @abstractmethod
    def files(self) -> list[File]:
        """All that it holds."""


class VerifyRequest(Body):
    """The body of a request to /v1/verify."""

    image: Annotated[ImageFile, BeforeValidator(_as_image)]
    text: str
    allow_blank: bool = False

    def check_size(self) -> None:
        if len(self.text) > MOST_CHARACTERS:
            raise Refusal(
                413, f"The text has over {MOST_CHARACTERS:,} characters. Verify it in parts."
            )

    def files(self) -> list[File]:
        return [File(self.image.file, self.image.frame, self.image.series)]


class ChatRequest(Body):
    """The body of a request to /v1/chat/completions."""

    model: str
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[_Phrase], Field(max_length=8), BeforeValidator(_as_list)] = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Clients send these unasked. Only the values that change nothing are taken.
    n: Literal[1] = 1
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    response_format: dict[Literal["type"], Literal["text"]] = {}
    logit_bias: dict[str, float] = Field({}, max_length=0)
    modalities: list[Literal["text"]] = []
    tool_choice: Literal["none", "auto"] = "none"
    # These are vLLM's.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    chat_template_kwargs: dict[
        _Word, StrictBool | Annotated[int, Field(ge=0, lt=2**31)] | _Word
    ] = Field({}, max_length=16)
    # The rest mean what they do in `ask`.
    method: _Phrase | None = None
    choices: list[_Phrase] | None = Field(None, max_length=26)
    threshold: float | None = Field(None, ge=0, le=1)
    allow_blank: bool = False
    check: StrictBool | None = None
    medvcd_in_content: StrictBool = False
    """The reply's content is a JSON object: its `text`, and all of its `medvcd` object."""

    def check_size(self) -> None:
        texts = (part.text for part in self._parts() if isinstance(part, TextPart))
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise Refusal.past_context(
                413, f"The messages have over {MAX_CHARACTERS:,} characters."
            )
        if len(self.files()) > MAX_IMAGES:
            raise Refusal(413, f"The messages have over {MAX_IMAGES} images. Send fewer.")

    def files(self) -> list[File]:
        given = [part.image_url for part in self._parts() if isinstance(part, ImagePart)]
        return [File(each.file, each.frame, each.series) for each in given]

    def _parts(self) -> Iterator[TextPart | ImagePart]:
        return (part for message in self.messages for part in message.content)

    def settings(self) -> dict[str, Any]:
        """The request's own settings, by `ask`'s names."""
        sampled = None if self.temperature is None else self.temperature >= _COLDEST
        settings = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "do_sample": sampled,
            "temperature": self.temperature if sampled else None,
            "top_p": self.top_p if sampled else None,
            "top_k": max(self.top_k, 0) if sampled and self.top_k is not None else None,
            "repetition_penalty": self.repetition_penalty,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop_strings": self.stop or None,
            "threshold": self.threshold,
            "check": self.check,
        }
        return {name: value for name, value in settings.items() if value is not None}


def _explained(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))[:200] or "The request"
    if first["type"] == "extra_forbidden":
        return f"{place}: this server has no such field. Leave it out."
    if place == "tool_choice":
        return 'tool_choice: this server calls no tools. Send "auto" or "none".'
    return f"{place}: {first['msg'].removeprefix('Value error, ')[:500]}"
