"""What to doubt in an answer, and each token's evidence, as data and as one self-contained page."""

from medvcd_sdk.explain.explanation import Explanation, explain
from medvcd_sdk.explain.recording import Evidence
from medvcd_sdk.explain.views import View

__all__ = ["Evidence", "Explanation", "View", "explain"]
