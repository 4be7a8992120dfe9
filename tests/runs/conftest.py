import csv
import gc

import pytest
import tiny

from medvcd_sdk.evaluation import Experiment, run_experiment

QUESTIONS = [
    ("Is there an effusion?", "yes", ""),
    ("Is the heart enlarged, or is it not?", "no", ""),
    ("Which modality?", "MRI", "CT | MRI | X-ray"),
    ("Where is the lesion?", "left lung", ""),
]


@pytest.fixture(autouse=True)
def quick_collections():
    """A run collects garbage after each model, and torch's own objects take long to walk."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny.write_smolvlm(folder)
    return folder


@pytest.fixture(scope="session")
def write_dataset():
    def write(folder, images=3, questions=QUESTIONS):
        with (folder / "set.csv").open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["image", "question", "answer", "options"])
            for number in range(images):
                tiny.picture(number).save(folder / f"patient{number}.png")
                rows.writerows([f"patient{number}.png", *question] for question in questions)
        return folder / "set.csv"

    return write


@pytest.fixture
def data(tmp_path, write_dataset):
    return write_dataset(tmp_path)


@pytest.fixture
def run(checkpoint, data, tmp_path):
    def run(out="run", on_progress=None, **settings):
        settings = {"models": checkpoint, "datasets": data, "max_new_tokens": 3} | settings
        return run_experiment(Experiment(**settings), tmp_path / out, on_progress=on_progress)

    return run
