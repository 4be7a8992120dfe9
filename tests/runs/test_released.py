"""What the first two releases stored opens, and goes on only where it stays one kind of answer.

Each release wrote its folder in `released/` on the tiny SmolVLM: it tuned on `dev.csv`, then ran
`METHODS` on `set.csv`. `defaults.json` lists its methods' defaults.
"""

import json
import shutil
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tiny
from PIL import Image
from pydicom import examples
from typer.testing import CliRunner

from medvcd_sdk import MedVCD, load, wrap
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation import Experiment, read_run, score, tune
from medvcd_sdk.evaluation.runs import runner, starting
from medvcd_sdk.evaluation.runs.config import Dataset
from medvcd_sdk.evaluation.runs.defaults import RecordedMethods, settings_of
from medvcd_sdk.evaluation.runs.earlier import _pixels
from medvcd_sdk.evaluation.runs.editions import Pixels
from medvcd_sdk.evaluation.runs.folder import UnfinishedError
from medvcd_sdk.evaluation.runs.selection import select
from medvcd_sdk.evaluation.runs.weights import sampled_digest
from medvcd_sdk.evaluation.runs.writing import as_recorded
from medvcd_sdk.plugin.registry import make_method, registry
from medvcd_sdk.vlm.tuned import ShareThreshold, Tuned

RELEASED = Path(__file__).with_name("released")
METHODS = {
    "first": "plain, medvcd, medvcd(alpha=0.1), tuned.json",
    "second": "plain, medvcd, medvcd(alpha=0.3), tuned.json, medvcd-grounded",
}
CLOSED, OPEN, DICOM, NIFTI = "01", "23", "4", "5"  # The items' ids.
each_release = pytest.mark.parametrize("release", METHODS)


@pytest.fixture
def begun(checkpoint, data, tmp_path, monkeypatch):
    """Lays out a release's work, less the answers that are `lacking`."""

    def lay_out(release, lacking=lambda line: False):
        monkeypatch.chdir(shutil.copytree(RELEASED / release, tmp_path, dirs_exist_ok=True))
        shutil.copy(RELEASED / "dev.csv", tmp_path)
        shutil.copy(examples.get_path("ct"), "ct.dcm")
        voxels = np.arange(800, dtype="int16").reshape(20, 20, 2)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "head.nii")
        for number in range(3):
            tiny.picture(number).save(f"{number}.png")
        # The bytes of weights and images vary with the libraries, so they are taken anew.
        for folder, name in (("run", "set"), ("tuned.run", "dev")):
            manifest = json.loads((path := Path(folder, "manifest.json")).read_text())
            manifest["settings"]["models"]["tiny"]["checkpoint"] = sampled_digest(checkpoint)
            images = select(Dataset(data=f"{name}.csv")).images_digest()
            manifest["settings"]["datasets"][name]["images_sha256"] = images
            path.write_text(json.dumps(manifest))
        lines = (path := Path("run/answers-0-of-1.jsonl")).read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if not lacking(json.loads(line))))
        return read_run("run")

    return lay_out


def said(run):
    return {record.key: (record.reply, record.abstained) for record in run.records}


@each_release
def test_a_run_opens_and_scores_whole(release):
    folder = RELEASED / release / "run"
    run, scores = read_run(folder), score(folder)
    lines = map(json.loads, (folder / "answers-0-of-1.jsonl").read_text().splitlines())
    records = {(each.method, each.id): as_recorded(asdict(each)) for each in run.records}
    for line in lines:
        assert line.items() <= (records[line["method"], line["id"]] | {"format": 1}).items()
    assert not run.missing and len(scores.records) == run.manifest["expected_answers"]
    assert not scores.notes


def test_a_folder_of_format_1_gives_the_figures_that_it_gave():
    arms = score(Path(__file__).with_name("format1")).to_json()["arms"]
    found = [(arm["method"], arm["closed"]["n"], arm["closed"]["auroc"]) for arm in arms]
    assert found == [("plain", 3, 1), ("vcd", 3, 0)]


