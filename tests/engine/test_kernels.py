"""oneDNN's product inside a call, whether or not this processor would choose it."""

import pytest
import tiny
import torch

from medvcd_sdk import wrap
from medvcd_sdk.engine import kernels

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN"
)


@pytest.fixture
def weights_read(monkeypatch):
    read = set()

    def product(x, weight, bias=None):
        read.add(id(weight))
        return kernels.by_onednn(x, weight, bias)

    monkeypatch.setattr(kernels, "_SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(kernels, "_quickest", {})
    monkeypatch.setattr(kernels, "_measure", lambda *_: product)
    return read


def logits(model, method="medvcd"):
    inputs = tiny.batch([tiny.prompt(2), tiny.prompt(30, images=2, seed=1)])
    search = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return wrap(model, method).generate(**inputs, **search).logits


def test_it_serves_the_vision_tower_and_the_decoder_and_changes_only_rounding(request):
    model = tiny.llava()
    expected = logits(model)
    read = request.getfixturevalue("weights_read")
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
    for part in (model.model.vision_tower, model.model.language_model):
        assert id(kernels.plain_linears(part)[0].weight) in read
    assert not any("forward" in vars(module) for module in model.modules())


def test_plain_decoding_and_autocast_keep_torchs_own_product(weights_read):
    logits(tiny.llava(), "plain")
    with torch.autocast("cpu", torch.bfloat16):
        logits(tiny.llava())
    assert not weights_read
