"""What the prompters of different checkpoints have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import decoders
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AddedToken, GenerationConfig
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from medvcd_sdk.errors import CheckpointError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint, Prompter, Turn


def left_pad(rows: Sequence[Sequence[int]], pad_id: int) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask` for rows of token ids."""
    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    ones = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id, padding_side="left"),
        "attention_mask": pad_sequence(ones, batch_first=True, padding_side="left"),
    }


def processor_settings(given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The defaults, overridden by the caller's `processor_kwargs`, which may name no others."""
    if unknown := sorted(given.keys() - defaults.keys()):
        raise OptionError(
            f"Unknown processor_kwargs: {', '.join(unknown)}. "
            f"This model takes {', '.join(defaults) or 'none'}."
        )
    return {**defaults, **given}


class PlaceholderPrompter(Prompter):
    """For models whose prompt has one placeholder token for each visual feature."""

    placeholder: str
    tokens_per_tile: int
    end_tokens: Sequence[str]
    image_tags: tuple[str, str] = ("", "")

    @abstractmethod
    def tiles(self, image: Image) -> Tensor:
        """What the tower sees of an image: (tiles, 3, height, width)."""

    @abstractmethod
    def render(self, turns: Sequence[Turn], spans: Sequence[Sequence[str]]) -> str:
        """The prompt. `spans` has, for each turn, the text that stands for each of its images."""

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> dict[str, Tensor]:
        """Left-padded ids, and the tiles of all the images in order."""
        rows, pixels = [], []
        for turns in conversations:
            tiled = [[self.tiles(image.convert("RGB")) for image in turn.images] for turn in turns]
            spans = [[self._span(len(tiles)) for tiles in images] for images in tiled]
            rows.append(self.tokenizer.encode(self.render(turns, spans), verbose=False))
            pixels += [tiles for images in tiled for tiles in images]
        inputs = left_pad(rows, self.tokenizer.pad_token_id)
        return inputs | {"pixel_values": torch.cat(pixels)} if pixels else inputs

    def token_id(self, token: str) -> int:
        """The id of an added token, which the tokenizer must have."""
        if token not in (added := self.tokenizer.get_added_vocab()):
            raise CheckpointError(
                f"The tokenizer lacks {token}. Copy the checkpoint's tokenizer_config.json and "
                "added_tokens.json anew."
            )
        return int(added[token])

    def generation_config(self, vocab_size: int) -> GenerationConfig:
        """Greedy decoding up to the template's end, of no placeholder and no id without a token."""
        for tag in filter(None, self.image_tags):
            self.token_id(tag)  # A missing one would be spelt out as text.
        known = set(self.tokenizer.get_vocab().values())
        if max(known) >= vocab_size:
            raise CheckpointError(
                f"The tokenizer has ids up to {max(known)}, but the model has {vocab_size} tokens. "
                "Use the tokenizer files that came with these weights."
            )
        return GenerationConfig(
            eos_token_id=[self.token_id(token) for token in self.end_tokens],
            pad_token_id=self.tokenizer.pad_token_id,
            suppress_tokens=[self.token_id(self.placeholder), *set(range(vocab_size)) - known],
        )

    def _span(self, tiles: int) -> str:
        start, end = self.image_tags
        return start + self.placeholder * (tiles * self.tokens_per_tile) + end


class SentencePieceTokenizer(SentencePieceBackend):
    """Runs tokenizer.model itself, as the models' authors did.

    transformers' LlamaTokenizer rebuilds the file as another kind of tokenizer, which moves
    InternLM2's renamed tokens and spaces the text after a special token differently.
    """

    def __init__(self, unspaced: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unspaced = tuple(unspaced)

    def prepare_for_tokenization(self, text: str, **kwargs: Any) -> tuple[str, dict[str, Any]]:
        """The text, with the leading space that the authors' tokenizer would add."""
        # With `legacy`, each run of text between added tokens gains a space. Without it only the
        # whole text does, unless it starts with one of the tokens in `unspaced`.
        as_is = self.legacy or text.startswith(self.unspaced)
        return text if as_is else f" {text}", kwargs

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """The pieces as text, with byte pieces joined into characters."""
        return str(decoders.ByteFallback().decode(tokens)).replace("▁", " ").removeprefix(" ")


def read_sentencepiece(checkpoint: Checkpoint, **overrides: Any) -> SentencePieceTokenizer:
    """The tokenizer of a checkpoint with a tokenizer.model. It pads with its end token."""
    from sentencepiece import SentencePieceProcessor

    path = checkpoint.folder("tokenizer.model") / "tokenizer.model"
    try:
        pieces = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} is absent or damaged. Download it anew.") from error

    # Early LLaMA conversions name these three wrongly in their JSON files.
    ids = {"unk_token": pieces.unk_id(), "bos_token": pieces.bos_id(), "eos_token": pieces.eos_id()}
    named = {role: pieces.id_to_piece(index) for role, index in ids.items()}
    settings = checkpoint.read_json("tokenizer_config.json")
    listed = checkpoint.read_json("added_tokens.json")
    added = {index: AddedToken(token, special=True) for token, index in listed.items()}
    for index, token in settings.get("added_tokens_decoder", {}).items():
        added[int(index)] = AddedToken(**token)
    arguments: dict[str, Any] = {
        "vocab_file": str(path),
        "legacy": settings.get("legacy") is not False,
        "unspaced": [*named.values(), *settings.get("additional_special_tokens", ())],
        "special_tokens_pattern": "bos" if settings.get("add_bos_token", True) else None,
        "added_tokens_decoder": added,
        "extra_special_tokens": [token for token in added.values() if token.special],
        "pad_token": named["eos_token"],
        "padding_side": "left",
    }
    return SentencePieceTokenizer(**arguments | named | overrides)
