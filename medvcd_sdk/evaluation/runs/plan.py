"""An experiment worked out in full: what to ask, in which batches, and its manifest."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, Self

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from medvcd_sdk.asking.messages import images_in, read_template
from medvcd_sdk.asking.pictures import Pictures
from medvcd_sdk.calibration import read_calibration
from medvcd_sdk.errors import CheckpointError, InputError, OptionError
from medvcd_sdk.evaluation.items import Item
from medvcd_sdk.evaluation.runs.adversarial import Condition, make_conditions
from medvcd_sdk.evaluation.runs.arms import Arm, make_arms
from medvcd_sdk.evaluation.runs.config import Dataset, Experiment, Model
from medvcd_sdk.evaluation.runs.defaults import RecordedMethods, defaults_of
from medvcd_sdk.evaluation.runs.folder import FORMAT
from medvcd_sdk.evaluation.runs.retrieving import Retriever
from medvcd_sdk.evaluation.runs.selection import Selection
from medvcd_sdk.evaluation.runs.weights import sampled_digest, whole_digest
from medvcd_sdk.images import parse_window
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.prompts import TEMPLATES
from medvcd_sdk.vlm.tuned import ShareThreshold

_LIBRARIES = ("medvcd-sdk", "torch", "transformers", "pillow", "pydicom", "numpy")


@dataclass(frozen=True)
class Unit:
    """What a worker is dealt, under one condition and seed.

    It is all the questions about one image, or one batch of images that have a question each.
    """

    selection: Selection
    condition: Condition
    seed: int
    batches: list[list[Item]]


@dataclass(frozen=True)
class RunPlan:
    """An experiment with its methods, conditions and items settled."""

    experiment: Experiment
    arms: list[Arm]
    conditions: list[Condition]
    selections: list[Selection]
    retriever: Retriever | None = None
    example_images: str | None = None
    """A digest of the images in the prompts, if they have any."""

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        selections: list[Selection],
        begun: RecordedMethods | None = None,
    ) -> Self:
        """Checks all that can be checked without a model."""
        arms, conditions = make_arms(experiment, begun), make_conditions(experiment.conditions)
        for table in (*experiment.datasets, experiment.retrieval):
            if table and table.window:
                parse_window(table.window)
        for arm, selection in product(arms, selections):
            shared = arm.tuned_on & selection.images
            if shared and selection.dataset.part != "dev":
                raise InputError(
                    f"{arm.label} was tuned on {len(shared)} of the images of "
                    f"{selection.dataset.name}. Pass --part test, with the --split-seed and "
                    "--dev-share that tuning had, or tune on other images. A file that an earlier "
                    "release tuned, under another split, needs tuning again with a new --out."
                )
        retriever = Retriever(experiment.retrieval, selections) if experiment.retrieval else None
        return cls(
            experiment, arms, conditions, selections, retriever, _examples_digest(experiment)
        )

    def units(self) -> Iterator[Unit]:
        """The same for every worker and after any resume, so that no answer depends on those."""
        for selection, condition, seed in product(
            self.selections, self.conditions, self.experiment.seeds
        ):
            size = 1 if condition.per_question else self.experiment.batch_size
            for batches in _batched(selection.items, size):
                yield Unit(selection, condition, seed, batches)

    def manifest(self) -> dict[str, Any]:
        """A resumed run must have the same "settings", but for methods that it adds."""
        experiment = self.experiment
        items = sum(len(selection.items) for selection in self.selections)
        grid = len(experiment.models) * len(self.conditions) * len(experiment.seeds)
        return {
            "format": FORMAT,
            "expected_answers": items * grid * len(self.arms),
            "settings": {
                "models": {model.name: model_settings(model) for model in experiment.models},
                "datasets": {each.dataset.name: _data_settings(each) for each in self.selections},
                "methods": {arm.label: _arm_settings(arm) for arm in self.arms},
                "conditions": sorted(condition.label for condition in self.conditions),
                "seeds": sorted(experiment.seeds),
                "example_images": self.example_images,
                "retrieval": self.retriever and _retrieval_settings(self.retriever),
                **experiment.model_dump(
                    include={"prompts", "max_new_tokens", "constrain", "batch_size"}
                ),
            },
            "defaults": {arm.method.name: defaults_of(arm.method) for arm in self.arms},
            "sources": {
                "models": {model.name: model.source for model in experiment.models},
                "datasets": {dataset.name: _places(dataset) for dataset in experiment.datasets},
                "retrieval": experiment.retrieval
                and experiment.retrieval.model_dump(include={"data", "images", "encoder"}),
            },
            "loaded": {},
            "versions": [
                {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
            ],
        }


def _examples_digest(experiment: Experiment) -> str | None:
    """Of their pixels, so that one that cannot be read stops the run before it fails each item."""
    prompts = experiment.prompts
    shown = [turn[0] for kind in TEMPLATES for turn in read_template(prompts[kind]).earlier]
    digest, sources = sha256(), [source for each in shown for source in images_in(each)]
    for number, source in enumerate(sources, 1):
        try:
            digest.update(Pictures().of([source], allow_blank=False)[0][0].tobytes())
        except InputError as error:
            raise OptionError(f"Image {number} of the prompts' examples: {error}") from None
    return digest.hexdigest() if sources else None


def _batched(items: list[Item], size: int) -> Iterator[list[list[Item]]]:
    """Each unit's batches. A batch is of one kind, since that sets the length of its answers."""

    def batches(group: list[Item]) -> Iterator[list[Item]]:
        for kind in dict.fromkeys(item.kind for item in group):
            alike = [item for item in group if item.kind == kind]
            yield from (alike[start : start + size] for start in range(0, len(alike), size))

    by_image: dict[Any, list[Item]] = {}
    for item in items:
        by_image.setdefault(item.sources, []).append(item)
    yield from (list(batches(group)) for group in by_image.values() if len(group) > 1)
    alone = [group[0] for group in by_image.values() if len(group) == 1]
    yield from ([batch] for batch in batches(alone))


