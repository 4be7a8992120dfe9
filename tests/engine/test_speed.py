"""The speed room changes nothing but rounding, and hands out ordinary tensors."""

import pytest
import tiny
import torch

from medvcd_sdk import wrap
from medvcd_sdk.speed import layers
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
def test_a_long_answer_packs_the_weights_as_they_are_at_that_call(monkeypatch):
    model, products, packed = tiny.llava(attention_bias=True), [], layers._packed_product
    wrapped = wrap(model, keep_ratio=1)
    monkeypatch.setattr(layers, "_packed_product", lambda *a: products.append(1) or packed(*a))
    for _ in range(2):
        model.lm_head.weight.data *= -1
        expected = run(wrapped, tiny.prompt(), max_new_tokens=16).logits
        with monkeypatch.context() as patch:
            patch.setattr(layers, "_SMALLEST_WEIGHT", 1)
            found = run(wrapped, tiny.prompt(), max_new_tokens=16).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert len(products) == 2 * 4 * (3 * 7 + 1)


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
