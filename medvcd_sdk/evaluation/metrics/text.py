"""Word overlap with the reference, and BERTScore. Each is a mean over items, from 0 to 1."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from nltk.corpus import wordnet
from nltk.stem import PorterStemmer
from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenize import tokenize as rouge_words

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.metrics.pairs import (
    MissingMetricError,
    Pair,
    Part,
    Parts,
    loading,
    zero_for_blanks,
)
from medvcd_sdk.evaluation.metrics.replies import content_words

_BLEU_WEIGHTS = [(1 / order,) * order for order in (1, 2, 3, 4)]
_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
# Stemming is most of ROUGE's time, and reports repeat their words.
_STEMMER = SimpleNamespace(stem=lru_cache(maxsize=1 << 16)(PorterStemmer().stem))
# Untrained, since `nltk.word_tokenize` needs a download and scores must not depend on having it.
_SENTENCES, _WORDS = PunktSentenceTokenizer(), NLTKWordTokenizer()


def overlap(pairs: Iterable[Pair]) -> Parts:
    """Exact match, token F1 and recall, BLEU and ROUGE: all that needs no download."""
    tokenizer = SimpleNamespace(tokenize=lambda text: rouge_words(text, _STEMMER))
    scorer = RougeScorer(list(_ROUGE.values()), tokenizer=tokenizer)
    parts: Parts = {}
    for pair in pairs:
        for name, part in (_matches(pair) | _bleu(pair) | _rouge(pair, scorer)).items():
            parts.setdefault(name, []).append(part)
    return parts


def meteor(pairs: Iterable[Pair]) -> Parts:
    """METEOR with NLTK's defaults, which match stems and WordNet's synonyms."""
    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise MissingMetricError(
            "METEOR needs WordNet. Run `python -m nltk.downloader wordnet`, or set NLTK_DATA to "
            "a copy of the folder that this fills."
        ) from None
    scores = (
        meteor_score([_tokens(pair.gold)], _tokens(pair.reply), stemmer=_STEMMER, wordnet=wordnet)
        for pair in pairs
    )
    return {"meteor": [(score, 1) for score in scores]}


def bertscore(pairs: Sequence[Pair], model: str, layer: int | None) -> Parts:
    """F1 without idf weights or rescaling. The default layer is the one that bert-score tuned."""
    with loading("BERTScore", extra="bertscore"):
        import torch
        from bert_score.utils import bert_cos_score_idf, get_model, model2layers
        from transformers import AutoConfig, AutoTokenizer

        layer = model2layers.get(Path(model).name) if layer is None else layer
        depth = AutoConfig.from_pretrained(model, trust_remote_code=False).num_hidden_layers
        if layer is None or not 0 <= layer <= depth:
            raise OptionError(f"Give --bertscore-layer for {model}, from 0 to {depth}.")
        # bert-score asks for the space on each call, which transformers 5 ignores.
        tokenizer = AutoTokenizer.from_pretrained(
            model, add_prefix_space=True, split_special_tokens=True, trust_remote_code=False
        )
        device = "cuda" if torch.cuda.is_available() else "cpu"
        encoder = get_model(model, layer).to(device)
    weights = dict.fromkeys(range(len(tokenizer)), 1.0)
    weights |= {tokenizer.cls_token_id: 0.0, tokenizer.sep_token_id: 0.0}

    def f1(replies: list[str], golds: list[str]) -> list[float]:
        scores: list[float] = []
        for start in range(0, len(replies), 256):  # It holds every token's vector for a call.
            batch = golds[start : start + 256], replies[start : start + 256]
            found = bert_cos_score_idf(encoder, *batch, tokenizer, weights, device=device)
            scores += found[:, 2].tolist()
        return scores

    return {"bertscore": zero_for_blanks(pairs, f1)}


@lru_cache(maxsize=1 << 14)  # BLEU and METEOR both ask, and each method has the same references.
def _tokens(text: str) -> list[str]:
    return [word for sentence in _SENTENCES.tokenize(text) for word in _WORDS.tokenize(sentence)]


def _matches(pair: Pair) -> dict[str, Part]:
    said, wanted = content_words(pair.reply), content_words(pair.gold)
    shared = (Counter(said) & Counter(wanted)).total()
    return {
        "exact_match": (bool(said) and said == wanted, 1),
        "token_f1": (2 * shared / max(1, len(said) + len(wanted)), 1),
        "token_recall": (shared / max(1, len(wanted)), 1),
    }


def _bleu(pair: Pair) -> dict[str, Part]:
    # Case counts, as in MedHEval: the figure is only of use beside published ones.
    by_order = sentence_bleu(
        [_tokens(pair.gold)], _tokens(pair.reply), _BLEU_WEIGHTS, SmoothingFunction().method4
    )
    return {"bleu": (by_order[3], 1), "bleu_mean": (fmean(by_order), 1)}


def _rouge(pair: Pair, scorer: RougeScorer) -> dict[str, Part]:
    # rouge-score reads only Latin letters and digits, and would give a Chinese reference 0.
    readable = bool(rouge_words(pair.gold, None))
    scores = scorer.score(pair.gold, pair.reply)
    return {name: (scores[key].fmeasure, readable) for name, key in _ROUGE.items()}
