"""`medvcd bench`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.errors import OptionError
from medvcd_sdk.samples import DEMO_MODEL, demo_image

if TYPE_CHECKING:
    from medvcd_sdk.bench.measuring import TimedArm
    from medvcd_sdk.bench.workloads import Work
    from medvcd_sdk.vlm.model import VLM

_INTERFACES = ("run", "verify", "serve")
_WORKS = ("report", "answers", "decoding", "question", "dataset")
_QUESTION = "Is this an image of the abdomen? Answer yes or no."


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(help=help, min=least, rich_help_panel="Work")


@options.takes(options.MODEL, options.CALIBRATION, options.SPEED)
def bench(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A Hub id or folder.")] = DEMO_MODEL,
    methods: Annotated[
        str, typer.Option("--methods", "--method", help="Names with commas, or all.")
    ] = "medvcd",
    work: Annotated[
        str,
        typer.Option(
            help="report: a fixed number of tokens, from the image file. answers: the same, each "
            "to its own end. decoding: a report, with the image already encoded. question: one "
            "yes/no question. dataset: rows of --data.",
            rich_help_panel="Work",
        ),
    ] = "report",
    through: Annotated[
        list[str] | None,
        options.option("Work", "run, verify or serve: time answers that way too. Repeatable."),
    ] = None,
    question: Annotated[str | None, options.option("Work", "For report and answers.")] = None,
    beams: Annotated[list[int] | None, _count("Repeatable. Default: 1.")] = None,
    prompt_tokens: Annotated[int, _count("For decoding: add text up to this length.")] = 350,
    new_tokens: Annotated[list[int] | None, _count("Repeatable. Default: 160.")] = None,
    batch: Annotated[list[int] | None, _count("Rows at once. Repeatable. Default: 1.")] = None,
    after: Annotated[int, _count("Answer so many other --images first.", least=0)] = 0,
    repeats: Annotated[int, _count("Timed runs of each arm.")] = 3,
    memory: Annotated[bool, typer.Option(help="Measure peak memory, in one more run.")] = True,
    data: Annotated[Path | None, options.option("Data", "A dataset file.")] = None,
    images: Annotated[
        Path | None,
        options.option(
            "Data", "Its images' folder. Without --data, each run is on new images from there."
        ),
    ] = None,
    limit: Annotated[int, _count("The first rows of --data that have their image.")] = 100,
    as_json: options.AsJson = False,
) -> None:
    """Time and peak memory on this machine, as ratios to the model's own `generate`."""
    if work not in _WORKS or (work == "dataset") != (data is not None):
        raise OptionError(f"--work is one of {', '.join(_WORKS)}; dataset goes with --data.")
    if not set(through or ()) <= set(_INTERFACES):
        raise OptionError(f"--through is one of {', '.join(_INTERFACES)}.")
    if through and not (work == "answers" and images and not beams):
        raise OptionError("--through goes with --work answers and --images, and without --beams.")
    if after and not (work in ("report", "answers") and images):
        raise OptionError("--after goes with --images, for --work report or answers.")
    given = dict(context.params)
    if not given["processor"] and "SmolVLM" in model:
        # Its default of 17 tiles alone is over 1,100 tokens.
        five_tiles = work == "decoding" and prompt_tokens >= 350
        given["processor"] = [
            "size={'longest_edge': 1024}" if five_tiles else "do_image_splitting=False"
        ]
    with options.status("Loading the model") as stage, TemporaryDirectory() as folder:
        from medvcd_sdk.bench import table, workloads
        from medvcd_sdk.bench.measuring import compare

        chosen = _methods(methods, with_plain=bool(given["compile"]) and not after)
        cells = list(product(beams or [1], new_tokens or [160], batch or [1]))
        works = [_work(given, Path(folder), *cell) for cell in cells]
        vlm = options.load_model(given, "plain")
        chosen = [method.with_prompter(vlm.prompter) for method in chosen]
        results = []
        for (width, tokens, rows), asked in zip(cells, works, strict=True):
            with ExitStack() as servers:
                if work == "decoding":
                    inputs = workloads.report_prompt(vlm, demo_image(), prompt_tokens, rows)
                    title = f"{rows} × ({inputs['input_ids'].shape[1]} + {tokens} tokens)"
                    arms = workloads.decoding_arms(
                        vlm.wrapped, inputs, chosen, new_tokens=tokens, beams=width
                    )
                else:
                    most = "" if work == "report" else "up to "
                    title = f"{len(asked.rounds[0])} × {most}{tokens} tokens, from the image file"
                    arms = workloads.stock_arms(vlm, asked)
                    arms += workloads.answering_arms(vlm, asked, chosen)
                    arms += [_arm_through(way, vlm, asked, given, servers) for way in through or ()]
                title += ", greedy" if width == 1 else f", {width} beams"
                results += compare(
                    title, arms, vlm.model, repeats=repeats, memory=memory, on_run=stage
                )
    setting = {"model": model, "processor": given["processor"], **table.machine(vlm.model)}
    if as_json:
        print(json.dumps({**setting, "results": list(map(asdict, results))}, indent=2))
    else:
        print(table.render(setting, results))


