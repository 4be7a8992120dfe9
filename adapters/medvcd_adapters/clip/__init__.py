"""CLIP-style dual encoders: transformers' CLIP and SigLIP, open_clip's models, and PubMedCLIP."""

from medvcd_adapters.clip.adapters import CLIPAdapter, OpenClipAdapter
from medvcd_adapters.clip.native import CLIPLoader
from medvcd_adapters.clip.open_clip_loader import OpenClipLoader
from medvcd_adapters.clip.pubmedclip import PubMedCLIPLoader

__all__ = ["CLIPAdapter", "CLIPLoader", "OpenClipAdapter", "OpenClipLoader", "PubMedCLIPLoader"]
