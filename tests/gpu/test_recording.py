"""`compile=True` on a stand-in GPU, whose graphs replay operators as CUDA's replay kernels."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from standin import Graph, StandIn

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

    def record(graph, *_):
        made.append(graph)
        return graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", record)
    monkeypatch.setattr(
        torch.cuda, "is_current_stream_capturing", lambda: made[-1:] and made[-1].on
    )
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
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
    assert len(graphs) == 1 + (name == "medvcd")  # A step that selects has its own.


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
    assert len(graphs) == 4


def test_drafts_of_any_length_share_one_graph(graphs):
    inputs = tiny.batch([tiny.prompt(30), tiny.prompt(5, seed=1)])
    expected = run(wrap(tiny.llava(), draft=False), inputs, max_new_tokens=40)
    with StandIn():
        wrapped = wrap(tiny.llava().to("cuda:0"), compile=True)
        for row in 3 * expected.sequences.tolist():
            wrapped.drafts.supplied.add([*row[:-20], 5, *row[-19:]])
        found = [logits(wrapped, inputs, max_new_tokens=40) for _ in range(2)]
    torch.testing.assert_close(found, [expected.logits] * 2, atol=1e-4, rtol=0)
    assert (
        len(graphs) <= 3
        and "packed" in next(iter(wrapped.compiler.recordings._kept.values()))._graphs
    )
