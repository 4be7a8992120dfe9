"""Running a plan, or this worker's share of it."""

import gc
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import torch
from PIL import Image

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.errors import StorageError
from medvcd_sdk.evaluation.datasets.reading import read_reports
from medvcd_sdk.evaluation.retrieval.asking import check_reads_reports
from medvcd_sdk.evaluation.runs.config import Model
from medvcd_sdk.evaluation.runs.earlier import check_comparable
from medvcd_sdk.evaluation.runs.folder import Run, UnfinishedError, read_manifest, read_run
from medvcd_sdk.evaluation.runs.jobs import UnitJob
from medvcd_sdk.evaluation.runs.plan import RunPlan, model_settings
from medvcd_sdk.evaluation.runs.writing import Worker, open_run
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import find_loader
from medvcd_sdk.vlm.dual import DualVLM
from medvcd_sdk.vlm.loading import load
from medvcd_sdk.vlm.model import VLM
from medvcd_sdk.vlm.tuned import check_scale

Progress = Callable[[int, int], None]
_ROWS_NAMED = 5


def run_plan(
    plan: RunPlan,
    folder: Path,
    on_progress: Progress | None = None,
    on_retrieval: Progress | None = None,
    loaded: VLM | None = None,
) -> Run:
    """Make the answers of this worker's share that `folder` lacks, and return the whole run.

    `loaded` is the plan's only model, if it is in memory already.
    """
    worker, on_progress = Worker.from_environment(), on_progress or _quiet
    manifest = plan.manifest()
    with open_run(folder, manifest, worker) as writer:
        found = read_run(folder)
        done = {record.key for record in found.records}
        units = list(islice(plan.units(), worker.rank, None, worker.count))
        work, made, total = [], 0, 0
        for model in plan.experiment.models:
            jobs = [UnitJob(plan, model.name, unit, done) for unit in units]
            if remaining := sum(job.remaining() for job in jobs):
                # A mistyped last model should not wait for the others to finish.
                find_loader(Checkpoint(model.source, model.revision))
                work.append((model, jobs))
                total += remaining
        check_comparable(folder, plan, found)
        if not work:
            if manifest["settings"]["methods"].keys() - found.manifest["settings"]["methods"]:
                writer.add_methods()
            return replace(found, manifest=read_manifest(folder))
        device = _claim_gpu(worker)  # First, so that the retrieval encoder goes there too.
        if plan.retriever:
            plan.retriever.prepare(max(arm.retrieve for arm in plan.arms), on_retrieval or _quiet)
        for model, jobs in work:
            on_progress(made, total)
            # A run goes on in the precision that it began in, whatever the default is here.
            begun_in = found.manifest["loaded"].get(model.name, {}).get("dtype")
            vlm = loaded or _load(model, plan, device, model.dtype or begun_in)
            if model_settings(model) != manifest["settings"]["models"][model.name]:
                raise StorageError(
                    f"{model.source} has changed since the run began. Restore it, and resume."
                )
            if thinks := _thinks(vlm):
                check_comparable(folder, plan, found, thinker=model.name)
            if not isinstance(vlm, DualVLM):
                for arm, item in chain.from_iterable(job.pending() for job in jobs):
                    check_scale(arm.threshold, [item.choices or None])
            dtype = next(p.dtype for p in vlm.model.parameters() if p.is_floating_point())
            writer.record_model(model.name, {"dtype": str(dtype), "thinks": thinks})
            writer.add_methods()
            for job in jobs:
                for records in job.answer(vlm):
                    writer.append(records)
                    made += len(records)
                    on_progress(made, total)
            del vlm
            gc.collect()  # The next model needs the room.
    if made < total:
        rows = {row: why for _, jobs in work for job in jobs for row, why in job.postponed.items()}
        named = [f"{row}: {why}" for row, why in islice(rows.items(), _ROWS_NAMED)]
        more = [f"And {len(rows) - len(named)} more rows."] * (len(rows) > len(named))
        summary = f"{total - made} answers are left to do. The same command asks them again."
        raise UnfinishedError("\n".join([summary, *named, *more]))
    return read_run(folder)


def _quiet(done: int, total: int) -> None:
    pass


def _thinks(vlm: VLM) -> bool:
    if isinstance(vlm, DualVLM):
        return False
    return bool(vlm.prompter.open_thought or vlm.prompter.unprompted_thought)


def _claim_gpu(worker: Worker) -> str | None:
    """One GPU for each of several workers. A lone worker has them all."""
    if worker.count == 1 or not torch.cuda.is_available():
        return None
    index = worker.device % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _load(model: Model, plan: RunPlan, device: str | None, dtype: str | None) -> VLM:
    settings = model.model_dump(exclude={"name", "draft_from"})
    settings |= {"device_map": model.device_map or device, "dtype": dtype}
    reports = read_reports(model.draft_from) if model.draft_from else None
    vlm = load(method="plain", **settings)
    if reports:
        vlm.draft_from(reports)
    if plan.retriever:
        check_reads_reports(vlm)
    # A trial refuses any method that the model cannot serve before an answer binds the folder,
    # and keeps the cost of a first call out of the recorded times.
    trial = Question(Image.linear_gradient("L"), "Is it dark?", ["yes", "no"])
    for arm in plan.arms:
        settings = {"constrain": plan.experiment.constrain, "max_new_tokens": 2, **arm.generate}
        vlm.ask_batch([trial], method=arm.method, on_error="raise", **settings)
    return vlm
