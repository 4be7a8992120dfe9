"""CheXbert, RadGraph and RaTEScore, from the radeval package."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from medvcd_sdk.evaluation.datasets.tables import column_name
from medvcd_sdk.evaluation.metrics.findings import NEGATIVE, POSITIVE, UNCERTAIN, Labels, texts_of
from medvcd_sdk.evaluation.metrics.pairs import Pair, Part, Parts, loading, zero_for_blanks

# RadGraph 1.0 with the mean of entity and relation F1, as in MedHEval, has its own name there.
_RADGRAPH = "radgraph_radcliq"
_CHEXBERT_CLASSES = {1: POSITIVE, 2: NEGATIVE, 3: UNCERTAIN}  # Class 0 is "not mentioned".


def radeval_metric(pairs: Sequence[Pair], name: str) -> Parts:
    """The metric "radgraph" or "ratescore", from 0 to 1 for each pair."""
    return {name: {"radgraph": _radgraph, "ratescore": _ratescore}[name](pairs)}


def _radgraph(pairs: Sequence[Pair]) -> list[Part]:
    with loading("RadGraph", extra="clinical"):
        import radeval

        # radeval 2.2.1's RadGraph still imports itself under the package's former name.
        sys.modules.setdefault("RadEval", radeval)
        scorer = radeval.RadEval(metrics=[_RADGRAPH], per_sample=True, show_progress=False)
    return zero_for_blanks(pairs, lambda hyps, refs: scorer(refs=refs, hyps=hyps)[_RADGRAPH])


def _ratescore(pairs: Sequence[Pair]) -> list[Part]:
    """A reference with no entity is left out, and a reply with none gets 0. radeval gives 0.5."""
    with loading("RaTEScore", extra="clinical"):
        from radeval.metrics.RaTEScore.scorer import RaTEScore
        from radeval.metrics.RaTEScore.utils import sentence_split

        scorer = RaTEScore()
    # radeval drops a text such as "CT", and would then pair each later reply with another's
    # reference.
    readable = {text for text in texts_of(pairs) if sentence_split([text])[0]}
    if not (kept := [pair for pair in pairs if pair.gold in readable]):
        return [(0, 0)] * len(pairs)
    # The reference stands in for such a reply, since its own entities decide whether it counts.
    replies = [pair.reply if pair.reply in readable else pair.gold for pair in kept]
    results = scorer.compute_score(replies, [pair.gold for pair in kept])
    parts: dict[Pair, Part] = {
        pair: (float(score) if said and pair.reply in readable else 0, 1)
        for pair, score, said, wanted in zip(kept, *results, strict=True)
        if wanted
    }
    return [parts.get(pair, (0, 0)) for pair in pairs]


def chexbert_similarity(pairs: Sequence[Pair]) -> Parts:
    """The cosine between CheXbert's embeddings of the two reports."""
    chexbert = _load_chexbert()

    def cosines(replies: list[str], golds: list[str]) -> list[float]:
        said, wanted = (np.stack(chexbert.get_embeddings(texts)) for texts in (replies, golds))
        lengths = np.linalg.norm(said, axis=1) * np.linalg.norm(wanted, axis=1)
        return list((said * wanted).sum(axis=1) / lengths)

    return {"chexbert": zero_for_blanks(pairs, cosines)}


def chexbert_labels(texts: Sequence[str]) -> dict[str, Labels]:
    """CheXbert's label for each finding in each text.

    They come from its heads, because radeval's own merge "negative" with "not mentioned".
    """
    chexbert = _load_chexbert()
    findings = [column_name(name) for name in chexbert.TARGET_NAMES]
    labels: dict[str, Labels] = {text: {} for text in texts}
    for start in range(0, len(texts), chexbert.batch_size):
        batch = list(texts[start : start + chexbert.batch_size])
        tokens = chexbert.tokenizer(
            batch, padding=True, truncation=True, max_length=512, return_tensors="pt"
        ).to(chexbert.device)
        heads = chexbert.model.cls_logits(tokens.input_ids, tokens.attention_mask)
        for finding, head in zip(findings, heads, strict=True):
            for text, chosen in zip(batch, head.argmax(dim=1).tolist(), strict=True):
                if chosen:
                    labels[text][finding] = _CHEXBERT_CLASSES[chosen]
    return labels


def _load_chexbert() -> Any:
    with loading("CheXbert", extra="clinical"):
        import torch
        from radeval.metrics.f1chexbert import F1CheXbert

        return F1CheXbert(device="cuda" if torch.cuda.is_available() else "cpu")