@each_release
def test_a_finished_run_stays_finished_and_its_release_still_reads_it(
    begun, run, release, monkeypatch
):
    old = begun(release)
    monkeypatch.setattr(runner, "load", lambda **_: pytest.fail("the model was loaded"))
    now = run(methods=METHODS[release])
    assert (now.records, now.missing) == (old.records, 0)
    assert (now.manifest["format"], now.manifest["settings"]) == (1, old.manifest["settings"])


@each_release
def test_the_same_command_resumes_to_that_releases_answers(begun, run, release):
    whole = begun(release)
    ids = OPEN if release == "first" else CLOSED + OPEN
    begun(release, lambda line: line["id"] in ids[1:] and "grounded" not in line["method"])
    resumed = run(methods=METHODS[release])
    assert said(resumed) == said(whole) and not resumed.missing
    for now, then in zip(resumed.records, whole.records, strict=True):
        # The first release approximated Med-VCD a little differently.
        assert now.confidence == pytest.approx(
            then.confidence, rel=0.05 if release == "first" else 1e-3
        )
    assert resumed.manifest["format"] == 2
    assert resumed.manifest["settings"]["models"]["tiny"]["files_sha256"]
    assert run(methods=METHODS[release]) == resumed


@pytest.mark.parametrize("spec", ["medvcd(alpha=0.3)", MedVCD(), MedVCD(alpha=0.3), MedVCD])
def test_other_ways_to_name_a_method_find_its_arm(begun, run, spec):
    old = begun("first", lambda line: (line["method"], line["id"]) == ("medvcd", "3"))
    del old.manifest["settings"]["methods"]["medvcd(alpha=0.1)"]  # `MedVCD()` could be that too.
    Path("run/manifest.json").write_text(json.dumps(old.manifest))
    resumed = run(methods=[spec])
    assert [each.method for each in resumed.records if each not in old.records] == ["medvcd"]


@each_release
def test_a_run_keeps_every_default_of_its_release_under_any_label(release):
    """If this fails, enter the change in `plugin/tuned_files.py` or in `runs/upgrading.py`."""
    manifest = read_run(RELEASED / release / "run").manifest
    for name, options in json.loads((RELEASED / release / "defaults.json").read_text()).items():
        manifest["settings"]["methods"] = {"ours": {"method": name, "options": options}}
        begun = RecordedMethods.of(manifest)
        assert as_recorded(settings_of(begun.method(name, {}))) == begun.arms["ours"]["options"]


