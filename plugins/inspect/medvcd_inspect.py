"""The provider `medvcd` for Inspect: `inspect eval task.py --model medvcd/MODEL -M method=vcd`."""

import base64
import math
from functools import cached_property, partial
from typing import Any

from anyio import to_thread
from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    Logprob,
    Logprobs,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    TopLogprob,
    modelapi,
)

import medvcd_sdk
from medvcd_sdk.errors import UnsupportedError

# Each would change the reply, so none may be dropped in silence.
_LACKING = ("frequency_penalty", "presence_penalty", "logit_bias", "response_schema")


class MedVCDAPI(ModelAPI):
    """A local model under a decoding method. `-M` gives `load`'s arguments."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **load_arguments: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, config=config or GenerateConfig())
        self._load_arguments = load_arguments

    @cached_property
    def vlm(self) -> "medvcd_sdk.VLM":
        """Loaded at first use, since Inspect makes a second provider only to look up its name."""
        return medvcd_sdk.load(self.model_name, **self._load_arguments)

    def max_connections(self) -> int:
        """One sample at a time, as more would only share the same device."""
        return 1

    async def generate(
        self, input: list[ChatMessage], tools: list[Any], tool_choice: Any, config: GenerateConfig
    ) -> ModelOutput:
        """The reply to a conversation."""
        if tools:
            raise UnsupportedError("The provider medvcd calls no tools. Use a task without them.")
        messages = list(map(_message, input))
        ask = partial(self.vlm.ask, messages=messages, allow_blank=True, **_settings(config))
        answer = await to_thread.run_sync(ask)
        reason: Any = "max_tokens" if answer.stop_reason == "length" else "stop"
        output = ModelOutput.from_content(self.model_name, answer.text, reason)
        read, written = answer.prompt_tokens or 0, len(answer.token_ids)
        output.usage = ModelUsage(
            input_tokens=read, output_tokens=written, total_tokens=read + written
        )
        output.metadata = {"method": answer.method, "confidence": answer.confidence}
        if config.logprobs and not answer.abstained:
            output.choices[0].logprobs = _logprobs(answer)
        return output


modelapi(name="medvcd")(MedVCDAPI)


def _message(message: ChatMessage) -> dict[str, Any]:
    content = message.content
    return {
        "role": message.role,
        "content": content if isinstance(content, str) else list(map(_part, content)),
    }


def _part(part: Any) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type == "image":  # Inspect has made it a data URL.
        return {"type": "image", "image": base64.b64decode(part.image.partition(",")[2])}
    raise UnsupportedError(f"The provider medvcd reads text and images, and no {part.type}.")


def _settings(config: GenerateConfig) -> dict[str, Any]:
    lacking = [name for name in _LACKING if getattr(config, name)]
    lacking += [name for name in ("num_choices", "best_of") if (getattr(config, name) or 1) > 1]
    if lacking:
        raise UnsupportedError(f"The provider medvcd takes no {lacking[0]}. Leave it out.")
    settings = {
        "max_new_tokens": config.max_tokens,
        "stop_strings": config.stop_seqs,
        "seed": config.seed,
        "top_logprobs": config.top_logprobs,
    }
    if config.temperature:
        sampling = config.model_dump(include={"temperature", "top_p", "top_k"})
        settings |= {"do_sample": True, **sampling}
    return {name: value for name, value in settings.items() if value is not None}


def _logprobs(answer: "medvcd_sdk.Answer") -> Logprobs:
    def log(probability: float) -> float:
        return math.log(probability) if probability else -math.inf

    rivals = answer.alternatives or [()] * len(answer.tokens)
    return Logprobs(
        content=[
            Logprob(
                token=token,
                logprob=log(probability),
                top_logprobs=[TopLogprob(token=text, logprob=log(p)) for text, p in others],
            )
            for token, probability, others in zip(
                answer.tokens, answer.probabilities, rivals, strict=True
            )
        ]
    )
