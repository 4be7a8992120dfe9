"""Running a plan, or this worker's share of it."""

import gc
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from PIL import Image

from medvcd_sdk.evaluation.retrieval.asking import check_reads_reports
from medvcd_sdk.evaluation.runs.answering import Job
from medvcd_sdk.evaluation.runs.config import Model
from medvcd_sdk.evaluation.runs.folder import Run, read_run
from medvcd_sdk.evaluation.runs.plan import Plan
from medvcd_sdk.evaluation.runs.writing import Worker, open_run
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import find_loader
from medvcd_sdk.vlm.answer import Question
from medvcd_sdk.vlm.loading import load
from medvcd_sdk.vlm.model import VLM

Progress = Callable[[int, int], None]


def run_plan(
    plan: Plan,
    folder: Path,
    on_progress: Progress | None = None,
    on_retrieval: Progress | None = None,
) -> Run:
    worker, on_progress = Worker.from_environment(), on_progress or _quiet
    with open_run(folder, plan.manifest(), worker) as writer:
        found = read_run(folder)
        done = {record.key for record in found.records}
        units = list(islice(plan.units(), worker.rank, None, worker.count))
        work, made, total = [], 0, 0
        for model in plan.experiment.models:
            jobs = [Job(plan, model.name, unit) for unit in units]
            if remaining := sum(job.remaining(done) for job in jobs):
                # A mistyped last model should not wait for the others to finish.
                find_loader(Checkpoint(model.source, model.revision))
                work.append((model, jobs))
                total += remaining
        if not work:
            return found
        device = _claim_gpu(worker)  # First, so that the retrieval encoder goes there too.
        if plan.retriever:
            plan.retriever.prepare(max(arm.retrieve for arm in plan.arms), on_retrieval or _quiet)
        for model, jobs in work:
            on_progress(made, total)
            vlm = _load(model, plan, device)
            writer.record_model(model.name, {"dtype": str(next(vlm.model.parameters()).dtype)})
            for job in jobs:
                for records in job.answer(vlm, done):
                    writer.append(records)
                    made += len(records)
                    on_progress(made, total)
            del vlm
            gc.collect()  # The next model needs the room.
    return read_run(folder)


def _quiet(done: int, total: int) -> None:
    pass


def _claim_gpu(worker: Worker) -> str | None:
    """One GPU for each of several workers. A lone worker has them all."""
    if worker.count == 1 or not torch.cuda.is_available():
        return None
    index = worker.device % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _load(model: Model, plan: Plan, device: str | None) -> VLM:
    settings = model.model_dump(exclude={"name"})
    settings["device_map"] = model.device_map or device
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
