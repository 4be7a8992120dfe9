"""The templates and image preprocessing of the two LLaVA-Med releases."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers import LlavaImageProcessorPil

from medvcd_adapters.prompting import PlaceholderPrompter, processor_settings, read_sentencepiece
from medvcd_sdk.errors import OptionError
from medvcd_sdk.plugin.loader import Checkpoint, Turn


class LlavaMedPrompter(PlaceholderPrompter):
    """The tokenizer and image preprocessing that both releases share."""

    end_tokens = ("</s>",)

    def __init__(
        self, checkpoint: Checkpoint, tower: Any, processor_kwargs: Mapping[str, Any]
    ) -> None:
        config = checkpoint.config
        settings = processor_settings(
            processor_kwargs, do_pad=config.get("image_aspect_ratio") == "pad"
        )
        if not isinstance(settings["do_pad"], bool):
            raise OptionError(f"do_pad={settings['do_pad']!r} is neither True nor False.")
        self.processor = LlavaImageProcessorPil(
            size={"shortest_edge": tower.image_size}, crop_size=tower.image_size, **settings
        )
        # The authors tokenise the text on each side of an image apart, which is what `legacy` does.
        self.tokenizer = read_sentencepiece(checkpoint, legacy=True)
        self.tokens_per_tile = (tower.image_size // tower.patch_size) ** 2
        if config.get("mm_use_im_start_end"):
            self.image_tags = ("<im_start>", "<im_end>")

    def tiles(self, image: Image) -> Tensor:
        """The image as one square for CLIP: padded if the config says so, else cropped."""
        pixels: Tensor = self.processor(image, return_tensors="pt")["pixel_values"]
        return pixels


class MistralPrompter(LlavaMedPrompter):
    """Version 1.5, with the authors' `mistral_instruct` template."""

    # The vocabulary has no image token. No text needs this one, as unknown characters become bytes.
    placeholder = "<unk>"
    markers = ("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>", "<image>")

    def render(self, turns: Sequence[Turn], spans: Sequence[Sequence[str]]) -> str:
        """Each turn between [INST] tags, with its images before its question."""
        prompt = ""
        for turn, images in zip(turns, spans, strict=True):
            message = "\n".join([*images, turn.question.strip()])
            if turn.system:
                message = f"<<SYS>>\n{turn.system}\n<</SYS>>\n\n{message}"
            prompt += f"[INST] {message} [/INST]"
            if turn.answer is not None:
                prompt += f" {turn.answer} </s>"
        return prompt


class VicunaPrompter(LlavaMedPrompter):
    """Version 1.0, with the authors' `simple` template."""

    placeholder = "<im_patch>"
    markers = ("###", "<image>")
    stop_strings = ("###",)
    system = (
        "A chat between a curious human and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the human's questions."
    )
    greeting = "###Human: Hi!###Assistant: Hi there!  How can I help you today?\n"

    def render(self, turns: Sequence[Turn], spans: Sequence[Sequence[str]]) -> str:
        """The system prompt, the authors' greeting, then each question before its images."""
        prompt = (turns[0].system or self.system) + self.greeting
        for turn, images in zip(turns, spans, strict=True):
            # The authors put a newline before the image, but their tokenizer dropped it.
            prompt += f"###Human: {turn.question.strip()}{''.join(images)}###Assistant:"
            if turn.answer is not None:
                prompt += f" {turn.answer}"
        return prompt
