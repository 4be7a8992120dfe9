"""Running an experiment, or this worker's share of it."""

import gc
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from PIL import Image

from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.retrieval.asking import check_reads_reports
from medvcd_sdk.evaluation.runs.answering import Job
from medvcd_sdk.evaluation.runs.config import Experiment, Model
from medvcd_sdk.evaluation.runs.folder import Run, read_records, read_run
from medvcd_sdk.evaluation.runs.plan import Plan
from medvcd_sdk.evaluation.runs.selection import MissingImagesError
from medvcd_sdk.evaluation.runs.writing import Worker, open_run, writing_to
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import find_loader
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.loading import load
from medvcd_sdk.vlm.model import VLM

MISSING_IMAGES = "missing-images.txt"

Progress = Callable[[int, int], None]


def run_experiment(
    experiment: Experiment,
    out: str | Path,
    *,
    on_progress: Progress | None = None,
) -> Run:
    """Answer whatever `out` still lacks, and return the run as it then stands.

    `on_progress` gets the number of answers made so far and the number that this worker will make.
    """
    folder = Path(out).expanduser()
    return run_plan(plan_run(experiment, folder), folder, on_progress)


def run_plan(plan: Plan, folder: Path, on_progress: Progress | None = None) -> Run:
    worker = Worker.from_environment()
    with open_run(folder, plan.manifest(), worker) as writer:
        done = {record.key for record in read_records(folder)}
        units = list(islice(plan.units(), worker.rank, None, worker.count))
        work = [
            (model, [Job(plan, model.name, unit) for unit in units])
            for model in plan.experiment.models
        ]
        made, total = 0, sum(job.remaining(done) for _, jobs in work for job in jobs)
        work = [(model, jobs) for model, jobs in work if any(job.remaining(done) for job in jobs)]
        for model, _ in work:  # A mistyped last model should not wait for the others to finish.
            find_loader(Checkpoint(model.source, model.revision))
        if work and plan.retriever:
            plan.retriever.prepare(max(arm.retrieve for arm in plan.arms))
        for model, jobs in work:
            if on_progress:
                on_progress(made, total)
            vlm = _load(model, plan, worker)
            writer.record_model(model.name, {"dtype": str(next(vlm.model.parameters()).dtype)})
            for job in jobs:
                for records in job.answer(vlm, done):
                    writer.append(records)
                    made += len(records)
                    if on_progress:
                        on_progress(made, total)
            del vlm
            gc.collect()  # The next model needs the room.
    return read_run(folder)


def plan_run(experiment: Experiment, folder: Path) -> Plan:
    try:
        plan = Plan.of(experiment)
    except MissingImagesError as error:
        with writing_to(folder):
            listing = "".join(f"{path}\n" for path in error.paths)
            (folder / MISSING_IMAGES).write_bytes(listing.encode(errors="replace"))
        raise InputError(f"{error} {folder / MISSING_IMAGES} lists the files.") from None
    with writing_to(folder):
        (folder / MISSING_IMAGES).unlink(missing_ok=True)
    return plan


def _load(model: Model, plan: Plan, worker: Worker) -> VLM:
    settings = model.model_dump(exclude={"name"})
    if worker.count > 1 and model.device_map is None and torch.cuda.is_available():
        device = worker.device % torch.cuda.device_count()
        torch.cuda.set_device(device)
        settings["device_map"] = f"cuda:{device}"
    vlm = load(method="plain", **settings)
    if plan.retriever:
        check_reads_reports(vlm)
    # A trial refuses any method that the model cannot serve before an answer binds the folder,
    # and keeps the cost of a first call out of the recorded times.
    trial = Question(Image.linear_gradient("L"), "Is it dark?", ["yes", "no"])
    for arm in plan.arms:
        settings = {"constrain": plan.experiment.constrain, "max_new_tokens": 2, **arm.generate}
        vlm.ask_batch([trial], method=arm.method, **settings)
    return vlm
