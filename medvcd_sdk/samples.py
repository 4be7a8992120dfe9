"""The model and the image that the demo and the benchmark use."""

from pathlib import Path

DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def demo_image() -> Path:
    """An axial MR slice of the abdomen, which pydicom ships."""
    from pydicom.examples import get_path

    return Path(get_path("overlay"))
