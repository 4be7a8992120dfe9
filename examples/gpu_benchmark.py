"""Time the methods on random weights at LLaVA-Med-1.5's 7B shape, with 576 visual tokens.

It needs about 25 GB of GPU memory and no network. `--rehearse` runs a tiny shape, uncompiled.
"""

import sys

import torch
from transformers import AutoModelForImageTextToText, LlavaConfig

from medvcd_sdk import wrap
from medvcd_sdk.bench import table
from medvcd_sdk.bench.measuring import compare
from medvcd_sdk.bench.workloads import decoding_arms
from medvcd_sdk.plugin.registry import make_method

rehearsal = "--rehearse" in sys.argv
if not rehearsal and not torch.cuda.is_available():
    sys.exit("This benchmark needs a CUDA GPU. To try the script without one, pass --rehearse.")
shrink, layers = (32, 3) if rehearsal else (1, 32)
config = LlavaConfig(
    text_config={
        "model_type": "mistral",
        "hidden_size": 4096 // shrink,
        "intermediate_size": 14336 // shrink,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32001,
        "sliding_window": None,
    },
    vision_config={
        "hidden_size": 1024 // shrink,
        "intermediate_size": 4096 // shrink,
        "num_hidden_layers": min(layers, 24),
        "num_attention_heads": 16,
        "image_size": 336,
        "patch_size": 14,
    },
)
device, dtype = ("cpu", torch.float32) if rehearsal else ("cuda", torch.bfloat16)
with torch.device(device):
    model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
# Random weights repeat themselves, which would flatter drafted tokens.
wrapped = wrap(model, compile=not rehearsal, draft=False)

# Prompts, their tokens, new tokens, beams and methods.
WORK = [
    (1, 607, 1, 1, "medvcd"),
    (8, 607, 1, 1, "medvcd"),
    (1, 4000, 1, 1, "medvcd"),
    (1, 607, 160, 1, "medvcd plain"),
    (1, 607, 160, 2, "medvcd"),
    (8, 607, 160, 1, "medvcd"),
    (1, 4000, 160, 1, "medvcd"),
    (1, 607, 32, 1, "medvcd-paper vcd m3id pai dola avisc sid deco vaf vista only"),
]
for rows, length, new_tokens, beams, names in WORK[3:4] if rehearsal else WORK:
    ids = [1, *[config.image_token_id] * 576, *range(100, 100 + length - 577)]
    inputs = {
        "input_ids": torch.tensor([ids] * rows, device=device),
        "pixel_values": torch.randn(rows, 3, 336, 336, dtype=dtype, device=device),
    }
    methods = list(map(make_method, names.split()))
    new_tokens = 4 if rehearsal else new_tokens
    arms = decoding_arms(wrapped, inputs, methods, new_tokens=new_tokens, beams=beams)
    title = f"{rows} × ({length} + {new_tokens} tokens), {beams} beam(s)"
    results = compare(title, arms, model, repeats=9 if new_tokens == 1 else 2, memory=False)
    print(table.render(table.machine(model), results), flush=True)
