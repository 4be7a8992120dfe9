"""Loads the OFA checkpoints that were converted for transformers."""

from typing import Any

from torch import nn
from transformers import BartTokenizer

from medvcd_adapters.prompting import processor_settings
from medvcd_adapters.weights import load_converted, native_config, read_weights, rename
from medvcd_biomedgpt.model import PATCH_SIZE, RESNET_STAGES, BiomedGPT, OFAConfig
from medvcd_biomedgpt.prompter import BiomedGPTPrompter
from medvcd_sdk.errors import CheckpointError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint, Loader, LoadOptions, Prompter

NAMES = {
    # Constants, which the model computes or does not need.
    r"\.(token_rp_bucket|image_rp_bucket|image_position_idx|version)$": None,
    # These serve only to draw images.
    r"^decoder\.(embed_image_positions|image_pos_ln|image_rel_pos_table_list)\.": None,
    r"^decoder\.code_layernorm_embedding\.": None,
    r"^decoder\.output_projection\.": "lm_head.",
    r"^decoder\.cross_pos_k_linear\.": "encoder.cross_pos_k_linear.",
}
EMBEDDINGS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")

# Settings that change the arithmetic and leave no trace in the weights' names or shapes.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu",),
    "attn_scale_factor": (2,),
    "decoder_normalize_before": (True,),
    "encoder_normalize_before": (True,),
    "entangle_position_embedding": (False,),
    "resnet_type": tuple(RESNET_STAGES),
    "scale_embedding": (False,),
    "share_decoder_input_output_embed": (True,),
}
IMAGE_CODES = 8192
BOX_BINS = 1000


class BiomedGPTLoader(Loader):
    """BiomedGPT, as converted for OFA's fork of transformers."""

    name = "biomedgpt"
    priority = 10

    @classmethod
    def matches(cls, checkpoint: Checkpoint) -> bool:
        """Whether config.json is of OFA's type."""
        return checkpoint.config.get("model_type") == "ofa"

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, Prompter]:
        """The model with these weights, and its prompter."""
        config = _config(checkpoint.config)
        size = processor_settings(options.processor_kwargs, image_size=480)["image_size"]
        largest = config.image_bucket_size * PATCH_SIZE
        if not isinstance(size, int) or not PATCH_SIZE <= size <= largest:
            raise OptionError(
                f"image_size={size!r}: pass an integer from {PATCH_SIZE} to {largest}."
            )
        prompter = BiomedGPTPrompter(_tokenizer(checkpoint), size)
        weights = rename(read_weights(checkpoint), NAMES)
        # One matrix has all these names. It is read once, unless it may go to disk, from where
        # accelerate cannot fetch a tied weight.
        config.tie_word_embeddings = not options.model_kwargs.get("offload_folder")
        if saved := [weights.pop(name) for name in EMBEDDINGS if name in weights]:
            names = EMBEDDINGS[:1] if config.tie_word_embeddings else EMBEDDINGS
            weights |= dict.fromkeys(names, saved[-1])
        return load_converted(BiomedGPT, config, weights, **options.model_kwargs), prompter


def _config(published: dict[str, Any]) -> OFAConfig:
    for name, values in SUPPORTED.items():
        if name in published and published[name] not in values:
            raise CheckpointError(
                f"config.json has {name}={published[name]!r}, but this plugin implements only "
                f"{' or '.join(map(repr, values))}. Use one of BiomedGPT's own checkpoints."
            )
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    config: OFAConfig = native_config(OFAConfig, published, **tokens)
    return config


def _tokenizer(checkpoint: Checkpoint) -> Any:
    vocab = checkpoint.read_json("vocab.json")
    merges = checkpoint.folder("merges.txt") / "merges.txt"
    if not vocab or not merges.is_file():
        raise CheckpointError(
            f"{checkpoint.source} lacks vocab.json or merges.txt. Download the whole checkpoint."
        )
    # No merge leads to these, so the model can write them but a question cannot hold them.
    extra = [f"<code_{i}>" for i in range(IMAGE_CODES)] + [f"<bin_{i}>" for i in range(BOX_BINS)]
    vocab |= {token: index for index, token in enumerate(extra, start=len(vocab))}
    lines = merges.read_text("utf-8-sig", errors="replace").splitlines()
    pairs = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    try:
        return BartTokenizer(vocab=vocab, merges=pairs)
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise CheckpointError(f"{merges} does not fit vocab.json. Download both anew.") from error
