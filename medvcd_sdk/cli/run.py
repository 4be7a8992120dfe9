"""`medvcd run`, and the options that `medvcd tune` shares with it."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli.options import Pairs, literals, option, pairs
from medvcd_sdk.errors import MedVCDError, OptionError

if TYPE_CHECKING:
    from medvcd_sdk.evaluation.runs.config import Experiment

_LOG_EVERY_SECONDS = 30
_FAILURES_SHOWN = 5


Config = Annotated[Path | None, typer.Argument(help="A TOML experiment. Options override it.")]
EXPERIMENT: options.Group = {
    "model": Annotated[Pairs, option("Model", "A Hub id or folder. Repeatable.")],
    **options.MODEL,
    **options.SPEED,
    **options.CALIBRATION,
    "data": Annotated[Path | None, option("Data", "A data file, a dataset's folder, or a Hub id.")],
    "images": Annotated[Path | None, option("Data", "The images' folder, if not the file's own.")],
    "column": Annotated[Pairs, option("Data", "ROLE=NAME, such as answer=truth. Repeatable.")],
    "where": Annotated[Pairs, option("Data", "COLUMN=PATTERN that rows must match. Repeatable.")],
    "skip_missing": Annotated[bool | None, option("Data", "Leave out items without their image.")],
    "part": Annotated[str | None, option("Data", "all, dev or test: a split by patient.")],
    "dev_share": Annotated[float | None, option("Data", "The dev part's share of patients (0.3).")],
    "split_seed": Annotated[int | None, option("Data", "The seed of --part and --subset (0).")],
    "subset": Annotated[int | None, option("Data", "This many items, of randomly drawn images.")],
    "limit": Annotated[int | None, option("Data", "Only the first so many items.")],
    **options.IMAGE,
    "methods": Annotated[
        str | None,
        option(
            "Decoding",
            "Names or tuned files, with commas and any options: plain,medvcd(alpha=[0.1,0.3]).",
            "--methods",
            "--method",
        ),
    ],
    "system": options.System,
    "generate": options.Generate,
    "max_new_tokens": options.MaxNewTokens,
    "constrain": Annotated[bool | None, option("Decoding", "Answer with the likeliest choice.")],
    "batch_size": Annotated[int | None, option("Decoding", "Questions asked at once (8).")],
}


@options.takes(EXPERIMENT)
def run(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")],
    config: Config = None,
    controls: Annotated[
        bool | None, option("Decoding", "Add plain decoding under each search (on).")
    ] = None,
    conditions: Annotated[
        str | None, option("Decoding", "With commas: clean, noise(sigma=16), attack(epsilon=8).")
    ] = None,
    seeds: Annotated[
        str | None, option("Decoding", "With commas, such as 0,1,2.", "--seeds", "--seed")
    ] = None,
) -> None:
    """Answer a dataset with each model and method. torchrun shards it over GPUs."""
    experiment = read_experiment(context.params)
    from medvcd_sdk.evaluation.runs.folder import UnfinishedError
    from medvcd_sdk.evaluation.runs.starting import run_experiment
    from medvcd_sdk.evaluation.runs.writing import Worker

    with progress() as counter:
        result = run_experiment(
            experiment,
            out,
            on_progress=counter("answers"),
            on_retrieval=counter("images read for retrieval"),
        )
    errors = [record.error for record in result.records if record.error]
    if errors and len(errors) == len(result.records):
        raise MedVCDError(f"Every answer in {out} failed. The first: {errors[0]}")
    say_failures(errors)
    for name, dataset in result.manifest["settings"]["datasets"].items():
        print(f"{name}: {dataset['items']} items")
    say_kept_defaults(out)
    rest = f"{result.missing} are left" if result.missing else "none is left"
    print(f"{out} holds {len(result.records)} answers; {len(errors)} failed, and {rest}.")
    if result.missing and Worker.from_environment().count == 1:
        methods = result.manifest["settings"]["methods"]
        counts = Counter(record.method for record in result.records)
        each = result.manifest["expected_answers"] // len(methods)
        raise UnfinishedError(
            "The run has unfinished methods that this command did not name. To finish them, name "
            f"them in --methods: {', '.join(label for label in methods if counts[label] < each)}."
        )


def say_failures(errors: Iterable[str]) -> None:
    """Print the first few that differ."""
    for error in list(dict.fromkeys(errors))[:_FAILURES_SHOWN]:
        print(f"failed: {error}", file=sys.stderr)


def say_kept_defaults(folder: Path) -> None:
    """Name the defaults that a run began under, where they have changed since."""
    from medvcd_sdk.evaluation.runs.calls import write_call
    from medvcd_sdk.evaluation.runs.defaults import RecordedMethods
    from medvcd_sdk.evaluation.runs.folder import read_manifest

    begun = RecordedMethods.of(read_manifest(folder.expanduser()))
    for name in begun.defaults:
        if kept := begun.kept_defaults(name):
            print(
                f"note: In {folder}, {name} keeps its earlier defaults: {write_call(name, kept)}.",
                file=sys.stderr,
            )


def read_experiment(given: dict[str, Any]) -> "Experiment":
    """The config file, with a command's parameters on top."""
    from medvcd_sdk.evaluation.runs.config import Dataset, Experiment, Model, read_config

    given = {name: value for name, value in given.items() if value not in (None, (), [])}
    settings = read_config(given["config"]) if "config" in given else {}
    if "model" in given:
        settings["models"] = [{"source": source} for source in given["model"]]
    if "data" in given:
        settings["datasets"] = [{"data": given["data"]}]
    if not (settings.get("models") and settings.get("datasets")):
        raise OptionError("Name a model and a dataset, with --model and --data or in a config.")
    tables = {
        "processor_kwargs": literals(given.pop("processor", ())),
        "generate": literals(given.pop("generate", ())),
        "prompts": {"system": given.pop("system")} if "system" in given else {},
        "parts": pairs(given.pop("model_part", ())),
        "columns": pairs(given.pop("column", ())),
        "where": pairs(given.pop("where", ())),
    }
    if "seeds" in given:
        given["seeds"] = given["seeds"].replace(",", " ").split()
    places: list[tuple[Any, list[dict[str, Any]]]] = [
        (Experiment, [settings]),
        (Model, settings["models"]),
        (Dataset, settings["datasets"]),
    ]
    for schema, entries in places:
        for entry in entries:
            entry |= {name: given[name] for name in schema.model_fields if name in given}
            for name in schema.model_fields:
                if tables.get(name) and isinstance(entry.get(name, {}), dict):
                    entry[name] = entry.get(name, {}) | tables[name]
    return Experiment(**settings)


@contextmanager
def progress() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Makes named counters: a bar on a terminal, or else a line now and then."""
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from medvcd_sdk.evaluation.runs.writing import Worker

    # They would fight ours, and litter a log. transformers, imported later, follows suit.
    disable_progress_bars()
    console, worker = Console(stderr=True), Worker.from_environment()
    drawn = console.is_terminal and worker.count == 1  # Workers would draw over each other.
    name = f"worker {worker.rank}: " if worker.count > 1 else ""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bars = Progress(*columns, console=console, disable=not drawn, speed_estimate_period=900)

    def counter(what: str) -> Callable[[int, int], None]:
        task, logged = bars.add_task(what.capitalize(), visible=False), -float("inf")

        def update(made: int, total: int) -> None:
            nonlocal logged
            bars.update(task, completed=made, total=total, visible=True)
            if not drawn and (made == total or time.monotonic() - logged > _LOG_EVERY_SECONDS):
                logged, left = time.monotonic(), bars.tasks[task].time_remaining
                eta = f", {timedelta(seconds=left)} left" if left else ""
                print(f"{name}{made} of {total} {what}{eta}", file=sys.stderr)

        return update

    with bars:
        yield counter
