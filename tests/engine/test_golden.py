"""Every method on every named family gives the logits that were recorded for it.

A change that is meant to move them records them anew: `cd tests && python -m engine.test_golden`.
"""

import json
from pathlib import Path

import pytest
import torch
from engine.test_compiled import interpreted
from methods.families import BASELINES, FAMILIES, family, grounded, refusal

from medvcd_sdk import wrap
from medvcd_sdk.plugin.registry import make_method
from medvcd_sdk.speed import layers
from medvcd_sdk.testing.probes import BANNED, run

RECORD = Path(__file__).with_name("golden.jsonl")
PAPER = {"alpha": 0.3, "beta": 0.1, "keep_ratio": 0.8, "saliency_weight": 0.1, "refresh_every": 1}
METHODS = [
    make_method("plain"),
    make_method("medvcd", **PAPER, mask_ratio=0.5, clusters=2),
    make_method("medvcd-paper", **PAPER, mask_ratio=0.5, clusters=2),
    grounded(**{**PAPER, "alpha": 1}, clusters=2),
    *BASELINES,
]


# Under the default schedule the second selection is made at step 32, and applies from step 33.
LONG_RECORD, STEPS = RECORD.with_name("golden-long.jsonl"), [0, 16, 32, 33, 39]
LONG = [
    # The tiny LLaVA-NeXT has a tie in its second selection, which float32 rounding can turn.
    *((name, "medvcd") for name in FAMILIES if name != "LLaVA-NeXT"),
    *((name, "medvcd-grounded") for name in ("LLaVA", "Qwen2-VL")),
]


def projected(logits):
    logits = logits.double().where(logits > BANNED, 0)
    mix = torch.randn(logits.shape[1], generator=torch.Generator().manual_seed(0)).double()
    return [round(v, 5) for v in (logits @ mix / logits.norm(dim=1)).tolist()]


def long_answer(name, method, make=wrap, **options):
    """What calls one wrapper of the default settings, and gives a projection of some steps."""
    model, inputs = family(name)
    wrapped = make(model, method if method == "medvcd" else grounded(), **options)
    return lambda: projected(run(wrapped, inputs, max_new_tokens=40).logits[0, STEPS])


def fingerprints(name):
    """For each method that applies, a random projection of each of three steps' logits."""
    model, inputs = family(name)
    found = {}
    for method in METHODS:
        if not refusal(method, model):
            search = {"num_beams": 2} if method.name == "opera" else {}
            logits = run(wrap(model, method), inputs, max_new_tokens=3, **search).logits[0]
            found[method.name] = projected(logits)
    return found


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_as_recorded(name):
    recorded = dict(map(json.loads, RECORD.read_text().splitlines()))[name]
    assert fingerprints(name) == {m: pytest.approx(v, abs=2e-4) for m, v in recorded.items()}


def assert_as_recorded(name, method, answer):
    """The second call has packed weights, and drafts from the first one's answer."""
    (recorded,) = (
        v
        for *key, v in map(json.loads, LONG_RECORD.read_text().splitlines())
        if key == [name, method]
    )
    assert [answer(), answer()] == [pytest.approx(recorded, abs=3e-4)] * 2


@pytest.mark.parametrize(("name", "method"), LONG)
def test_packed_and_drafted_steps_are_as_recorded(name, method, monkeypatch):
    monkeypatch.setattr(layers, "_SMALLEST_WEIGHT", 1)
    assert_as_recorded(name, method, long_answer(name, method))


@pytest.mark.parametrize(
    ("name", "draft"), [("LLaVA", False), ("SmolVLM", True), ("Qwen2-VL", True)]
)
def test_compiled_steps_are_as_recorded(name, draft, monkeypatch):
    monkeypatch.setattr(layers, "_SMALLEST_WEIGHT", 1)
    assert_as_recorded(name, "medvcd", long_answer(name, "medvcd", interpreted, draft=draft))


if __name__ == "__main__":
    rows = ([*case, long_answer(*case, draft=False)()] for case in LONG)
    LONG_RECORD.write_text("".join(json.dumps(row) + "\n" for row in rows))
    RECORD.write_text("".join(json.dumps([name, fingerprints(name)]) + "\n" for name in FAMILIES))
