"""`compile=True` on a stand-in GPU, whose graphs replay operators as CUDA's replay kernels."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from standin import Graph, Launches, StandIn

from medvcd_sdk import wrap
from medvcd_sdk.plugin.registry import make_method, registry
from medvcd_sdk.testing.probes import run

OPTIONS = {"medvcd": {"refresh_every": 3}, "yes-bias": {"token_ids": [20]}}
# One has a loop of its own, and two need a tokenizer.
METHODS = {name for name, kind in registry().methods.items() if "medvcd_sdk" in kind.__module__}
METHODS = sorted(METHODS - {"opera", "medvcd-grounded", "icd"})


@pytest.fixture
def graphs(monkeypatch):
    made = []

    class Noted(Graph):
        def capture_begin(self, *_):
            made.append(self)
            super().capture_begin()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Noted)
    monkeypatch.setattr(
        torch.cuda, "is_current_stream_capturing", lambda: made[-1:] and made[-1].on
    )
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return made


def logits(wrapped, inputs, **search):
    inputs = {name: value.to(wrapped.device) for name, value in inputs.items()}
    return run(wrapped, inputs, **{"max_new_tokens": 8, **search}).logits.cpu()


@pytest.mark.parametrize("name", METHODS)
def test_a_wrapper_records_once_for_all_its_calls(name, graphs):
    method, search = make_method(name, **OPTIONS.get(name, {})), {"num_beams": 2}
    prompts = [tiny.prompt(30), tiny.prompt(5, seed=1)]
    expected = [logits(wrap(tiny.llava(), method), prompt, **search) for prompt in prompts]
    with StandIn():
        wrapped = wrap(tiny.llava().to("cuda:0"), method, compile=True)
        found = [logits(wrapped, prompt, **search) for prompt in prompts]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    # A step that selects has its own, and so has each prompt.
    assert len(graphs) == 1 + 3 * (name == "medvcd")


def test_a_returned_cache_is_the_callers_and_the_recording_keeps_no_prompt(graphs):
    expected = run(wrap(tiny.llava()), tiny.prompt()).cache.layers[0].keys
    with StandIn():
        wrapped = wrap(tiny.llava().to("cuda:0"), compile=True)
        found = run(wrapped, {n: v.to("cuda:0") for n, v in tiny.prompt().items()}).cache
        (recording,) = wrapped.compiler.recordings._kept.values()
        assert not any(tensor.any() for tensor in recording.tensors if tensor.ndim > 2)
    torch.testing.assert_close(found.layers[0].keys, expected, atol=1e-4, rtol=0)


def test_an_answer_may_outgrow_its_recording(graphs):
    inputs, options = tiny.prompt(100), {"keep_ratio": 1, "refresh_every": 16}
    expected = logits(wrap(tiny.llava(num_hidden_layers=1), **options), inputs, max_new_tokens=150)
    with StandIn():
        wrapped = wrap(tiny.llava(num_hidden_layers=1).to("cuda:0"), compile=True, **options)
        wrapped.drafts = None
        found = logits(wrapped, inputs, max_new_tokens=150)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert len(graphs) == 5


def test_drafts_of_any_length_share_one_graph(graphs):
    inputs = tiny.batch([tiny.prompt(30), tiny.prompt(5, seed=1)])
    expected = run(wrap(tiny.llava(), draft=False), inputs, max_new_tokens=40)
    with StandIn():
        wrapped = wrap(tiny.llava().to("cuda:0"), compile=True)
        for row in 3 * expected.sequences.tolist():
            wrapped.drafts.supplied.add([*row[:-20], 5, *row[-19:]])
        found = [logits(wrapped, inputs, max_new_tokens=40) for _ in range(2)]
    torch.testing.assert_close(found, [expected.logits] * 2, atol=1e-4, rtol=0)
    (recording,) = wrapped.compiler.recordings._kept.values()
    assert "packed" in recording._graphs


def test_a_prompts_layers_share_a_graph_after_a_cached_prefix_too(graphs):
    def answer(model, **options):
        wrapped, inputs = wrap(model, clusters=2, **options), tiny.prompt(30)
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        start = inputs | {name: inputs[name][:, :-2] for name in ("input_ids", "attention_mask")}
        return run(wrapped, inputs, cache=wrapped.prefill(**start), max_new_tokens=3).logits.cpu()

    expected = answer(tiny.llava(num_hidden_layers=4))
    with StandIn():
        found = answer(tiny.llava(num_hidden_layers=4).to("cuda:0"), compile=True)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_prompt_launches_few_more_kernels_than_stock(graphs):
    model = tiny.llava(num_hidden_layers=32, model_type="mistral", sliding_window=None).bfloat16()
    inputs, counts = tiny.prompt(681), []
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    with StandIn():
        model, inputs = model.to("cuda:0"), {n: v.to("cuda:0") for n, v in inputs.items()}
        for each in (model, wrap(model, compile=True)):
            with Launches() as launches:
                each.generate(**inputs, max_new_tokens=1)
            counts.append(launches.ops.total())
    print("stock and ours:", counts)
    assert counts[1] <= 1.5 * counts[0]
