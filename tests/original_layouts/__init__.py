"""Tiny random checkpoints, with the files and weight names that the models' authors publish.

Each `write_<family>(folder)` returns the folder, which `medvcd_sdk.load` takes as it is.
"""

from original_layouts.internvl2 import INTERNVL_DECODERS, write_internvl2
from original_layouts.llava_med import write_clip, write_llava_med, write_llava_med_v1
from original_layouts.parts import DECODER, write_json, write_weights
from original_layouts.qwen_vl import write_qwen_vl

__all__ = [
    "DECODER",
    "INTERNVL_DECODERS",
    "write_clip",
    "write_internvl2",
    "write_json",
    "write_llava_med",
    "write_llava_med_v1",
    "write_qwen_vl",
    "write_weights",
]
