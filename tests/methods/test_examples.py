"""Each formula on numbers small enough to check by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.methods.avisc import AvisC, blind_tokens
from medvcd_sdk.methods.dola import DoLa, divergence
from medvcd_sdk.methods.pai import boost
from medvcd_sdk.ops.contrast import plausible
from medvcd_sdk.ops.noise import add_noise, noise_weights
from medvcd_sdk.ops.over_trust import extend_columns, over_trust, penalise
from medvcd_sdk.plugin.method import Prompt, Step
from medvcd_sdk.plugin.registry import make_method

Z, U = torch.tensor([[2, 1.5, 0, -1]]), torch.tensor([[2.5, 0.5, 0, -4]])
EARLY = torch.stack([U, torch.tensor([[0.0, 1, 0, 0]])], 1)
OUT = -math.inf
logit_lists = st.lists(st.floats(-50, 50, width=32), min_size=5, max_size=5).map(torch.tensor)


def near(expected):
    return pytest.approx(expected, abs=1e-4)


def scores(name, token=1, **options):
    method = make_method(name, **options)
    scored = method.score(Step(torch.tensor(token - 1), Z, U, EARLY))
    return scored.masked_fill(~plausible(Z, method.cutoff), OUT)[0]


@pytest.mark.parametrize(
    ("name", "token", "expected"),
    [
        ("cutoff", 1, [2, 1.5, 0, OUT]),
        ("vcd", 1, [1.5, 2.5, 0, OUT]),
        ("avisc", 1, [1.5, 2.5, 0, OUT]),
        ("damro", 1, [1.75, 2, 0, OUT]),
        ("dola", 1, [1.1605, -0.3395, -0.8395, OUT]),
        ("m3id", 1, [-0.5909, -1.0606, -2.5808, OUT]),
        ("m3id", 50, [-1.2450, 0.8325, -2.3858, OUT]),
        ("pai", 1, [-0.6217, -0.9717, -2.5717, OUT]),
    ],
)
def test_scores(name, token, expected):
    assert scores(name, token).tolist() == near(expected)


def test_vcd_probabilities_and_noise_schedule():
    assert scores("vcd").softmax(-1).tolist() == near([0.2537, 0.6897, 0.0566, 0])
    assert noise_weights(500) == near((0.8630, 0.5052))
    assert noise_weights(999) == near((0.2850, 0.9585))


def test_noise_depends_on_the_seed_but_not_the_dtype():
    pixels = torch.ones(3, 4, 4)
    noised = add_noise(pixels, 500, seed=1)
    assert torch.allclose(add_noise(pixels.double(), 500, seed=1).float(), noised, atol=1e-6)
    assert not torch.allclose(add_noise(pixels, 500, seed=2), noised)


def test_dola_divergence():
    found = divergence(Z.log_softmax(-1), EARLY[0].log_softmax(-1))
    assert found.tolist() == near([0.0592, 0.1130])


def test_dola_chooses_its_layer_despite_a_token_that_the_model_bans():
    logits = torch.cat([Z, torch.tensor([[OUT]])], 1)
    early = torch.cat([EARLY, torch.full((1, 2, 1), -30.0)], 2)
    scored = DoLa().score(Step(torch.tensor(0), logits, None, early))[0]
    assert scored[:3].tolist() == near([1.1605, -0.3395, -0.8395])


@pytest.mark.parametrize(
    ("layers", "depth", "expected"),
    [
        ("low", 32, range(0, 16, 2)),
        ("high", 32, range(16, 32, 2)),
        ("low", 80, range(0, 20, 2)),
        ("low", 1, [0]),
        ([4, 0, 4], 32, [0, 4]),
    ],
)
def test_dola_candidates(layers, depth, expected):
    assert list(DoLa(layers=layers).early_layers(depth)) == list(expected)


@given(logit_lists, logit_lists)
def test_divergence_is_symmetric_and_never_negative(first, second):
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    assert float(divergence(first, second)) == near(float(divergence(second, first)))
    assert divergence(first, second) > -1e-5


def test_avisc_finds_the_blind_token():
    layers = torch.tensor([[0.05] * 4, [0.28, 0.04, 0.04, 0.04], [0.16, 0.04, 0.04, 0.06]])
    assert blind_tokens(layers, 0.5, 1).tolist() == [True, False, False, False]
    # The two kept layers give token 0 a mean of 0.22, and the others a threshold of 0.176 at λ = 1.
    assert blind_tokens(layers, 0.5, 1.49)[0] and not blind_tokens(layers, 0.5, 1.5)[0]
    prompt = Prompt(torch.ones(1, 4, dtype=torch.bool), layers[:, None].unbind(), None)
    assert AvisC().branch(prompt).blank.tolist() == [[False, True, True, True]]


def test_damro_keeps_the_outliers():
    prompt = Prompt(torch.ones(1, 4, dtype=torch.bool), [], torch.tensor([[0.1, 0.5, 0.1, 0.3]]))
    blank = make_method("damro", outliers=2).branch(prompt).blank
    assert blank.tolist() == [[True, False, True, False]]


def test_m3id_stays_finite_however_long_the_answer():
    assert scores("m3id", token=100_000)[:3].isfinite().all()


def test_pai_boost():
    boosted = boost(torch.tensor([1, -2, 0.5, 0]), torch.tensor([0, 1, 1, 0]).bool(), 0.2)
    assert boosted.tolist() == near([1, -1.6, 0.6, 0])
    assert boosted.softmax(-1).tolist() == near([0.4734, 0.0352, 0.3173, 0.1741])


def test_opera_column_products():
    columns = torch.zeros(0)
    for row in ([0.1], [0.06, 0.04], [0.05, 0.01, 0.04]):
        columns = extend_columns(columns, torch.tensor(row), 50)
    assert columns.exp().tolist() == near([37.5, 1, 2])
    phi, anchor = over_trust(columns)
    assert (float(phi), int(anchor)) == (pytest.approx(3.75e-6, rel=1e-4), 0)


@given(logit_lists, st.floats(0, 1e4))
def test_a_penalty_on_every_candidate_changes_nothing_however_large(logits, log_product):
    logits[0] = OUT
    phi, _ = over_trust(torch.full((5, 1), log_product))
    assert penalise(logits, phi).tolist() == near(logits.log_softmax(-1).tolist())