def test_a_run_keeps_a_default_that_changes_later(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = {"ours": "vcd", "named": "vcd(alpha=3)"}
    first = run(methods=methods, datasets={"data": "set.csv", "limit": 1})

    @dataclass(frozen=True, kw_only=True)
    class Later(registry().methods["vcd"]):
        alpha: float = 2.0

    monkeypatch.setitem(registry().methods, "vcd", Later)
    assert run(methods=methods, datasets={"data": "set.csv", "limit": 1}) == first
    with pytest.raises(OptionError, match=r"named.options.alpha was 3, now 1.0"):
        run(methods={"named": "vcd"}, datasets={"data": "set.csv", "limit": 1})


@pytest.mark.parametrize(
    ("release", "method", "item", "cause"),
    [
        ("first", "plain", CLOSED[0], "closed questions"),
        ("first", "plain", DICOM, "DICOM"),
        ("second", "plain", DICOM, "DICOM and NIfTI"),
        ("second", "plain", NIFTI, "DICOM and NIfTI"),
        ("second", "medvcd-grounded", OPEN[0], "medvcd-grounded's claims"),
    ],
)
def test_a_resume_never_mixes_two_kinds_of_answer(begun, run, release, method, item, cause):
    old = begun(release, lambda line: (line["method"], line["id"]) == (method, item))
    with pytest.raises(OptionError, match=f"{cause}.*another --out"):
        run(methods=METHODS[release])
    now = read_run("run")
    assert (now.records, now.missing, now.manifest["format"]) == (old.records, 1, 1)


def test_answers_that_are_all_new_may_follow_a_change(begun, run):
    begun("second", lambda line: line["id"] in DICOM + NIFTI or "grounded" in line["method"])
    assert not run(methods=METHODS["second"]).missing
    assert len(run(methods="vcd").records) == 36
    assert not score("run").notes


def test_a_thinking_models_run_does_not_go_on(begun, run, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "thinking/tiny")
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>\n")
    old = begun("second", lambda line: (line["method"], line["id"]) == ("plain", "0"))
    old.manifest["settings"]["models"]["tiny"]["checkpoint"] = sampled_digest(model)
    Path("run/manifest.json").write_text(json.dumps(old.manifest))
    with pytest.raises(OptionError, match="thinking model"):
        run(models=model, methods="plain")
    assert read_run("run").manifest["format"] == 1


def test_a_table_that_is_read_differently_is_named_as_the_cause(begun, run):
    begun("second")
    Path("set.csv").write_text(Path("set.csv").read_text().replace("liver", "spleen"))
    with pytest.raises(OptionError, match="read the table in another way"):
        run()


def test_a_part_that_was_split_by_image_is_named_as_the_cause(
    run, write_dataset, tmp_path, monkeypatch
):
    data = write_dataset(tmp_path, 8, [("Fine?", "yes", "")])
    header, *rows = data.read_text().splitlines()
    rows = [f"{row},{number // 2}" for number, row in enumerate(rows)]
    data.write_text("\n".join([f"{header},patient_id", *rows]))
    settings = {"methods": "plain", "datasets": {"data": data, "part": "test", "dev_share": 0.5}}
    with monkeypatch.context() as patch:
        patch.setattr(starting, "select", partial(select, by_patient=False))
        run(**settings)
    with pytest.raises(OptionError, match="split set by image"):
        run(**settings)


def test_images_are_told_apart_by_content(tmp_path):
    tiny.picture().save(tmp_path / "png.dcm", "PNG")
    Image.fromarray(np.arange(400, dtype="uint16").reshape(20, 20)).save(tmp_path / "deep.png")
    assert _pixels(tmp_path / "png.dcm") == Pixels.EIGHT_BIT
    assert _pixels((tmp_path / "deep.png").read_bytes()) == Pixels.OTHER_RASTER
    assert _pixels(examples.get_path("ct")) == _pixels(tmp_path) == Pixels.MEDICAL


def test_the_command_names_the_kept_defaults_and_fails_if_methods_are_left(begun, checkpoint):
    begun("first", lambda line: line["id"] == "3")
    arguments = ["run", "--model", str(checkpoint), "--data", "set.csv", "--out", "run"]
    result = CliRunner().invoke(app, [*arguments, "--max-new-tokens", "3"])
    assert "keeps its earlier defaults: medvcd(alpha=0.3" in result.stderr
    assert isinstance(result.exception, UnfinishedError)
    assert "--methods: medvcd(alpha=0.1), medvcd(threshold=" in str(result.exception)


@pytest.mark.parametrize(
    ("release", "number", "cause"), [("first", 1, "closed questions"), ("second", 2, "DICOM")]
)
def test_a_report_keeps_each_method_with_a_control_of_its_own_release(
    begun, run, release, number, cause
):
    old = begun(release)
    new = run("new", methods="medvcd, vcd")
    for paths in (("run", "new"), ("new", "run")):
        scores = score(*paths)
        expected = [replace(each, model=f"tiny (edition {number})") for each in old.records]
        assert sorted(each.key for each in scores.records) == sorted(
            each.key for each in expected + new.records
        )
        assert any(cause in note for note in scores.notes)


def test_runs_that_no_change_touches_share_their_control(begun, run):
    begun("second", lambda line: line["id"] in DICOM + NIFTI or line["method"] != "plain")
    new = run("new", methods="vcd")
    scores = score("run", "new")
    assert [each.key for each in scores.records if each.model != "tiny"] == []
    assert len(scores.records) == len(new.records)
    assert not any("release" in note for note in scores.notes)


@each_release
def test_a_tuned_file_gives_the_method_that_was_tuned(release):
    path = RELEASED / release / "tuned.json"
    stored, threshold = json.loads(path.read_text()), Tuned.read(path).threshold
    method = wrap(tiny.llava(), path).method
    assert stored["options"].items() <= asdict(method).items()
    assert method == RecordedMethods.of(read_run(RELEASED / release / "run").manifest).method(
        "medvcd", {}
    )
    assert threshold == stored["threshold"]
    assert isinstance(threshold, ShareThreshold) == (release == "first")


def test_a_tuned_file_for_medvcd_grounded_still_withholds_every_kind_of_claim(tmp_path):
    stored = json.loads((RELEASED / "second/tuned.json").read_text())
    options = json.loads((RELEASED / "second/defaults.json").read_text())["medvcd-grounded"]
    path = tmp_path / "tuned.json"
    path.write_text(json.dumps(stored | {"method": "medvcd-grounded", "options": options}))
    method = make_method(path)
    assert (method.calibrated_for, method.alpha, method.saliency_weight) == ("everything", 1, 0.1)


def test_a_first_release_threshold_keeps_its_meaning_in_ask(checkpoint):
    vlm = load(checkpoint, RELEASED / "first/tuned.json")
    ask = partial(vlm.ask, tiny.picture(), "Is it dark?")
    answer = ask(choices=["yes", "no"])
    assert answer.text == "no" and answer.confidence < vlm.threshold < answer.choices["no"]
    assert ask(choices=["yes", "no"], threshold=float(vlm.threshold)).abstained
    with pytest.raises(OptionError, match=r"release 0\.1\.0.*medvcd tune"):
        ask(choices=["CT", "MRI"])
    assert not ask(choices=["CT", "MRI"], threshold=0).abstained


def test_a_first_release_threshold_keeps_its_meaning_in_a_run(begun, run):
    then = [each for each in begun("first").records if "threshold" in each.method]
    now = [each for each in run("new", methods="tuned.json").records if "threshold" in each.method]
    assert [each.abstained for each in now] == [each.abstained for each in then]
    assert not now[0].abstained and now[0].confidence < Tuned.read("tuned.json").threshold

    Path("set.csv").write_text("image,question,answer,options\n0.png,Which?,CT,CT | MRI")
    with pytest.raises(OptionError, match=r"release 0\.1\.0.*medvcd tune"):
        run("options", methods="tuned.json")
    assert not read_run("options").records


@each_release
def test_a_finished_tuning_gives_its_threshold_again(begun, checkpoint, release, monkeypatch):
    begun(release)
    then = Tuned.read("tuned.json").threshold, make_method("tuned.json")
    monkeypatch.setattr(runner, "load", lambda **_: pytest.fail("the model was loaded"))
    settings = {"methods": "medvcd(beta=[0.1, 0])", "constrain": True, "max_new_tokens": 3}
    experiment = Experiment(
        models=checkpoint, datasets={"data": "dev.csv", "part": "all"}, **settings
    )
    assert tune(experiment, "tuned.json", max_risk=0.95)["format"] == 2
    now = Tuned.read("tuned.json").threshold, make_method("tuned.json")
    assert now == then and type(now[0]) is type(then[0])


def test_files_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "tuned.json").write_text('{"format": 3, "method": "plain", "options": {}}')
    (tmp_path / "manifest.json").write_text('{"format": 3, "expected_answers": 1}')
    with pytest.raises(InputError, match=r"tuned file has format 3.*Upgrade"):
        make_method(tmp_path / "tuned.json")
    with pytest.raises(InputError, match=r"run has format 3.*Upgrade"):
        read_run(tmp_path)
