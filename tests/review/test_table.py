"""`medvcd verify --data`, on invented reports and a table of invented scores."""

import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import tiny
from day import Day, read_csv, write_csv
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from medvcd_sdk import load, verify_table
from medvcd_sdk.cli import app
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.items import Record
from medvcd_sdk.evaluation.reviewing import page
from medvcd_sdk.evaluation.reviewing.folder import ReviewFolder
from medvcd_sdk.evaluation.reviewing.labels import image_cell
from medvcd_sdk.evaluation.reviewing.pairs import ImageOptions, read_pairs
from medvcd_sdk.evaluation.runs.folder import UnfinishedError
from medvcd_sdk.samples import demo_image
from medvcd_sdk.witnesses.table import ScoreTable

ORDER = ["wrong.png", "missed.png", "right.png", "unknown.png"]


@pytest.fixture
def day(tmp_path):
    return Day(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """The names of the images in each batch."""
    batches, measure = [], ScoreTable.measure

    def noted(self, samples, findings):
        batches.append([each.name for each in samples])
        return measure(self, samples, findings)

    monkeypatch.setattr(ScoreTable, "measure", noted)
    return batches


def order(made):
    return list(dict.fromkeys(row["image"] for row in read_csv(made.sheet)))


def command(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def test_the_reports_with_the_most_errors_come_first_and_the_unjudged_last(day):
    made = day.verify()
    assert (order(made), made.reports, made.unjudged, made.failures) == (ORDER, 4, 1, [])
    rows = read_csv(made.sheet)
    wrong = [(r["text"], r["verdict"]) for r in rows if r["rank"] == "1"]
    assert wrong == [
        ("Cardiomegaly", "doubtful"),
        ("Left effusion", "doubtful"),
        ("large effusion", "passed"),
        ("Pacemaker", "not calibrated"),
        ("", "left out"),
    ]
    assert float(rows[0]["expected_errors"]) == pytest.approx(2 * 0.953 + 0.921, abs=0.01)
    assert float(rows[0]["expected_misses"]) == pytest.approx(0.921, abs=0.01)
    assert not any(each.stat().st_mode & 0o007 for each in day.out.rglob("*"))


def test_a_bad_row_fails_alone_and_no_message_quotes_it(day):
    (day.folder / "broken.png").write_bytes(b"Jane")
    tiny.picture().point(lambda _: 0).save(day.folder / "black.png")
    bad = {
        "cannot be opened": ("doe-jane.png", "Effusion."),
        "no image": ("", "Effusion."),
        "": ("broken.png", "Effusion."),
        "is blank": ("black.png", "Effusion."),
        "not blank": ("right.png", ""),
        "English": ("right.png", "未见胸腔积液。"),
        "in parts": ("right.png", "Effusion. " * 1001),
    }
    made = day.verify(day.write([*bad.values(), *day.rows]))
    assert order(made)[:4] == ORDER and made.retryable == 1
    for line, (cause, failure) in enumerate(zip(bad, made.failures, strict=True), 2):
        assert failure.startswith(f"pairs.csv, line {line}: ") and cause in failure
    assert "jane" not in f"{made.failures} {made!r}".lower()
    assert sum(bool(row["error"]) for row in read_csv(made.sheet)) == len(bad)


def test_a_stopped_check_resumes_and_ends_as_a_whole_one_does(day, measured):
    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        day.verify(batch_size=3, on_progress=stop)
    resumed = day.verify(batch_size=3)
    assert measured == [["right.png", "missed.png", "wrong.png"], ["unknown.png"]]
    whole = day.verify(out=day.folder / "whole")
    assert whole.page.read_bytes() == resumed.page.read_bytes()
    assert whole.sheet.read_bytes() == resumed.sheet.read_bytes()


def test_only_what_has_changed_or_is_damaged_is_checked_again(day, measured):
    day.verify()
    (marks := day.out / "marks.csv").write_text("mine")
    tiny.picture(9).save(day.folder / "missed.png")
    day.verify(day.write([("right.png", "Effusion."), *day.rows[1:]]))
    assert measured[1:] == [["right.png", "missed.png"]]
    assert len(list(day.out.glob("review-images/*"))) == 4 and marks.read_text() == "mine"
    min(day.out.glob(".medvcd-review/????????????*.json")).write_text("{")
    day.verify()
    assert len(measured[2]) == 1
    with (day.folder / "scores.csv").open("a") as file:
        file.write("unknown.png,0,0,0\n")
    assert day.verify().unjudged == 0


def test_no_other_page_or_file_is_replaced(day):
    before = day.verify().page.read_bytes()
    with pytest.raises(InputError, match="2 images that these rows lack"):
        day.verify(day.write(day.rows[:2]))
    assert (day.out / "review.html").read_bytes() == before
    with ReviewFolder(day.out).writing(), pytest.raises(InputError, match="still writing"):
        day.verify(day.write(day.rows))
    (day.folder / "claims.csv").write_text("mine")
    for out, cause in ((day.folder, r"claims\.csv of its own"), (day.table, "is a file")):
        with pytest.raises(InputError, match=cause):
            day.verify(out=out)
    (day.out / ".medvcd-review/manifest.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        day.verify()


def test_users_text_stays_text_in_the_sheet_and_the_page(tmp_path):
    markup = "</script><!--<img src=x onerror=alert(1)> {{ 7 * 7 }}"
    day = Day(tmp_path, {"=1+1.png": (f"Cardiomegaly. {markup}", (0, 0, 0))})
    made = day.verify(day.write([(*day.rows[0], "@SUM(A1)")], ("image", "report", "id")))
    assert {(row["id"], row["image"]) for row in read_csv(made.sheet)} == {
        ("'@SUM(A1)", "'=1+1.png")
    }
    html = made.page.read_text("utf-8")
    assert "<img src=x" not in html and "{{ 7 * 7 }}" in html and html.count("</script>") == 3
    assert (image_cell("=1+1.png"), image_cell("a.png")) == ("./=1+1.png", "a.png")


def test_many_images_stay_beside_the_page(day, monkeypatch):
    assert 'src="data:image/jpeg' in day.verify().page.read_text("utf-8")
    monkeypatch.setattr(page, "MOST_EMBEDDED_BYTES", 100)
    assert day.verify().page.read_text("utf-8").count('src="review-images/') == 4


def test_dicom_a_second_view_and_a_study(day, measured):
    dataset = pydicom.dcmread(demo_image())
    dataset.PatientName = "Doe^Jane"
    dataset.save_as(day.folder / "scan.dcm")
    volume = np.random.default_rng(0).integers(255, size=(16, 16, 6), dtype=np.uint8)
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(day.folder / "head.nii")
    rows = [(name, "Effusion.") for name in ("missed.png|right.png", "scan.dcm", "head.nii")]
    made = day.verify(day.write(rows))
    assert measured == [["missed.png", "scan.dcm"]] and (made.unjudged, made.failures) == (2, [])
    assert len(list(day.out.glob("review-images/*"))) == 4
    assert not any(b"Doe^" in each.read_bytes() for each in day.out.rglob("*") if each.is_file())


def test_columns_are_found_named_or_refused(day):
    rows = [(*row, "Normal.", site) for row, site in zip(day.rows, "aabb", strict=True)]
    table = day.write(rows, ("File name", "Prediction", "Report", "Site"))
    with pytest.raises(InputError, match="'report' or 'prediction' could be the text"):
        day.verify(table)
    made = day.verify(table, columns={"report": "Prediction"}, where={"site": "a"})
    assert order(made) == ["missed.png", "right.png"]
    with pytest.raises(InputError, match="no report column"):
        day.verify(day.write(day.rows, ("image", "notes")))
    with pytest.raises(InputError, match="None of the images"):
        day.verify(day.write(day.rows), images=day.out)
    structured = {"image": "right.png", "report": {"findings": {"pleural effusion": "present"}}}
    (lines := day.folder / "pairs.jsonl").write_text(json.dumps(structured))
    assert read_csv(day.verify(lines, out=day.folder / "b").sheet)[0]["verdict"] == "doubtful"


@given(st.lists(st.text('ab ,;"\n=é<', min_size=1).map(lambda text: f"A{text}z"), max_size=4))
def test_any_report_comes_out_of_its_table_as_it_went_in(tmp_path_factory, reports):
    (folder := tmp_path_factory.mktemp("any")).joinpath("a.png").touch()
    rows = [("a.png", each) for each in ["First.", *reports]]
    table = write_csv(folder / "pairs.csv", [("image", "report"), *rows])
    pairs = read_pairs(table, None, {}, {}, ImageOptions()).pairs
    assert [(each.image, each.text) for each in pairs] == rows


def test_a_runs_answers_are_checked_a_method_at_a_time(day):
    (run := day.folder / "run").mkdir()
    records = [
        Record(id=name, method=method, image=name, kind="report", reply=reply)
        for name, report in day.rows
        for method, reply in (("plain", report), ("vcd", "Normal."))
    ]
    (run / "answers-0-of-1.jsonl").write_text("".join(each.to_line() for each in records))
    (run / "manifest.json").write_text('{"format": 2, "expected_answers": 8}')
    with pytest.raises(InputError, match="more than one method: plain; vcd"):
        day.verify(run, images=day.folder)
    with pytest.raises(OptionError, match="Leave out"):
        day.verify(run, window="lung")
    assert order(day.verify(run, images=day.folder, where={"method": "plain"})) == ORDER


def test_without_a_calibration_the_model_is_asked(day, smolvlm_folder):
    vlm = load(smolvlm_folder, device_map="cpu")
    made = verify_table(vlm, day.write(day.rows[:1]), out=day.out)
    supports = [claim.support for claim in vlm.verify(day.folder / "right.png", day.rows[0][1])]
    assert [float(row["support"]) for row in read_csv(made.sheet)] == pytest.approx(supports)
    assert "No calibration was used" in made.page.read_text("utf-8")


def test_the_command_loads_no_model_and_says_what_is_left(day):
    given = "--data", day.table, "--calibration", day.calibration, "--out", day.out
    shutil.move(day.folder / "right.png", day.folder / "late.png")
    done = command(*given, "--model", day.folder / "no such model")
    assert isinstance(done.exception, UnfinishedError) and (day.out / "review.html").is_file()
    assert "failed: pairs.csv, line 2" in done.stderr and "4 of 4 reports" in done.stderr
    shutil.move(day.folder / "late.png", day.folder / "right.png")
    done = command(*given)
    assert done.exit_code == 0 and "1 could not be judged by the calibration, and 0" in done.stdout
    alone = command(day.folder / "missed.png", "--text", "No cardiomegaly.", *given[2:4])
    assert "Left out" in alone.stdout and "0.92  pleural effusion" in alone.stdout
    for arguments, cause in (
        (given[:4], "--out"),
        ((*given, "--json"), "for one text"),
        (given[2:], "Name one with --data"),
        (given[:2], "--calibration, or a --model"),
    ):
        assert cause in str(command(*arguments).exception)
