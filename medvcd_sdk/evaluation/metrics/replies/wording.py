"""Splits text into words, so that two spellings of one answer compare equal."""

import re
import unicodedata
from functools import lru_cache

_HAN = r"\u4e00-\u9fff"  # Chinese has no spaces, so each character counts as a word.
_SIGNED_WORD = (
    r"(?:(?<![\w%)°+-])-(?=\d))?"  # -50, but not the dash of 5-50.
    rf"(?:\d+(?:\.\d+)+|\d+(?=[cm]m\b)|[^\W_{_HAN}]+)"
    r"(?:(?:\++|-|(?<=t2)\*)(?![\w*-]))?"  # HER2-, 3+ and T2*, but not the dash of X-ray.
    rf"|[{_HAN}<>≤≥↑↓√]|\+(?!\d)|(?<![^(])-(?![^)])"
)
_CONTENT = re.compile(_SIGNED_WORD)
_TOKEN = re.compile(rf"{_SIGNED_WORD}|[,;:.=]")
_WORD = re.compile(r"\d+(?:\.\d+)+|[^\W_]+")
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ies|es|(?:(?<=([gmnp]))\1)?(?:ed|ings?)|[ey]|(?<![siu])s)$")
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+(?!\.?\d)")
_ARTICLES = frozenset(("a", "an", "the"))


def words(text: str) -> list[str]:
    """Lower-case words and numbers, without punctuation or signs."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def content_words(text: str) -> list[str]:
    """Lower-case words with their signs, as in HER2+ or <5, and without articles.

    A last word is never an article: "hepatitis A" keeps its letter.
    """
    found = _CONTENT.findall(_folded(text))
    return [word for word in found[:-1] if word not in _ARTICLES] + found[-1:]


def tokens(text: str) -> list[str]:
    """Lower-case words with their signs, and the punctuation that ends a clause."""
    return _TOKEN.findall(_folded(text))


@lru_cache(maxsize=1 << 14)
def stem(word: str) -> str:
    """The word without a plural or a verb's ending: "shows" and "showed" give "show"."""
    short = _ENDING.sub("", word)
    return word if short in ("not", "non") else short  # "Noted" is no negation.


def _folded(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").replace("–", "-")
    return _ZERO_DECIMALS.sub("", text.replace("<=", "≤").replace(">=", "≥").replace("&", " and "))