def model_settings(model: Model) -> dict[str, Any]:
    """What decides a model's answers, with its weights known by their content or commit."""
    settings = model.model_dump(include={"dtype", "bits", "compile", "processor_kwargs"})
    if not Path(model.source).exists():
        snapshot = Checkpoint(model.source, model.revision).folder("config.json")
        settings["revision"] = snapshot.name  # The commit, since a branch can move.
    for name, part in model.parts.items():
        _check_part(name, part)
    places = [model.source, model.lora, *(model.parts[name] for name in sorted(model.parts))]
    settings["files_sha256"] = whole_digest(filter(None, places))
    if model.calibration:
        read_calibration(model.calibration)  # A missing or damaged one is named before any work.
        settings["calibration"] = whole_digest([model.calibration])
    if model.lora:  # A folder's digest, or the commit of a Hub repository.
        folder = Checkpoint(model.lora).folder("adapter_config.json")
        is_local = Path(model.lora).expanduser().is_dir()
        settings["lora"] = sampled_digest(model.lora) if is_local else f"{model.lora}@{folder.name}"
    return settings | {
        "checkpoint": sampled_digest(model.source),
        "parts": {name: sampled_digest(part) for name, part in model.parts.items()},
    }


def _check_part(name: str, part: str) -> None:
    """Or an earlier model's answers would bind the folder to a mistyped path."""
    if not Path(part).expanduser().exists():
        try:
            validate_repo_id(part)
        except HFValidationError:
            raise CheckpointError(
                f"The part {name}={part} is neither a path that exists nor a Hub id."
            ) from None


def _places(dataset: Dataset) -> dict[str, Any]:
    """Absolute paths, so that a report finds the images from any working directory."""
    return {
        key: place.absolute() if isinstance(place, Path) and place.exists() else place
        for key, place in dataset.model_dump(include={"data", "images"}).items()
    }


def _data_settings(selection: Selection) -> dict[str, Any]:
    return selection.dataset.model_dump(exclude={"name", "data", "images"}) | {
        "items": len(selection.items),
        "data_sha256": selection.items_digest(),
        "images_sha256": selection.images_digest(),
    }


def _retrieval_settings(retriever: Retriever) -> dict[str, Any]:
    table = retriever.table
    encoder = model_settings(Model(source=str(table.encoder), name="", parts=table.parts))
    return retriever.settings() | {"encoder": encoder}


def _arm_settings(arm: Arm) -> dict[str, Any]:
    return {
        "method": arm.method.name,
        "options": arm.options,
        "generate": dict(arm.generate),
        "threshold": arm.threshold,
        "threshold_on": "share" if isinstance(arm.threshold, ShareThreshold) else None,
        "retrieve": arm.retrieve or None,
        "check": arm.check or None,
    }
