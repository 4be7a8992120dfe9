"""`speed` changes nothing but rounding, and hands out ordinary tensors."""

import sys

import pytest
import tiny
import torch

from medvcd_sdk import load, wrap
from medvcd_sdk.speed import layers, on_a_roomy_stack, tower, weights
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
def test_weights_are_packed_once_and_again_when_they_change(monkeypatch):
    model, packs, use = tiny.llava(attention_bias=True), [], weights._use
    wrapped = wrap(model, keep_ratio=1, draft=False)
    monkeypatch.setattr(weights, "_use", lambda *given: packs.append(given[1]) or use(*given))
    for sign in (1, 1, -1):
        model.lm_head.weight.data *= sign
        expected = run(wrap(model, keep_ratio=1), tiny.prompt(), max_new_tokens=16).logits
        with monkeypatch.context() as patch:
            patch.setattr(layers, "_SMALLEST_WEIGHT", 1)
            found = run(wrapped, tiny.prompt(), max_new_tokens=16).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert [len(each) for each in packs] == [3 * 7 + 1] * 3
    assert packs[0] is packs[1] is not packs[2]


@pytest.mark.skipif(not tower.gains(torch.bfloat16), reason="needs oneDNN, and no AMX")
def test_a_quickened_image_encoder_is_as_precise_as_the_models_own(smolvlm_folder, monkeypatch):
    monkeypatch.setattr(tower, "_FEWEST_PATCHES", 64)
    monkeypatch.setattr(layers, "_SMALLEST_WEIGHT", 1)
    pixels = torch.randn(3, 1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    wide, own, quick = (load(smolvlm_folder, dtype=d) for d in ("float32", *["bfloat16"] * 2))
    tower.quicken_tower(quick.wrapped.adapter)
    layer = quick.model.model.vision_model.encoder.layers[0]
    assert {"forward"} <= vars(layer).keys() & vars(layer.mlp).keys()
    assert hasattr(layer.self_attn, "medvcd_attend") == layers.is_native(torch.bfloat16)
    with torch.no_grad():
        exact, *rounded = (
            torch.stack(each.model.get_image_features(pixels).pooler_output).float()
            for each in (wide, own, quick)
        )
    theirs, ours = ((each - exact).norm() for each in rounded)
    assert ours < 1.2 * theirs


def test_what_a_caller_gets_can_be_trained_on():
    model, seen = tiny.llava(), []

    def keep(step, scored):
        seen.extend([step.logits, step.contrast, scored])

    seen.append(run(wrap(model), tiny.prompt(), on_step=keep).cache.layers[0].keys)
    seen += run(wrap(model), tiny.prompt(), output_hidden_states=True).hidden_states[-1]
    model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output))
    run(wrap(model), tiny.prompt())
    assert not any(tensor.is_inference() for tensor in seen)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3"])
def test_only_a_norm_that_is_llamas_is_fused(family):
    model = tiny_model(family)[0]
    layers.quicken_layers(model)
    assert ("forward" in vars(model.get_decoder().norm)) == (family != "gemma3")


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_calls_on_a_roomy_stack_map_no_new_memory():
    import resource

    def descend(depth):
        return depth and descend(depth - 1)

    def faults():
        descend(400)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(200):
            descend(400)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert on_a_roomy_stack(faults) < 20
