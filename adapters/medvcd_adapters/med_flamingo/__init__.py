"""Med-Flamingo: LLaMA with gated cross-attention to a perceiver's summary of each image."""

from medvcd_adapters.med_flamingo.adapter import MedFlamingoAdapter
from medvcd_adapters.med_flamingo.loader import MedFlamingoLoader

__all__ = ["MedFlamingoAdapter", "MedFlamingoLoader"]
