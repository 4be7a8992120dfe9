"""Many reports at once, with the tiny random model or with none."""

import shutil
from dataclasses import replace

import pytest
import tiny
from calibration.test_witnesses import write_vit

from medvcd_sdk import Verification, load_verifier
from medvcd_sdk.errors import InputError, OptionError, UnsupportedError
from medvcd_sdk.evaluation.calibrating.cases import Case, Cases
from medvcd_sdk.evaluation.calibrating.learning import common_findings


def test_a_batch_equals_its_solo_runs_and_a_bad_pair_fails_alone(site):
    vlm, passes, done = site.load(), [], []
    hook = vlm.model.model.vision_model.register_forward_hook(lambda *_: passes.append(1))
    good = [(site.scan(effusion=True, seed=1000), "Cardiomegaly."), (site.scan(seed=1001), "Fine.")]
    first, second = vlm.verify_batch(good, on_progress=done.append)
    hook.remove()
    assert (len(passes), done) == (1, [2])
    assert list(first.omitted) == ["pleural effusion"] and first.claims[0].doubtful
    assert first.expected_errors > 1.5 > 0.5 > second.expected_errors
    assert first.claims[0].support == pytest.approx(vlm.verify(*good[0])[0].support, abs=1e-3)
    assert Verification.from_json(first.to_json()) == first and "effusion" not in repr(first)

    foreign, unlike = (good[0][0], "未见胸腔积液。"), (tiny.picture(), "Effusion.")
    found = vlm.verify_batch([("absent.png", "Effusion."), foreign, unlike, good[0]])
    assert found[0].error.startswith("StorageError") and "English" in found[1].error
    assert found[2].findings is None and found[2].claims == vlm.verify(*unlike)
    assert found[3].omitted.keys() == first.omitted.keys()
    with pytest.raises(UnsupportedError):
        vlm.verify_batch([foreign], on_error="raise")
    with pytest.raises(InputError, match="tuple"):
        vlm.verify_batch(good[0])


def test_an_encoder_alone_needs_no_model_and_must_be_the_same_one(site, tmp_path):
    with pytest.raises(OptionError, match="'features' needs the model"):
        load_verifier(site.made.path)
    write_vit(encoder := tmp_path / "encoder")
    shutil.copytree(site.folder / "site.calibration.features", tmp_path / "a.features")
    made = site.calibrate(tmp_path / "a", witnesses=[encoder], own_features=False)
    pair = site.scan(heart=True, seed=1000), "Cardiomegaly."
    alone = load_verifier(made.path)
    assert alone.verify(*pair) == site.load(calibration=made.path).verify(*pair)
    assert alone.verify(*pair)[0].calibrated
    assert not alone.verify([pair[0]] * 2, pair[1])[0].is_scored
    write_vit(encoder)
    with pytest.raises(OptionError, match="sees images differently"):
        load_verifier(made.path)


def test_a_finding_that_nobody_marked_absent_is_not_common():
    def cases(count):
        truths = [{"edema": 1.0, "mass": 1.0}, {"edema": 0.0, "mass": float("nan")}]
        blank = Case(b"", "", {})
        return [replace(blank, truth=truths[n % 2], patient=str(n)) for n in range(count)]

    assert common_findings(Cases(cases(40), cases(16), []))[0] == ["edema"]
