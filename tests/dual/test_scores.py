"""`wrap` on tiny random dual encoders, against a plain statement of the method in float64."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import open_clip
import pytest
import tiny
import torch
from reference import merged_read
from torch.nn.functional import linear, normalize

from medvcd_adapters.clip import OpenClipAdapter
from medvcd_sdk import MedVCD, Method, wrap
from medvcd_sdk.errors import InputError, NumericalError, OptionError, PluginError, UnsupportedError
from medvcd_sdk.plugin.method import Need, Step
from medvcd_sdk.testing import check_adapter
from medvcd_sdk.testing.probes import leaving_no_trace

OFF = {"alpha": 0, "beta": 0, "keep_ratio": 1}
TEXT = {"context_length": 8, "vocab_size": 32, "width": 16, "heads": 1, "layers": 1}
VIT = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2}


def inputs_for(vlm):
    pixels = vlm.prompter.pixels([tiny.picture(seed) for seed in range(3)])
    return {"pixel_values": pixels, **vlm.prompter.tokens(["ct", "an mri scan", "x ray", "none"])}


def small(**vision):
    model = tiny.lively(open_clip.CLIP(8, VIT | vision, TEXT))
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, 3, 32, 32, generator=generator)
    return model, pixels, torch.randint(32, (3, 8), generator=generator)


def trunk(**settings):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    name = "vit_base_patch16_224"
    return {"timm_model_name": name, "timm_pool": "", "timm_model_kwargs": sizes | settings}


def parts_of(model):
    """A tower's embedding; each layer's norm, projections, heads, output and MLP; and its head."""
    if hasattr(model, "vision_model"):
        tower = model.vision_model
        layers = [
            (
                each.layer_norm1,
                lambda x, a=each.self_attn: torch.cat([a.q_proj(x), a.k_proj(x), a.v_proj(x)], -1),
                each.self_attn.num_heads,
                each.self_attn.out_proj,
                torch.nn.Sequential(each.layer_norm2, each.mlp),
            )
            for each in tower.encoder.layers
        ]
        head = torch.nn.Sequential(tower.post_layernorm, model.visual_projection)
        return lambda pixels: tower.pre_layrnorm(tower.embeddings(pixels)), layers, head
    if tower := getattr(model.visual, "trunk", None):
        layers = [
            (
                b.norm1,
                b.attn.qkv,
                b.attn.num_heads,
                b.attn.proj,
                torch.nn.Sequential(b.norm2, b.mlp),
            )
            for b in tower.blocks
        ]
        head = torch.nn.Sequential(tower.norm, model.visual.head)
        return lambda pixels: tower._pos_embed(tower.patch_embed(pixels)), layers, head
    tower = model.visual
    layers = [
        (
            each.ln_1,
            partial(linear, weight=each.attn.in_proj_weight, bias=each.attn.in_proj_bias),
            each.attn.num_heads,
            each.attn.out_proj,
            torch.nn.Sequential(each.ln_2, each.mlp),
        )
        for each in tower.transformer.resblocks
    ]
    return tower._embeds, layers, lambda state: tower.ln_post(state) @ tower.proj


def steered_read(method, queries, keys, values, patches):
    """What the class token, at index 0, reads in one head."""
    n, weights = len(keys), (queries @ keys.T).softmax(-1)
    saliency = weights[:, patches].sum(1).softmax(0)  # Eq. 5
    scores = weights[0] ** 2 + method.saliency_weight * saliency  # Eq. 4
    keep = math.ceil(Fraction(str(method.keep_ratio)) * n)
    pruned = sorted(range(1, n), key=lambda i: scores[i])[: n - keep]
    sinks = weights.sum(0).softmax(0)
    return merged_read(method, queries[0], keys, values, scores, sinks, pruned)


@torch.no_grad()
def reference(model, method, pixels, texts, registers=0):
    """One image, one head at a time, with the contrast as a second pass."""
    embed, layers, head = parts_of(model)
    states = embed(pixels[None])[0]
    patches = list(range(1 + registers, len(states)))
    order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(method.seed))
    count = math.ceil(Fraction(str(method.mask_ratio)) * len(patches))
    hidden = {i for i, rank in zip(patches, order, strict=True) if rank < count}
    seen = [i for i in range(len(states)) if i not in hidden]

    def through(layer, states, read):
        norm, project, heads, out, mlp = layer
        q, k, v = project(norm(states)).view(len(states), 3, heads, -1).unbind(1)
        reads = [read(q[:, h] / q.shape[-1] ** 0.5, k[:, h], v[:, h]) for h in range(heads)]
        states = states + out(torch.cat(reads, -1))
        return states + mlp(states)

    def plainly(q, k, v):
        return (q @ k.T).softmax(-1) @ v

    def steering(q, k, v):
        return torch.cat([steered_read(method, q, k, v, patches)[None], plainly(q, k, v)[1:]])

    history = [states]
    for layer in layers:
        history.append(through(layer, history[-1], steering))
    row = states[seen].mean(0) if method.stop_layer == 0 else states[0]
    for layer, entering in zip(layers[: method.stop_layer], history, strict=False):
        row = through(layer, torch.cat([row[None], entering[seen[1:]]]), plainly)[0]
    own, contrast = (
        model.logit_scale.exp() * normalize(texts, dim=1) @ normalize(head(state), dim=0)
        for state in (history[-1][0], row)
    )
    return (1 + method.alpha) * own - method.alpha * contrast  # Eq. 6


def test_the_fused_pass_agrees_with_the_plain_statement(vlm, method):
    model, inputs = copy.deepcopy(vlm.model).double(), inputs_for(vlm)
    found = wrap(model, method).score(**inputs).logits
    pixels = inputs.pop("pixel_values").double()
    if hasattr(model, "encode_text"):
        texts = model.encode_text(inputs["input_ids"])
    else:
        texts = model.get_text_features(**inputs).pooler_output
    expected = torch.stack([reference(model, method, each, texts) for each in pixels])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_register_tokens_are_not_patches():
    model, pixels, ids = small(**trunk(reg_tokens=2))
    found = wrap(model.double()).score(pixels, ids).logits[0]
    expected = reference(model, MedVCD(), pixels[0].double(), model.encode_text(ids), registers=2)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_plain_is_the_bare_model_and_each_part_changes_the_scores(vlm):
    model, inputs = vlm.model, inputs_for(vlm)
    if hasattr(model, "get_logits"):
        bare = model.get_logits(*inputs.values())[0]
    else:
        bare = model(**inputs).logits_per_image
    for wrapped in (wrap(model, "plain"), wrap(model, **OFF)):
        torch.testing.assert_close(wrapped.score(**inputs).logits, bare)
    for part in ({"alpha": 0.3}, {"beta": 0.5}, {"keep_ratio": 0.5, "clusters": 2}):
        changed = wrap(model, **OFF | part).score(**inputs).logits
        assert (changed - bare).abs().max() > 1e-3, part


def test_a_batch_equals_its_solo_runs_in_one_pass_and_leaves_nothing(vlm):
    wrapped, inputs = wrap(vlm.model), inputs_for(vlm)
    pixels, passes = inputs.pop("pixel_values"), []
    hook = wrapped.adapter.layers[0].register_forward_hook(lambda *_: passes.append(1))
    with hook, leaving_no_trace(vlm.model):
        together = wrapped.score(pixels, **inputs).logits
        assert len(passes) == 1
        with pytest.raises((RuntimeError, ValueError, AssertionError)):
            wrapped.score(pixels[..., :16], **inputs)
        with ThreadPoolExecutor(3) as pool:
            alone = list(pool.map(lambda each: wrapped.score(each[None], **inputs).logits, pixels))
    torch.testing.assert_close(together, torch.cat(alone), rtol=0, atol=1e-4)
    assert "class token in 3 attention layers" in wrapped.describe()
    assert "VATS, SAC, contrast" in wrapped.describe()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_adapters_conform(vlm, dtype):
    check_adapter(copy.deepcopy(vlm.model).to(dtype), inputs_for(vlm))


class NoRegisters(OpenClipAdapter):
    registers = 0


class Unscaled(OpenClipAdapter):
    def tap(self, module, attend):
        super().tap(module, lambda *states, **_: attend(*states, scaling=1.0))


@pytest.mark.parametrize(
    ("faulty", "failure"),
    [(NoRegisters, r"carry the image, at positions \[1, 2\]"), (Unscaled, "does not reproduce")],
)
def test_the_check_catches_a_faulty_adapter(faulty, failure):
    model, pixels, ids = small(**trunk(reg_tokens=2))
    inputs = {"pixel_values": pixels, "input_ids": ids}
    check_adapter(model, inputs)
    with pytest.raises(PluginError, match=failure):
        check_adapter(model, inputs, faulty)


def test_half_precision_scores_in_float32(vlm):
    inputs = inputs_for(vlm)
    exact = wrap(vlm.model).score(**inputs).logits
    rounded = wrap(copy.deepcopy(vlm.model).bfloat16()).score(**inputs).logits
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.5)


def test_a_model_in_training_mode_is_scored_without_dropout_and_stays_so():
    model, pixels, ids = small(patch_dropout=0.5)
    expected = wrap(model).score(pixels, ids).logits
    assert torch.equal(wrap(model.train()).score(pixels, ids).logits, expected)
    assert all(module.training for module in model.modules())


def test_the_cutoff_keeps_an_implausible_candidate_from_winning():
    step = Step(torch.tensor(0), torch.tensor([[5.0, 0]]), torch.tensor([[5.0, -99]]), None)
    model = small()[0]
    assert wrap(model).decide(step).best.tolist() == [0]
    assert wrap(model, plausibility=0).decide(step).best.tolist() == [1]


@pytest.mark.parametrize(
    ("vision", "reason"),
    [
        ({"layers": [1, 1, 1, 1], "width": 4}, "ModifiedResNet"),
        ({"timm_model_name": "test_resnet", "timm_pool": "avg"}, "ResNet"),
        ({"pool_type": "avg"}, "without a class token"),
        (trunk() | {"timm_pool": "avg"}, "without a class token"),
        ({"scaled_cosine_attn": True}, "dot product"),
    ],
)
def test_towers_without_a_class_token_to_steer_are_refused(vision, reason):
    model, pixels, ids = small(**vision)
    with pytest.raises(UnsupportedError, match=reason):
        wrap(model)
    plain = wrap(model, "plain").score(pixels, ids).logits
    torch.testing.assert_close(plain, model.get_logits(pixels, ids)[0])


@pytest.mark.parametrize("need", [Need.LOGITS, Need.BRANCH, Need.EARLY_LOGITS, Need.REWIND])
def test_methods_that_need_a_decoder_are_refused(need):
    @dataclass(frozen=True)
    class Other(Method):
        name = "other"
        needs = frozenset({need})

    with pytest.raises(UnsupportedError, match=f"other needs {need.value}.*no decoder"):
        wrap(small()[0], Other())


def test_misuse_is_named():
    model, pixels, ids = small()
    with pytest.raises(UnsupportedError, match="writes no text"):
        wrap(model).generate(input_ids=ids)
    with pytest.raises(OptionError, match="compile"):
        wrap(model, compile=True)
    with pytest.raises(OptionError, match="past the 2 layers"):
        wrap(model, stop_layer=3)
    with pytest.raises(InputError, match="pixel_values"):
        wrap(model).score(ids, pixels)
    with pytest.raises(NumericalError):
        wrap(model).score(pixels * torch.nan, ids)


def test_a_tower_whose_attention_was_replaced_is_refused():
    model, pixels, ids = small()
    model.visual.transformer.resblocks[0].attn.forward = lambda x, **_: x
    with pytest.raises(UnsupportedError, match="without its usual attention"):
        wrap(model).score(pixels, ids)
