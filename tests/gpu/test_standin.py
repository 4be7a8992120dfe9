"""Every method on stand-in GPUs, which refuse what CUDA refuses and count its waits."""

from collections import Counter
from itertools import pairwise

import pytest
import tiny
import torch
from standin import Launches, StandIn, split

from medvcd_sdk import load, wrap
from medvcd_sdk.engine.resume import state_of
from medvcd_sdk.errors import NumericalError
from medvcd_sdk.plugin.registry import registry

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
LAYOUTS = {"one GPU": lambda model: model.to("cuda:0"), "two GPUs": split}
METHODS = [name for name, kind in registry().methods.items() if "medvcd_sdk" in kind.__module__]


def on_gpu(inputs):
    return {name: value.to("cuda:0") for name, value in inputs.items()}


@pytest.fixture(scope="module", params=LAYOUTS)
def pair(request, smolvlm_folder):
    cpu, gpu = (load(smolvlm_folder, device_map="cpu") for _ in range(2))
    with StandIn():
        LAYOUTS[request.param](gpu.model)
    return cpu, gpu


def test_the_stand_in_refuses_what_cuda_refuses():
    with StandIn():
        there = torch.ones(3, device="cuda")
        for fault in (
            lambda: there + torch.ones(3),
            lambda: there * there.to("cuda:1"),
            lambda: torch.ones(3)[there.long()],
            lambda: there[1:].exp().numpy(),
            lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                fault()


@pytest.mark.parametrize("method", [name for name in METHODS if name != "damro"])
def test_a_batch_gets_the_cpus_answers(pair, method):
    questions = [(tiny.picture(), "What?"), (tiny.picture(1), "And where?"), (None, "Why?")]

    def tokens(vlm):
        answers = vlm.ask_batch(questions, method=method, max_new_tokens=3, stop_strings="###")
        return [answer.token_ids for answer in answers]

    with StandIn():
        found = tokens(pair[1])
    assert found == tokens(pair[0])


@pytest.mark.parametrize("padded", [False, True])
def test_a_fused_prompt_sums_the_history_that_a_cpus_blocks_do(padded):
    rows = [tiny.prompt(150, images=2), tiny.prompt(3, seed=1)]
    model, inputs = tiny.llava(), tiny.batch(rows[: 1 + padded])
    expected = state_of(wrap(model).prefill(**inputs)).history
    with StandIn(), torch.inference_mode(padded):
        found = state_of(wrap(tiny.llava().to("cuda:0")).prefill(**on_gpu(inputs))).history
    real = inputs["attention_mask"][:, None, :-1].bool()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.per_key["received"], theirs.per_key["received"], **CLOSE)
        torch.testing.assert_close(*(m.per_key["to_image"] * real for m in (ours, theirs)), **CLOSE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["medvcd", "damro"])
def test_beams_get_the_cpus_tokens(layout, method):
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(3, seed=1)])
    options = {"refresh_every": 3} if method == "medvcd" else {}
    search = {"num_beams": 2, "max_new_tokens": 6}
    expected = wrap(tiny.llava(), method, **options).generate(**inputs, **search).tolist()
    model = tiny.llava()
    with StandIn():
        wrapped = wrap(LAYOUTS[layout](model), method, **options)
        assert wrapped.generate(**on_gpu(inputs), **search).tolist() == expected


def by_step(model, inputs, beams, counter, tokens):
    """What `counter` gained between one token's choice and the next. The first is the prompt's."""
    marks = [Counter(counter)]

    def mark(ids, scores):
        marks.append(Counter(counter))
        return scores

    model.generate(**inputs, num_beams=beams, max_new_tokens=tokens, logits_processor=[mark])
    return [(after - before).total() for before, after in pairwise(marks)]


@pytest.mark.parametrize("beams", [1, 2])
def test_no_step_waits_for_the_host_more_than_stock(beams):
    model = tiny.llava()
    with StandIn() as device:
        arms = model.to("cuda:0"), wrap(model, refresh_every=3, draft=False)
        stock, ours = (by_step(arm, on_gpu(tiny.prompt()), beams, device.syncs, 8) for arm in arms)
    assert max(ours[1:]) <= max(stock[1:])


@pytest.mark.parametrize("beams", [1, 2])
def test_32_steps_launch_at_most_a_fifth_more_kernels_than_stock(beams):
    model = tiny.llava(num_hidden_layers=32, model_type="mistral", sliding_window=None).bfloat16()
    inputs = tiny.prompt(681)
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    with StandIn(), Launches() as launches:
        model, inputs = model.to("cuda:0"), on_gpu(inputs)
        stock = by_step(model, inputs, beams, launches.ops, 4)
        ours = by_step(wrap(model, refresh_every=4, draft=False), inputs, beams, launches.ops, 5)
    print(f"a step: {stock[3]} and {ours[3]}; selecting: {ours[4]}; prompt: {stock[0]}, {ours[0]}")
    assert 31 * ours[3] + ours[4] <= 1.2 * 32 * stock[3]


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_overflow_stops_the_search_at_once_and_is_named(search):
    model, passes = tiny.llava().half(), []
    model.model.language_model.layers[0].mlp.up_proj.weight.data *= 6e4
    model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    with StandIn(), pytest.raises(NumericalError, match="bfloat16"):
        wrap(model.to("cuda:0")).generate(**on_gpu(tiny.prompt()), max_new_tokens=9, **search)
    assert len(passes) == 1
