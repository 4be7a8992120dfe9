"""Qwen-VL-Chat, from the checkpoint that its authors published."""

from medvcd_adapters.qwen_vl.loader import QwenVLLoader

__all__ = ["QwenVLLoader"]
