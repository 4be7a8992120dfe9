"""LLaVA-Med 1.5 and 1.0, from the checkpoints that their authors published."""

from medvcd_adapters.llava_med.loader import LlavaMedLoader

__all__ = ["LlavaMedLoader"]
