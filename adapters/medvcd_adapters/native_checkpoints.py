"""Loads the checkpoints that transformers knows, with their own processor and chat template."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from medvcd_adapters.prompting import processor_settings
from medvcd_adapters.weights import load_strictly
from medvcd_sdk.errors import CheckpointError, InputError
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter, Turn


def _messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    messages = []
    for turn in turns:
        images = [{"type": "image", "image": image} for image in turn.images]
        messages.append(
            {"role": "user", "content": [*images, {"type": "text", "text": turn.question}]}
        )
        if turn.answer is not None:
            messages.append(
                {"role": "assistant", "content": [{"type": "text", "text": turn.answer}]}
            )
    return messages


class ProcessorPrompter(Prompter):
    """Prompts from a transformers processor. `settings` are its image processor's."""

    def __init__(self, processor: Any, settings: Mapping[str, Any] | None = None) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.settings = dict(settings or {})
        known = processor.image_processor.valid_kwargs.__annotations__
        processor_settings(self.settings, **dict.fromkeys(sorted(known)))
        names = [name for name in vars(processor) if name.endswith(("_token", "_tag"))]
        self.markers = [str(getattr(processor, name)) for name in names if getattr(processor, name)]
        self.tokenizer.padding_side = "left"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> Mapping[str, Any]:
        settings = {"padding": True, "truncation": False, **self.settings}
        if self.processor.chat_template:
            inputs = self.processor.apply_chat_template(
                [_messages(turns) for turns in conversations],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=settings,
            )
        elif any(len(turns) > 1 or len(turns[0].images) != 1 for turns in conversations):
            raise InputError("This model has no chat template: give one image, and no examples.")
        else:
            inputs = self.processor(
                images=[turns[0].images[0] for turns in conversations],
                text=[turns[0].question for turns in conversations],
                return_tensors="pt",
                **settings,
            )
        return {name: value for name, value in inputs.items() if name != "labels"}

    def encode_each(self, conversations: Sequence[Sequence[Turn]]) -> list[Mapping[str, Any]]:
        """The images are resized for the first conversation alone."""
        images = self.processor.image_processor
        preprocess, rows = images.preprocess, []
        made: dict[tuple[int, str], Any] = {}

        def once(calls: Iterator[int], *args: Any, **kwargs: Any) -> Any:
            if (key := (next(calls), repr(kwargs))) not in made:
                made[key] = preprocess(*args, **kwargs)
            return copy(made[key])

        try:
            for turns in conversations:
                images.preprocess = partial(once, count())
                rows.append(self.encode([turns]))
        finally:
            vars(images).pop("preprocess", None)
        return rows


class NativeLoader(Loader):
    """Any image-text-to-text checkpoint in transformers' own layout."""

    name = "transformers"

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        source = str(Path(checkpoint.source).expanduser())
        common = {"revision": checkpoint.revision, "trust_remote_code": False}
        try:
            processor = AutoProcessor.from_pretrained(source, **common)
            if not hasattr(processor, "image_processor"):
                raise OSError("It has no image processor.")
            prompter = ProcessorPrompter(processor, options.processor_kwargs)
            arguments = common | options.model_kwargs
            model = load_strictly(AutoModelForImageTextToText, source, **arguments)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"{checkpoint.source} is incomplete. Download all its files anew. {error}"
            ) from error
        if model.config.is_encoder_decoder:
            # An encoder counts positions from the first column.
            prompter.tokenizer.padding_side = "right"
        if model.generation_config.pad_token_id is None:
            model.generation_config.pad_token_id = prompter.tokenizer.pad_token_id
        return model, prompter