def _work(given: dict[str, Any], scratch: Path, beams: int, tokens: int, rows: int) -> "Work":
    from medvcd_sdk.asking.answer import Question
    from medvcd_sdk.bench.workloads import REQUEST, Work

    search: dict[str, Any] = {"max_new_tokens": tokens, "num_beams": beams}
    images = given["images"] and Path(given["images"]).expanduser()
    if given["work"] == "dataset":
        return Work([_rows(Path(given["data"]), images, given["limit"])], rows, search)
    if given["work"] == "question":
        return Work([[Question(demo_image(), _QUESTION)]], rows, search)
    if given["work"] == "report":
        search |= {"eos_token_id": None, "stop_strings": None}
    text, runs = given["question"] or REQUEST, given["repeats"] + given["memory"]
    if not images:
        return Work([[Question(f, text) for f in _different_images(scratch, rows)]], rows, search)
    files = sorted(each for each in images.glob("[!.]*") if each.is_file())
    if len(files) < (needed := (runs + 1) * rows + given["after"]):
        raise OptionError(
            f"Each run needs new images, {needed} in all, and {images} has {len(files)}. Add some, "
            "or lower --repeats, --batch or --after."
        )
    fresh = (Question(file, text) for file in files)
    trial, *rounds = (list(islice(fresh, rows)) for _ in range(runs + 1))
    return Work(rounds, rows, search, list(islice(fresh, given["after"])), trial)


def _arm_through(
    way: str, vlm: "VLM", work: "Work", given: dict[str, Any], servers: ExitStack
) -> "TimedArm":
    """Under the first of the methods."""
    from medvcd_sdk.bench import interfaces
    from medvcd_sdk.evaluation.runs.calls import parse_calls, write_call

    named = given["methods"]
    method = "medvcd" if named == "all" else write_call(*parse_calls(named)[0])
    if way == "run":
        return interfaces.run_arm(vlm, work, given["model"], method)
    if way == "verify":
        return interfaces.verify_arm(vlm, work)
    flags = ["--method", method]
    for name in ("model", *options.MODEL, *options.SPEED):
        flag, value = name.replace("_", "-"), given[name]
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value:
            values = value if isinstance(value, list | tuple) else [value]
            flags += [f"--{flag}={each}" for each in values]
    return servers.enter_context(interfaces.server_arm(work, flags))


def _different_images(folder: Path, count: int) -> list[Path]:
    """The demo's scan, turned a little further in each file, so that no two share an encoding."""
    from medvcd_sdk.images import read_image

    files = [folder / f"{index}.jpg" for index in range(count)]
    for index, file in enumerate(files):
        read_image(demo_image()).resize((1024, 1024)).rotate(index / 4).save(file)
    return files


def _methods(text: str, *, with_plain: bool) -> list[Any]:
    from medvcd_sdk.evaluation.runs.calls import parse_calls
    from medvcd_sdk.plugin.registry import make_method, registry

    calls = [(name, {}) for name in registry().methods] if text == "all" else parse_calls(text)
    methods = [make_method(name, **settings) for name, settings in calls]
    names = [method.name for method in methods]
    if len(set(names)) < len(names):
        raise OptionError("--methods names a method twice. Time one setting of it at a time.")
    return methods + [make_method("plain")] * (with_plain and "plain" not in names)


def _rows(data: Path, images: Path | None, limit: int) -> list[Any]:
    from medvcd_sdk.asking.answer import Question
    from medvcd_sdk.evaluation.datasets.prompts import write_prompt
    from medvcd_sdk.evaluation.runs.config import Dataset
    from medvcd_sdk.evaluation.runs.selection import select

    dataset = Dataset(data=data, name=data.stem, images=images, skip_missing=True, limit=limit)
    return [Question(list(item.sources), write_prompt(item)) for item in select(dataset).items]
