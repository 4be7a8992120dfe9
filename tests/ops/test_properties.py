import math

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.ops.calibration import calibration, sink_weights
from medvcd_sdk.ops.clustering import densities, density_peaks, merge_shares, squared_norms
from medvcd_sdk.ops.contrast import contrast, plausible, random_subset
from medvcd_sdk.ops.selection import least_salient, share_of, vats_scores, visual_saliency
from medvcd_sdk.speed.layers import product
from medvcd_sdk.speed.static import reassign
from medvcd_sdk.speed.sums import compilable_product

seeds = st.integers(0, 2**31)
percents = st.integers(1, 100)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def partition(labels):
    return {frozenset(i for i, x in enumerate(labels) if x == label) for label in labels}


def test_the_worked_example_of_dpc_knn():
    points, valid = torch.tensor([[0, 0.1, 0.3, 2, 2.2, 2.7]]).T, torch.ones(6, dtype=torch.bool)
    density = [0.9672, 0.9835, 0.9576, 0.8381, 0.9079, 0.7814]
    assert densities(points[None], squared_norms(points, valid)[None], 3)[
        0
    ].exp().tolist() == pytest.approx(density, abs=1e-4)
    assert density_peaks(points, valid, 2, 3).int().argmax(0).tolist() == [0, 0, 0, 1, 1, 1]


@given(seeds, st.integers(1, 300), st.integers(0, 5), st.integers(1, 9))
def test_clusters_match_the_plain_algorithm_whatever_the_padding(seed, count, padding, clusters):
    points = normal(seed, count + padding, 6)
    members = density_peaks(points, torch.arange(count + padding) < count, clusters)
    assert members.sum(0).tolist() == [1] * count + [0] * padding
    expected = partition(reference.dpc_knn(points[:count], clusters))
    assert partition(members.int().argmax(0)[:count].tolist()) == expected
    shares = merge_shares(members, torch.zeros(count + padding, dtype=torch.float64))
    torch.testing.assert_close(shares.sum(1), members.any(1).double())


@given(st.integers(0, 10**6), percents)
def test_a_share_is_the_exact_ceiling(count, percent):
    assert share_of(torch.tensor(count), percent / 100) == -(-count * percent // 100)


@given(seeds, st.integers(1, 60), st.integers(0, 9), percents)
def test_pruning_takes_the_lowest_scores_and_spares_the_newest(seed, count, padding, percent):
    places = torch.arange(padding + count)
    visible, newest = (places >= padding).view(1, 1, -1), places == places[-1]
    weights = normal(seed, 1, 2, 3, len(places)).softmax(-1)
    saliency = visual_saliency(normal(seed + 1, 1, 2, len(places)), visible)
    torch.testing.assert_close(saliency[..., padding:].sum(-1), torch.ones(1, 2).double())
    scores = vats_scores(weights, saliency, 0.1)
    index, valid = least_salient(scores, visible, newest, percent / 100)
    for head in range(2):
        ranked = sorted(places[padding:-1].tolist(), key=lambda i: scores[0, head, i])
        assert index[0, head][valid[0, 0]].tolist() == ranked[: count + -count * percent // 100]


@given(seeds, st.floats(0.01, 2), st.floats(-30, 30))
def test_sac_takes_attention_from_the_sink_whatever_the_offset(seed, beta, offset):
    logits, received = normal(seed, 12), normal(seed + 1, 12).abs() * 5
    sinks = sink_weights(received, torch.zeros(12))
    weights = (logits + offset + calibration(sinks, beta).log()).softmax(-1)
    scaled = logits.softmax(-1) * (1 + beta - beta * sinks)
    torch.testing.assert_close(weights, scaled / scaled.sum())
    assert weights[received.argmax()] < logits.softmax(-1)[received.argmax()]


@given(seeds, st.floats(0, 3), st.floats(0.001, 1))
def test_contrast_and_cutoff(seed, alpha, plausibility):
    logits, distorted = normal(seed, 2, 20) * 3
    expected = (1 + alpha) * logits - alpha * distorted
    logits[0] = distorted[0] = expected[0] = -math.inf
    torch.testing.assert_close(contrast(logits, distorted, alpha), expected)
    probabilities = logits.softmax(-1)
    kept = probabilities >= plausibility * probabilities.max()
    assert torch.equal(plausible(logits, plausibility), kept)


@given(seeds, st.integers(0, 40), st.integers(0, 9), percents)
def test_the_mask_ignores_a_rows_place_and_padding(seed, count, padding, percent):
    row = torch.arange(count + padding) >= padding
    alone = random_subset(torch.ones(1, count, dtype=torch.bool), percent / 100, seed)[0]
    together = random_subset(torch.stack([~row, row]), percent / 100, seed)[1]
    assert together.tolist() == [False] * padding + alone.tolist()
    assert alone.sum() == -(-count * percent // 100)


@given(st.lists(st.lists(st.integers(0, 2), min_size=6, max_size=6), max_size=8))
def test_beams_are_found_where_reassign_puts_them(rounds):
    places, memory, expected = list(range(6)), [(n,) for n in range(6)], [(n,) for n in range(6)]
    for picks in rounds:
        parents = [pick + 3 * (row // 3) for row, pick in enumerate(picks)]
        places, copies = reassign(places, parents)
        for to, source in copies:
            memory[to] = memory[source]
        for row, place in enumerate(places):
            memory[place] += (row,)
        expected = [(*expected[parent], row) for row, parent in enumerate(parents)]
        assert [memory[place] for place in places] == expected
        assert [place // 3 for place in places] == [0, 0, 0, 1, 1, 1]


@given(seeds, st.integers(1, 70), st.integers(1, 12), st.booleans(), st.booleans())
def test_every_form_of_the_product_is_linear(seed, rows, outputs, has_bias, narrow):
    dtype = torch.bfloat16 if narrow else torch.float32
    layer, x = (
        torch.nn.Linear(5, outputs, has_bias, dtype=dtype),
        normal(seed, rows, 2, 5).to(dtype),
    )
    layer.weight.data = normal(seed + 1, outputs, 5).to(dtype)
    with torch.no_grad():
        for found in (product(layer, x), compilable_product(layer, x, rows=1)):
            torch.testing.assert_close(found, layer(x), atol=0.07 if narrow else 1e-5, rtol=0)
