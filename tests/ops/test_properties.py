import math

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.activations import GELUTanh

from medvcd_sdk.engine import activations, kernels, sums
from medvcd_sdk.engine.static import reassign
from medvcd_sdk.ops.calibration import calibrate, sink_weights
from medvcd_sdk.ops.clustering import densities, density_peaks, merge_shares
from medvcd_sdk.ops.contrast import contrast, plausible, random_subset
from medvcd_sdk.ops.selection import least_salient, share_of, vats_scores, visual_saliency

seeds = st.integers(0, 2**31)
percents = st.integers(1, 100)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def partition(labels):
    return {frozenset(i for i, x in enumerate(labels) if x == label) for label in labels}


def test_the_worked_example_of_dpc_knn():
    points, valid = torch.tensor([[0, 0.1, 0.3, 2, 2.2, 2.7]]).T, torch.ones(6, dtype=torch.bool)
    density = [0.9672, 0.9835, 0.9576, 0.8381, 0.9079, 0.7814]
    assert densities(points[None], valid[None], 3)[0].exp().tolist() == pytest.approx(
        density, abs=1e-4
    )
    assert density_peaks(points, valid, 2, 3).int().argmax(0).tolist() == [0, 0, 0, 1, 1, 1]


@given(seeds, st.integers(1, 150), st.integers(0, 5), st.integers(1, 9))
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
    weights = calibrate(logits + offset, sinks, beta, on_logits=False).softmax(-1)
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


@given(seeds, st.integers(1, 9), st.integers(1, 12), st.booleans())
def test_every_form_of_the_product_is_linear(seed, rows, outputs, has_bias):
    layer, x = torch.nn.Linear(5, outputs, bias=has_bias).double(), normal(seed, rows, 2, 5)
    for product in (kernels.weights_first, kernels.in_parts):
        torch.testing.assert_close(product(x, layer.weight, layer.bias), layer(x))
    torch.testing.assert_close(sums.compilable_product(layer, x, small_batch=True), layer(x))
    many = normal(seed + 1, rows, outputs, 5).mT
    torch.testing.assert_close(sums.compilable_bmm(x, many), x @ many)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
@given(seeds, st.integers(1, 200), st.integers(1, 2), st.booleans())
def test_onednns_product_is_linear_for_any_rows_and_strides(seed, rows, stride, has_bias):
    x, weight, bias = (
        normal(seed + n, *shape).float()[..., ::stride]
        for n, shape in enumerate([(3, rows, 10), (12 // stride, 10), (12,)])
    )
    bias = bias if has_bias else None
    expected = torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(kernels.by_onednn(x, weight, bias), expected)


@given(seeds, st.integers(1, 8), st.integers(0, 12))
def test_the_smallest_values_by_passes_keep_ties_and_infinities(seed, k, more):
    x = normal(seed, 3, k + more).mul(2).round()
    x = x.where(x < 2, torch.inf)
    values, indices = sums.compilable_topk(x, k, -1, False)
    assert torch.equal(values, x.topk(k, largest=False).values)
    assert torch.equal(values, x.gather(-1, indices))


@given(seeds, st.sampled_from([0.1, 3, 1e4, 1e30]))
def test_the_quick_gelu_is_the_tanh_form_and_leaves_no_trace(seed, scale):
    x, module = (normal(seed, 50) * scale).float(), GELUTanh()
    with activations.quick_activations(module):
        found = module(x)
    assert torch.equal(found, activations.gelu_by_sigmoid(x))
    assert "forward" not in vars(module)
    torch.testing.assert_close(found, module(x.double()).float(), atol=1e-7, rtol=1e-6)
