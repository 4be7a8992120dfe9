"""The model `medvcd` for lmms-eval: `--model medvcd --model_args pretrained=MODEL,method=vcd`."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest(
    model_id="medvcd",
    chat_class_path="medvcd_lmms_eval.models.Chat",
    simple_class_path="medvcd_lmms_eval.models.Simple",
)
