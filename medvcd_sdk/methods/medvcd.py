"""Med-VCD (arXiv 2512.01922). docs/method.md gives the reasons for each reading of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from medvcd_sdk.errors import OptionError
from medvcd_sdk.ops import MASKED
from medvcd_sdk.ops.calibration import calibration, sink_weights
from medvcd_sdk.ops.clustering import density_peaks, merge_shares, rows_of
from medvcd_sdk.ops.contrast import contrast, random_subset
from medvcd_sdk.ops.selection import least_salient, vats_scores, visual_saliency
from medvcd_sdk.plugin.attention import Attention, Bias, ExtraKeys, Mix, mix_with_bias
from medvcd_sdk.plugin.method import ContrastRow, Method, Need, Step


@dataclass(frozen=True, kw_only=True)
class MedVCD(Method):
    """Token selection, sink calibration and a sparse contrast, in one pass."""

    name = "medvcd"

    alpha: float = 0.1
    """Strength of the contrast (Eq. 6). 0 turns it off, with its cutoff."""
    beta: float = 0.1
    """Strength of SAC (Eq. 7). 0 turns it off."""
    saliency_weight: float = 0.001
    """λ in Eq. 4. The paper's 0.1 outweighs a squared attention weight, and prunes the question."""
    keep_ratio: float = 0.8
    """The share of keys that VATS keeps. 1 turns it off."""
    mask_ratio: float = 0.25
    """The share of visual tokens hidden from the contrast row."""
    plausibility: float = 0.1
    """Tokens below this share of the best one's probability are dropped."""
    stop_layer: int | None = None
    """Layers that the contrast row passes: None is all, 0 the pooled embeddings."""
    refresh_every: int = 32
    """Steps between selections, at which SAC's sinks are renewed too. The paper's is 1."""
    seed: int = 0
    """Of the contrast row's mask, which is drawn once for each call."""
    clusters: int = 8
    """Slots that the pruned keys of each head merge into. 0 drops them."""
    calibrate_on: Literal["weights", "logits"] = "weights"
    """What SAC scales. "logits" is Eq. 7 as printed."""
    rank_by: Literal["weights", "logits"] = "weights"
    """"logits" is Eq. 4 as printed. It ruins a model, and is here only for study."""

    def __post_init__(self) -> None:
        for setting in ("alpha", "beta", "saliency_weight"):
            self.require(setting, 0)
        for setting in ("mask_ratio", "plausibility"):
            self.require(setting, 0, 1)
        self.require("keep_ratio", 0, 1, above=True)
        self.require("refresh_every", 1, whole=True)
        self.require("seed", 0, 2**63, whole=True)
        self.require("clusters", 0, 1024, whole=True)
        if self.stop_layer is not None:
            self.require("stop_layer", 0, whole=True)
        for setting in ("calibrate_on", "rank_by"):
            if (value := getattr(self, setting)) not in ("weights", "logits"):
                raise OptionError(f"{setting}={value!r} is neither 'weights' nor 'logits'.")

    @property
    def needs(self) -> frozenset[Need]:
        needs = {Need.CONTRAST_ROW} if self.alpha else set()
        if self.beta or self.keep_ratio < 1:
            needs |= {Need.BIAS, Need.HISTORY}
        # Scaling the logits is no bias, so that form writes out the weights at every step.
        scales = self.beta and self.calibrate_on == "logits"
        if scales or type(self).attend is not MedVCD.attend:
            needs.add(Need.ATTENTION)
        return frozenset(needs)

    @property
    def cutoff(self) -> float:
        return self.plausibility if self.alpha else 0.0

    def parts(self) -> Sequence[str]:
        on = {"VATS": self.keep_ratio < 1, "SAC": self.beta, "contrast": self.alpha}
        return [part for part in on if on[part]]

    def refreshes(self, step: int) -> bool:
        return Need.BIAS in self.needs and step % self.refresh_every == 0

    @property
    def renews_together(self) -> bool:
        exact = self.refresh_every == 1 or self.calibrate_on == "logits"
        return not exact and type(self).attention_bias is MedVCD.attention_bias

    @property
    def accepts_drafts(self) -> bool:
        kind = type(self)
        return kind.score is MedVCD.score and kind.attention_bias is MedVCD.attention_bias

    def compiles_refresh(self, keys: int) -> bool:
        # A subclass's own code may read values.
        return (
            type(self).attend is MedVCD.attend
            and type(self).attention_bias is MedVCD.attention_bias
        )

    def contrast_row(self) -> ContrastRow:
        hide = partial(random_subset, ratio=self.mask_ratio, seed=self.seed)
        return ContrastRow(hide, self.stop_layer)

    def score(self, step: Step) -> Tensor:
        if step.contrast is None:
            return step.logits
        return contrast(step.logits, step.contrast, self.alpha)

    def attend(self, attention: Attention) -> Mix:
        if not self.beta or self.calibrate_on == "weights":
            return super().attend(attention)
        assert attention.received is not None
        factors = calibration(sink_weights(attention.received, attention.mask), self.beta)
        return mix_with_bias(attention, self.attention_bias, attention.logits * factors)

    def attention_bias(self, attention: Attention) -> Bias:
        """SAC's factors as logarithms, and VATS' pruned keys as a mask, with their merged slots."""
        assert attention.received is not None
        if self.beta and self.calibrate_on == "weights":
            # Relative to a key that is no sink, as the merged slots and all later keys are not.
            sinks = sink_weights(attention.received, attention.mask)
            logits = (sinks * (-self.beta / (1 + self.beta))).log1p_()
        else:
            logits = torch.zeros_like(attention.logits)
        if self.keep_ratio == 1 or attention.visual is None:
            return Bias(logits)
        # Cross-attention keys attend to nothing; the attention that they receive stands in.
        seen = attention.received.mean(2) if attention.to_image is None else attention.to_image
        scores = vats_scores(
            attention.weights if self.rank_by == "weights" else attention.logits,
            visual_saliency(seen, attention.visible),
            self.saliency_weight,
        )
        index, valid = least_salient(scores, attention.visible, attention.own, self.keep_ratio)
        pruned = index.unsqueeze(2).expand(-1, -1, logits.shape[2], -1)
        logits.scatter_add_(-1, pruned, (valid * MASKED).to(logits).unsqueeze(2).expand_as(pruned))
        return Bias(
            logits, self._merged(attention, scores, index, valid) if self.clusters else None
        )

    def _merged(
        self, attention: Attention, scores: Tensor, index: Tensor, valid: Tensor
    ) -> ExtraKeys:
        """The pruned keys, clustered. A slot counts for as many keys as it holds."""
        keys, values = (
            rows_of(each, index).to(scores) for each in (attention.keys, attention.values)
        )
        members = density_peaks(keys, valid, self.clusters)
        shares = merge_shares(members, scores.gather(-1, index))
        bias = members.sum(-1, dtype=scores.dtype).log().clamp(min=MASKED).unsqueeze(2)
        keys, values = shares @ keys, shares @ values
        factor = calibration(0.0, self.beta) if self.calibrate_on == "logits" else 1
        if attention.position_bias is not None:
            by_position = attention.position_bias.take_along_dim(index.unsqueeze(2), -1)
            bias = bias + factor * by_position.to(scores) @ shares.mT
        return ExtraKeys(keys if factor == 1 else keys * factor, values, bias)


@dataclass(frozen=True, kw_only=True)
class MedVCDPaper(MedVCD):
    """Med-VCD as the paper configures it: embedding contrast, SAC on logits, 2 beams."""

    name = "medvcd-paper"
    generation_defaults: ClassVar[Mapping[str, Any]] = {"num_beams": 2}

    alpha: float = 0.3
    saliency_weight: float = 0.1
    mask_ratio: float = 0.5
    stop_layer: int | None = 0
    calibrate_on: Literal["weights", "logits"] = "logits"
