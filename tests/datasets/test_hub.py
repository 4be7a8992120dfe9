"""The `datasets` library, on local folders. Nothing is downloaded."""

from pathlib import Path

import pytest
from PIL import Image

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation import read_items
from medvcd_sdk.evaluation.datasets.hub import is_dataset

datasets = pytest.importorskip("datasets", reason="needs the 'datasets' extra")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def splits():
    Image.new("L", (2, 2)).save("a.png")
    row = {"image": {"bytes": Path("a.png").read_bytes()}, "question": "Is it?", "answer": 0}
    features = {
        "image": datasets.Image(),
        "question": datasets.Value("string"),
        "answer": datasets.ClassLabel(names=["yes", "no"]),
    }
    return datasets.DatasetDict(
        {
            name: datasets.Dataset.from_list([row] * size, datasets.Features(features))
            for name, size in {"train": 3, "test": 2}.items()
        }
    )


@pytest.mark.parametrize("layout", ["saved", "parquet"])
def test_a_folder_gives_its_test_split_with_images_and_label_names(splits, layout):
    if layout == "saved":
        splits.save_to_disk("set")
    else:
        for name, rows in splits.items():
            rows.to_parquet(f"set/data/{name}-00000-of-00001.parquet")
    found = [(item.gold, item.sources) for item in read_items("set")]
    assert found == [("yes", (Path("a.png").read_bytes(),))] * 2
    assert len(read_items("set:train")) == 3
    with pytest.raises(InputError, match="no split 'dev'"):
        read_items("set:dev")


def test_a_folder_of_images_with_metadata():
    Path("set").mkdir()
    Image.new("L", (2, 2)).save("set/a.png")
    Path("set/metadata.csv").write_text("file_name,question,answer\na.png,Is it?,no\n")
    [item] = read_items("set")
    assert item.image == "a.png" and item.sources[0].samefile("set/a.png")


def test_a_hub_id_reaches_the_library_with_its_config_and_split(splits, monkeypatch):
    calls = []

    def load_dataset(*names, split=None):
        calls.append((*names, split))
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [len(read_items(name)) for name in ("lab/set", "lab/set:en:train")] == [2, 3]
    assert calls == [("lab/set", None), ("lab/set", "en", "train")]


def test_a_mistyped_path_is_no_hub_id():
    Path("data").mkdir()
    assert not any(is_dataset(Path(name)) for name in ("lab/set.csv", "data/set", "set", "a/b/c"))
