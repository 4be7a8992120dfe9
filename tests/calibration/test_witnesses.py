"""The built-in witnesses on tiny random models, and the conformance check."""

import numpy as np
import pytest
import timm
import tiny
from dual.conftest import write_own_vit, write_transformers
from transformers import BitImageProcessor, ViTConfig, ViTModel

from medvcd_sdk import Witness, wrap
from medvcd_sdk.checking.calibrated import make_witness
from medvcd_sdk.errors import InputError, PluginError, UnsupportedError
from medvcd_sdk.plugin.witness import Sample
from medvcd_sdk.testing import check_witness
from medvcd_sdk.testing.catalogue import tiny_model


def write_timm(folder):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)


def write_vit(folder):
    ViTModel(ViTConfig(**tiny.VISION)).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(folder)


@pytest.mark.parametrize("name", ["features", "answers"])
def test_the_model_is_a_witness(site, name):
    check_witness(make_witness(name, site.vlm))


@pytest.mark.parametrize("write", [write_timm, write_vit, write_own_vit, write_transformers])
def test_an_encoder_sees_the_whole_of_an_oblong_image(site, tmp_path, write):
    write(tmp_path)
    check_witness(witness := make_witness(tmp_path, site.vlm))
    plain, marked = (tiny.picture(0, (96, 32)) for _ in range(2))
    marked.paste("white", (0, 0, 4, 32))
    rows = witness.measure([Sample(plain), Sample(marked)], [])
    assert witness.needs_probe and not np.allclose(*rows, atol=1e-3)


@pytest.mark.parametrize("write", [write_own_vit, write_transformers])
def test_a_dual_encoder_is_asked_in_words(site, tmp_path, write):
    write(tmp_path)
    check_witness(witness := make_witness(f"words:{tmp_path}", site.vlm))
    assert not witness.needs_probe


def test_a_table_abstains_where_it_has_no_score_and_follows_its_file(site, tmp_path):
    (path := tmp_path / "scores.csv").write_text("image;Effusion\na.png;0,5\nb.png;20%\n")
    witness, findings = make_witness(path, site.vlm), ["pleural effusion", "edema"]
    samples = [Sample(tiny.picture(), name) for name in ("a.png", "b.png", "c.png")]
    check_witness(witness, samples, findings)
    np.testing.assert_array_equal(
        witness.measure(samples, findings).T, [[0.5, 0.2, np.nan], [np.nan] * 3]
    )
    path.write_text("image,Effusion\nb.png,NA\nc.png,0.9\n")
    np.testing.assert_array_equal(witness.measure(samples, findings)[1:, 0], [np.nan, 0.9])
    for text, cause in (("c.png,high", "not a number"), ("x/c.png,1\ny/c.png,0", "one row")):
        (other := tmp_path / "other.csv").write_text(f"image,Effusion\n{text}\n")
        with pytest.raises(InputError, match=cause):
            make_witness(other, site.vlm)


def test_the_example_plugin_conforms(site):
    pytest.importorskip(
        "medvcd_example_witness", reason="needs `pip install plugins/example-witness`"
    )
    check_witness(make_witness("brightness", site.vlm))


@pytest.mark.parametrize(
    "family", ["llava", "llava_next", "idefics3", "qwen2_vl", "gemma3", "internvl"]
)
def test_visual_states_are_the_decoders_inputs(family):
    model, inputs = tiny_model(family)
    wrapped = wrap(model, "plain")
    (states,) = wrapped.visual_states(**inputs)
    first = model(**inputs, output_hidden_states=True).hidden_states[0]
    np.testing.assert_allclose(
        states, first[wrapped.adapter.visual_tokens(inputs)].detach(), atol=1e-5
    )


def test_cross_attention_gives_no_visual_states():
    model, inputs = tiny_model("mllama")
    with pytest.raises(UnsupportedError, match="cross-attention"):
        wrap(model, "plain").visual_states(**inputs)


def corners(samples):
    return np.array([each.image.getpixel((40, 100)) for each in samples], float)


@pytest.mark.parametrize(
    ("measure", "score", "failure"),
    [
        (lambda samples: corners(samples)[:1], None, "a row for each image"),
        (lambda samples: corners(samples) - corners(samples).mean(0), None, "on its batch"),
        (lambda samples: np.ones((len(samples), 2)), None, "alike"),
        (lambda samples: corners(samples) * np.nan, None, "abstains on every image"),
        (corners, lambda rows: rows, r"\(images, findings\)"),
        (corners, lambda rows: rows[:, :2] - rows.mean(), "on the other images"),
    ],
)
def test_a_faulty_witness_is_caught(measure, score, failure):
    members = {"name": "faulty", "measure": lambda self, samples, findings: measure(samples)}
    members |= {"score": lambda self, rows, findings: score(rows)} if score else {}
    with pytest.raises(PluginError, match=failure):
        check_witness(type("Faulty", (Witness,), members)("", None))
