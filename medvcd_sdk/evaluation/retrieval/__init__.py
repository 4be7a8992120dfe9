"""Training-free retrieval: the reports of the nearest reference images join the prompt."""

from medvcd_sdk.evaluation.retrieval.asking import Query, Retrieval
from medvcd_sdk.evaluation.retrieval.references import Neighbour, References

__all__ = ["Neighbour", "Query", "References", "Retrieval"]
