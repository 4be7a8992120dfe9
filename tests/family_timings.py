"""Times the paper's four families as mid-size random models: `python tests/family_timings.py`.

Each is the tiny checkpoint of the tests, with its own prompt and tower and a larger decoder.
"""

import sys
import tempfile
from pathlib import Path

from flamingo_layout import write_med_flamingo
from original_layouts import write_internvl2, write_llava_med, write_qwen_vl

from medvcd_sdk import load, wrap
from medvcd_sdk.bench import table
from medvcd_sdk.bench.measuring import compare
from medvcd_sdk.bench.workloads import decoding_arms, report_prompt
from medvcd_sdk.samples import demo_image

DECODER = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
}
# The second figure is key/value heads, in the proportion of the real model's.
FAMILIES = {
    "LLaVA-Med-1.5": (lambda folder: {"source": write_llava_med(folder)}, 2),
    "InternVL-2": (lambda folder: {"source": write_internvl2(folder)}, 2),
    "Qwen-VL": (lambda folder: {"source": write_qwen_vl(folder)}, 8),
    "Med-Flamingo": (write_med_flamingo, 8),
}


def enlarged(model, key_value_heads):
    text = model.config.get_text_config()
    text.update(DECODER | {"num_key_value_heads": key_value_heads})
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:1] * text.num_hidden_layers
    return type(model)(model.config).eval()


def workloads(family):
    write, key_value_heads = FAMILIES[family]
    with tempfile.TemporaryDirectory() as folder:
        vlm = load(**write(Path(folder)))
    prompts = {rows: report_prompt(vlm, demo_image(), 350, rows) for rows in (1, 8)}
    wrapped = wrap(enlarged(vlm.model, key_value_heads), compile=True)
    for rows, inputs in prompts.items():
        title = f"{family}: {rows} × ({inputs['input_ids'].shape[1]} + 160 tokens), 2 beams"
        arms = decoding_arms(wrapped, inputs, [wrapped.method], new_tokens=160, beams=2)
        yield title, arms, wrapped.unwrapped


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        for title, arms, model in workloads(family):
            results = compare(title, arms, model, repeats=1)
            print(table.render(table.machine(model), results), flush=True)
