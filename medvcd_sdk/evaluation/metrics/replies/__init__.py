"""What a reply says: yes, no, or which options. docs/metrics.md gives the rules, in order."""

from medvcd_sdk.evaluation.metrics.replies.options import parse_options
from medvcd_sdk.evaluation.metrics.replies.prose import is_hedged
from medvcd_sdk.evaluation.metrics.replies.wording import content_words, words
from medvcd_sdk.evaluation.metrics.replies.wrapping import final_answer
from medvcd_sdk.evaluation.metrics.replies.yes_no import parse_yes_no

__all__ = ["content_words", "final_answer", "is_hedged", "parse_options", "parse_yes_no", "words"]
