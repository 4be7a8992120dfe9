"""Med-VCD for any vision-language model: `medvcd_sdk.wrap(model)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medvcd_sdk.errors import MedVCDError as MedVCDError

if TYPE_CHECKING:
    from medvcd_sdk.claims import Claim as Claim
    from medvcd_sdk.claims import Verification as Verification
    from medvcd_sdk.engine.wrapped import Wrapped as Wrapped
    from medvcd_sdk.engine.wrapped import wrap as wrap
    from medvcd_sdk.evaluation.calibrating.steps import calibrate as calibrate
    from medvcd_sdk.evaluation.reviewing.steps import verify_table as verify_table
    from medvcd_sdk.images import read_image as read_image
    from medvcd_sdk.images import read_study as read_study
    from medvcd_sdk.methods.grounded import Grounded as Grounded
    from medvcd_sdk.methods.medvcd import MedVCD as MedVCD
    from medvcd_sdk.plugin.adapter import Adapter as Adapter
    from medvcd_sdk.plugin.hookspecs import hookimpl as hookimpl
    from medvcd_sdk.plugin.method import Method as Method
    from medvcd_sdk.plugin.witness import Witness as Witness
    from medvcd_sdk.vlm.answer import Answer as Answer
    from medvcd_sdk.vlm.answer import Question as Question
    from medvcd_sdk.vlm.loading import load as load
    from medvcd_sdk.vlm.model import VLM as VLM
    from medvcd_sdk.vlm.verifier import Verifier as Verifier
    from medvcd_sdk.vlm.verifier import load_verifier as load_verifier

# Imported on first use, so that `medvcd --help` and `medvcd score` never pay for torch.
_HOMES = {
    "Adapter": "plugin.adapter",
    "Answer": "vlm.answer",
    "Claim": "claims",
    "Grounded": "methods.grounded",
    "MedVCD": "methods.medvcd",
    "Method": "plugin.method",
    "Question": "vlm.answer",
    "VLM": "vlm.model",
    "Verification": "claims",
    "Verifier": "vlm.verifier",
    "Witness": "plugin.witness",
    "Wrapped": "engine.wrapped",
    "calibrate": "evaluation.calibrating.steps",
    "hookimpl": "plugin.hookspecs",
    "load": "vlm.loading",
    "load_verifier": "vlm.verifier",
    "read_image": "images",
    "read_study": "images",
    "verify_table": "evaluation.reviewing.steps",
    "wrap": "engine.wrapped",
}
__all__ = ["MedVCDError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
