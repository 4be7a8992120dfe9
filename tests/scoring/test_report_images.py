import io
import json
import shutil
from base64 import b64decode

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import examples

from medvcd_sdk.evaluation.items import Record, item_fields
from medvcd_sdk.evaluation.report import pictures
from medvcd_sdk.evaluation.report.pictures import find_pictures
from medvcd_sdk.evaluation.report.writing import write_report
from medvcd_sdk.evaluation.runs.config import Dataset
from medvcd_sdk.evaluation.runs.selection import select
from medvcd_sdk.evaluation.scoring import score
from medvcd_sdk.images import read_image


@pytest.fixture
def run(tmp_path, run_folder):
    """A run on a real CT file under the lung window, with relative paths, as format 1 has."""
    (tmp_path / "scans").mkdir()
    ct = pydicom.dcmread(examples.get_path("ct"))
    ct.PatientName = "Secret^Name"
    ct.save_as(tmp_path / "scans/a.dcm")
    ct.PixelData = ct.pixel_array[::-1].tobytes()
    ct.save_as(tmp_path / "scans/b.dcm")
    (tmp_path / "set.csv").write_text("image,question,answer\na.dcm,Is it?,yes\nb.dcm,Is it?,no\n")
    dataset = Dataset(data=tmp_path / "set.csv", images=tmp_path / "scans", window="lung")
    chosen = select(dataset)
    records = [Record(method="plain", reply="yes", **item_fields(item)) for item in chosen.items]
    settings = {"window": "lung", "items": 2, "images_sha256": chosen.images_digest()}
    folder = run_folder(records, datasets={"set": settings})
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["sources"] = {"datasets": {"set": {"data": "set.csv", "images": "scans"}}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_an_image_is_shown_under_the_runs_window_and_without_tags(run, tmp_path):
    scores = score(run)
    found = find_pictures(scores)
    assert not found.notes
    for record in scores.records:
        [place] = found.of(record)
        jpeg = b64decode(found.addresses[place].partition(",")[2])
        seen = np.asarray(read_image(tmp_path / "scans" / record.image, window="lung"), float)
        assert np.abs(np.asarray(Image.open(io.BytesIO(jpeg))) - seen).mean() < 2
        assert b"Secret" not in jpeg


def test_moved_images_are_asked_for_and_then_confirmed(run, tmp_path):
    moved = (tmp_path / "scans").rename(tmp_path / "moved")
    [note] = find_pictures(score(run)).notes
    assert "2 of 2 items" in note and "--images" in note
    found = find_pictures(score(run), moved)
    assert len(found.addresses) == 2 and not found.notes


def test_a_replaced_image_is_never_shown_as_the_runs(run, tmp_path):
    shutil.copy(tmp_path / "scans/a.dcm", tmp_path / "scans/b.dcm")
    for folder in (None, tmp_path / "scans"):
        found = find_pictures(score(run), folder)
        assert not found.addresses and "not those that the run was shown" in found.notes[0]


@pytest.mark.parametrize(("gone", "left"), [("scans/b.dcm", 1), ("set.csv", 2)])
def test_what_is_left_is_shown_as_unconfirmed(run, tmp_path, gone, left):
    (tmp_path / gone).unlink()
    found = find_pictures(score(run))
    assert len(found.addresses) == left and "cannot be confirmed" in found.notes[0]


@pytest.mark.parametrize("sources", [{}, {"datasets": {"set": {"data": 3, "images": None}}}])
def test_a_manifest_that_lost_its_paths_still_gives_a_report(run, sources):
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps(manifest | {"sources": sources}))
    assert "does not say where" in find_pictures(score(run)).notes[0]


def test_an_answer_file_takes_its_images_from_the_dataset(run, tmp_path, answer_file):
    data = shutil.copy(tmp_path / "set.csv", tmp_path / "scans")
    theirs = answer_file([{"id": "0", "reply": "yes"}, {"id": "1", "reply": "no"}])
    assert len(find_pictures(score(theirs, data=data)).addresses) == 2


def test_a_report_without_images_leaves_none_behind(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_EMBEDDED", 1)
    write_report(score(run), tmp_path / "out")
    copies = list((tmp_path / "out").rglob("*.jpg"))
    assert len(copies) == 2 and not any(path.stat().st_mode & 0o007 for path in copies)
    [page, *_] = write_report(score(run), tmp_path / "out", show_images=False)
    assert not list((tmp_path / "out").rglob("*.jpg")) and b"jpeg" not in page.read_bytes()
