"""Witnesses that are a second image encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, normalize

from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.plugin.witness import Floats, Sample, Witness

_GRID = 4
_PRESENT, _ABSENT = "an image that shows {}", "an image with no {}"


def _require_source(witness: Witness) -> None:
    if not witness.source:
        raise OptionError(f"The witness {witness.name!r} needs a model: {witness.name}:MODEL.")


class EncoderFeatures(Witness):
    """A probe on any timm, open_clip or transformers image encoder."""

    name = "encoder"
    needs_model = False
    describes_images = True

    def __init__(self, source: str, model: Any) -> None:
        from medvcd_sdk.vlm.encoders import load_encoder

        super().__init__(source, model)
        _require_source(self)
        self._maps = load_encoder(source).maps

    @torch.no_grad()
    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        pooled = [
            adaptive_avg_pool2d(layer_norm(each, each.shape[-1:]).permute(0, 3, 1, 2), _GRID)
            for each in self._maps([sample.image for sample in samples])
        ]
        return torch.cat(pooled, 1).flatten(1).cpu().numpy()


class Words(Witness):
    """A dual encoder such as BiomedCLIP or SigLIP, asked in words, with no training."""

    name = "words"
    needs_model = False
    describes_images = True

    def __init__(self, source: str, model: Any) -> None:
        from medvcd_sdk.vlm.dual import DualVLM
        from medvcd_sdk.vlm.loading import load

        super().__init__(source, model)
        _require_source(self)
        dual = load(source, "plain", dtype="float32")
        if not isinstance(dual, DualVLM):
            raise UnsupportedError(f"{source} is no dual encoder, such as CLIP or SigLIP.")
        self._dual = dual
        self._directions: dict[tuple[str, ...], Floats] = {}

    @torch.no_grad()
    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        pixels = self._dual.prompter.pixels([sample.image for sample in samples])
        return normalize(self._dual.wrapped.adapter.image_features(pixels)).cpu().numpy()

    @torch.no_grad()
    def score(self, measured: Floats, findings: Sequence[str]) -> Floats:
        if (key := tuple(findings)) not in self._directions:
            texts = [form.format(each) for form in (_PRESENT, _ABSENT) for each in findings]
            with self._dual.text.lock:
                tokens = self._dual.prompter.tokens(texts)
            features = self._dual.wrapped.adapter.text_features(
                tokens["input_ids"], tokens.get("attention_mask")
            )
            present, absent = normalize(features).cpu().chunk(2)
            self._directions[key] = (present - absent).numpy()
        return np.asarray(measured @ self._directions[key].T)
