"""Time Med-VCD on random weights at LLaVA-Med-1.5's 7B shape: 576 visual tokens, 2 beams.

It needs about 20 GB of GPU memory and no network. `--rehearse` runs a tiny shape, uncompiled.
"""

import sys
from functools import partial, update_wrapper

import torch
from transformers import AutoModelForImageTextToText, LlavaConfig

from medvcd_sdk import wrap
from medvcd_sdk.bench import table
from medvcd_sdk.bench.measuring import Arm, compare
from medvcd_sdk.bench.workloads import decoding_arms, timed_generate
from medvcd_sdk.hf.copying import WeightSharingCopy
from medvcd_sdk.plugin.registry import make_method

rehearsal = "--rehearse" in sys.argv
if not rehearsal and not torch.cuda.is_available():
    sys.exit("This benchmark needs a CUDA GPU. To try the script without one, pass --rehearse.")
shrink, layers, new_tokens = (32, 2, 4) if rehearsal else (1, 32, 160)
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
with torch.device("cpu" if rehearsal else "cuda"):
    dtype = torch.float32 if rehearsal else torch.bfloat16
    model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    inputs = {
        "input_ids": torch.tensor([[1, *[config.image_token_id] * 576, *range(100, 130)]]),
        "pixel_values": torch.randn(1, 3, 336, 336, dtype=dtype),
    }

wrapped = wrap(model, compile=not rehearsal)
methods = [make_method("medvcd"), make_method("plain")]
arms = partial(decoding_arms, wrapped, inputs, methods, new_tokens=new_tokens, beams=2)
results = compare("against stock generate", arms(), model)

# transformers compiles greedy steps by itself, but not those of beam search.
static = WeightSharingCopy(model).model
wrapped.encodings.install(static)
eager = static.forward
step = eager if rehearsal else torch.compile(eager, mode="reduce-overhead")
static.forward = update_wrapper(
    lambda **given: (step if given["input_ids"].shape[1] == 1 else eager)(**given), eager
)
search = {"num_beams": 2, "max_new_tokens": new_tokens, "cache_implementation": "static"}
theirs = Arm("static, compiled", partial(timed_generate, lambda: static, inputs, **search))
results += compare("against transformers' static cache", [theirs, *arms()[1:]], model)
print(table.render(table.machine(model), results))
