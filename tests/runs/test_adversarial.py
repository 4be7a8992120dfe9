import numpy as np
import pytest
import tiny
from dual.conftest import write_transformers
from dual.test_siglip import write as write_siglip
from PIL import Image

import medvcd_sdk
from medvcd_sdk import Question
from medvcd_sdk.evaluation.runs.adversarial import Attack, Noise, Target, _FirstToken


def change(before, after):
    return np.asarray(after, int) - np.asarray(before, int)


def test_noise_is_seeded_grey_and_of_the_stated_size():
    grey = Image.new("RGB", (90, 60), (128, 128, 128))
    [first], [again], [other] = (Noise(sigma=10).apply([grey], seed) for seed in (0, 0, 1))
    assert first == again != other
    assert change(grey, first).std() == pytest.approx(10, rel=0.05)
    assert (np.asarray(first)[..., 0] == np.asarray(first)[..., 2]).all()


@pytest.mark.parametrize("tiles", [False, True])
def test_the_attack_follows_the_gradient_through_the_processor(checkpoint, tiles):
    vlm = medvcd_sdk.load(checkpoint, "plain", processor_kwargs={"do_image_splitting": tiles})
    image, question = tiny.picture(size=(300, 170)), "Is it so?"

    def yes(shown):
        return vlm.ask(shown, question, choices=["yes", "no"]).choices["yes"]

    attacked = {
        right: Attack(epsilon=4, steps=3).against(
            Target(vlm, Question(image, question, ["yes", "no"]), [right]), [image], seed=0
        )[0]
        for right in ("yes", "no")
    }
    noisy = [yes(Noise(sigma=4).apply([image], seed)[0]) for seed in range(5)]
    assert yes(attacked["yes"]) < min(noisy) and max(noisy) < yes(attacked["no"])
    assert abs(change(image, attacked["yes"])).max() == 4
    assert all(parameter.grad is None for parameter in vlm.model.parameters())


def test_the_attack_aims_past_the_words_that_lead_up_to_a_choice(checkpoint, monkeypatch):
    vlm, images = medvcd_sdk.load(checkpoint, "plain"), [tiny.picture()]
    target = Target(vlm, Question(None, "Which?", ["CT", "MRI"]), ["CT"])
    bare = _FirstToken(target, images).encode(images)["input_ids"][0].tolist()
    said = medvcd_sdk.Answer("", "plain", "end", token_ids=vlm.text.ids(" Answer: B"))
    monkeypatch.setattr(vlm, "ask_batch", lambda *_, **__: [said])
    led = _FirstToken(target, images).encode(images)
    assert led["input_ids"][0].tolist() == [*bare, *vlm.text.ids(" Answer:")]
    assert led["attention_mask"].shape == led["input_ids"].shape


def test_in_a_run_every_method_sees_the_same_attacked_image(run, data):
    result = run(
        datasets={"data": data, "limit": 4},
        methods="plain, medvcd(alpha=0, beta=0, keep_ratio=1)",
        conditions="clean, attack(steps=2)",
    )
    assert not any(record.error for record in result.records)
    found = {(r.family, r.condition[:5], r.id): r.choices for r in result.records}
    for item, right in (("0", "yes"), ("1", "no"), ("2", "B")):
        assert found["plain", "attac", item] == pytest.approx(found["medvcd", "attac", item])
        assert found["plain", "attac", item][right] < found["plain", "clean", item][right]


def test_a_dual_encoder_is_given_the_options_words_and_can_be_attacked(run, tmp_path):
    clip = write_transformers(tmp_path / "clip")
    dataset = {"data": tmp_path / "set.csv", "limit": 4}
    result = run(models=clip, datasets=dataset, conditions="clean, attack(steps=2)")
    found = {(r.condition[:5], r.id): r for r in result.records if r.method == "plain"}
    answer = medvcd_sdk.load(clip, "plain").ask(
        tmp_path / "patient0.png", "Which modality?", choices=["CT", "MRI", "X-ray"]
    )
    assert found["clean", "2"].reply == answer.text
    assert found["clean", "2"].choices["B"] == pytest.approx(answer.choices["MRI"])
    assert found["attac", "2"].choices["B"] < found["clean", "2"].choices["B"]
    assert "writes no text" in found["clean", "3"].error == found["attac", "3"].error


def test_a_dual_encoder_of_any_aspect_can_be_attacked(run, tmp_path):
    (folder := tmp_path / "naflex").mkdir()
    write_siglip(folder, "naflex")
    dataset = {"data": tmp_path / "set.csv", "limit": 1}
    settings = {"methods": "plain", "conditions": "clean, attack(steps=2)"}
    attacked, clean = run(models=folder, datasets=dataset, **settings).records
    assert attacked.choices["yes"] < clean.choices["yes"]
