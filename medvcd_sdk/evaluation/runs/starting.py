"""Starting a run. The data is read before torch is imported, so that its faults show at once."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.runs.config import Experiment
from medvcd_sdk.evaluation.runs.folder import ANSWERS, MANIFEST, Run, read_manifest
from medvcd_sdk.evaluation.runs.selection import MissingImagesError, check_same_part, select
from medvcd_sdk.evaluation.runs.writing import writing_to
from medvcd_sdk.files import replace_file

if TYPE_CHECKING:
    from medvcd_sdk.evaluation.runs.plan import RunPlan

MISSING_IMAGES = "missing-images.txt"


def run_experiment(
    experiment: Experiment,
    out: str | Path,
    *,
    on_progress: Callable[[int, int], None] | None = None,
    on_retrieval: Callable[[int, int], None] | None = None,
) -> Run:
    """Answer whatever `out` still lacks, and return the run as it then stands.

    `on_progress` gets the number of answers made so far and the number that this worker will make.
    `on_retrieval` gets the same for the images that retrieval reads before the first answer.
    If storage or memory fails for some items, the rest are answered before an `UnfinishedError`.
    """
    folder = Path(out).expanduser()
    plan = plan_run(experiment, folder)
    from medvcd_sdk.evaluation.runs.runner import run_plan

    return run_plan(plan, folder, on_progress, on_retrieval)


def plan_run(
    experiment: Experiment,
    folder: Path,
    complete: Callable[[Experiment], Experiment] = lambda experiment: experiment,
) -> "RunPlan":
    """Read the data and check the settings. A list of any missing images goes to `folder`.

    `complete` fills in methods, which takes torch, and so waits until the data has been read.
    """
    experiment.check_variables()
    try:
        selections = [select(dataset) for dataset in experiment.datasets]
    except MissingImagesError as error:
        with writing_to(folder):
            listing = "".join(f"{path}\n" for path in error.paths)
            replace_file(folder / MISSING_IMAGES, listing.encode(errors="replace"))
        raise InputError(f"{error} {folder / MISSING_IMAGES} lists the files.") from None
    from medvcd_sdk.evaluation.runs.defaults import RecordedMethods
    from medvcd_sdk.evaluation.runs.plan import RunPlan

    begun = RecordedMethods()
    if any(path.stat().st_size for path in folder.glob(ANSWERS)) and (folder / MANIFEST).exists():
        manifest = read_manifest(folder)
        for selection in selections:
            check_same_part(selection, folder, manifest["settings"])
        begun = RecordedMethods.of(manifest)
    plan = RunPlan.of(complete(experiment), selections, begun)
    with writing_to(folder):
        (folder / MISSING_IMAGES).unlink(missing_ok=True)
    return plan
