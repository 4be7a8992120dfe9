"""What only a real GPU shows: its fused kernels, and recorded graphs."""

from functools import partial

import pytest
import tiny
import torch
from engine import test_speculation as drafting
from methods.families import BASELINES, NATIVE, refusal

from medvcd_sdk import Method, wrap
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.speed import recording
from medvcd_sdk.testing import check_adapter
from medvcd_sdk.testing.catalogue import tiny_model
from medvcd_sdk.testing.probes import run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
assert_close = partial(torch.testing.assert_close, atol=2e-3, rtol=0, check_device=False)


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_gpu(inputs, dtype=None):
    return {
        name: value.to("cuda", dtype if value.is_floating_point() else None)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in inputs.items()
    }


def ragged():
    return tiny.batch([tiny.prompt(40), tiny.prompt(9, images=2, seed=1)])


@pytest.mark.parametrize("family", NATIVE.values())
def test_conformance(family):
    model, inputs = tiny_model(family)
    check_adapter(model.cuda(), on_gpu(inputs))


@pytest.mark.parametrize("method", ["medvcd", "medvcd-paper", *BASELINES], ids=str)
def test_every_method_gives_the_cpus_logits_uncompiled_and_recorded(method):
    search = {"num_beams": 2, "max_new_tokens": 6}
    model = tiny.llava()
    assert not refusal(method, model)
    expected = run(wrap(model, method), ragged(), **search).logits
    for compiled in {False, not wrap(model, method).method.search()}:
        wrapped = wrap(model.cuda(), method, compile=compiled)
        assert_close(run(wrapped, on_gpu(ragged()), **search).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("padded", [False, True])
def test_the_fused_kernels_sum_the_history_in_16_bits(dtype, padded):
    def history(model, inputs):
        (first, *_) = wrap(model).prefill(**inputs).medvcd_prompt_state.history
        real = inputs["attention_mask"][:, None, :-1]
        return [first.per_key["received"].cpu(), (first.per_key["to_image"] * real).cpu()]

    model, inputs = tiny.llava(head_dim=64), ragged() if padded else tiny.prompt(300)
    expected, found = (
        history(model, inputs),
        history(model.to("cuda", dtype), on_gpu(inputs, dtype)),
    )
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)
    assert run(wrap(model), on_gpu(inputs, dtype), max_new_tokens=40).logits.isfinite().all()


@pytest.mark.parametrize(
    "family", ["llava", "gemma3", "qwen2_vl", "qwen3_vl", "idefics3", "idefics"]
)
def test_recorded_steps_equal_uncompiled_ones(family):
    model, inputs = tiny_model(family)
    found, expected = (
        run(
            wrap(model.cuda(), refresh_every=5, compile=compiled), on_gpu(inputs), max_new_tokens=17
        )
        for compiled in (True, False)
    )
    assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_wrapper_records_once_and_its_calls_leave_each_other_alone(beams, monkeypatch):
    model = tiny.llava().cuda()
    wrapped, search = wrap(model, refresh_every=4, compile=True), {"num_beams": beams}
    first = run(wrapped, on_gpu(tiny.prompt(30)), max_new_tokens=10, **search)
    kept = first.cache.layers[0].keys.clone()
    with monkeypatch.context() as patch:
        patch.setattr(recording, "Recording", lambda *_: pytest.fail("recorded again"))
        inputs = on_gpu(tiny.prompt(5, seed=1))
        second = run(wrapped, inputs, max_new_tokens=10, **search)
    plain = wrap(model, refresh_every=4)
    assert_close(second.logits, run(plain, inputs, max_new_tokens=10, **search).logits)
    assert torch.equal(first.cache.layers[0].keys, kept) and kept.any()
    wrapped, plain = (each.with_method("medvcd", keep_ratio=1) for each in (wrapped, plain))
    longer = [run(each, inputs, max_new_tokens=300, **search).logits for each in (wrapped, plain)]
    assert_close(*longer)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_drafted_tokens_get_the_logits_of_single_steps(rows, compiled):
    wrapped = wrap(tiny.llava().cuda(), compile=compiled, **drafting.STRONG)
    for seed in range(2):  # The second call replays the first one's graphs.
        inputs = on_gpu(drafting.ragged(rows))
        drafting.assert_as_undrafted(wrapped, inputs, 0.1, seed, atol=2e-3, eos_token_id=[11, 30])


def test_a_step_that_reads_values_is_refused_and_the_gpu_still_works():
    class Branching(Method):
        name = "branching"

        def score(self, step):
            return step.logits * (2 if step.logits.max() > 0 else 1)

    model, inputs = tiny.llava().cuda(), on_gpu(tiny.prompt())
    with pytest.raises(UnsupportedError, match="branch on tensor values"):
        run(wrap(model, Branching(), compile=True), inputs)
    assert run(wrap(model, compile=True), inputs, do_sample=True).logits.isfinite().all()
