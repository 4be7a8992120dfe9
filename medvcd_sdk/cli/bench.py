"""`medvcd bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.errors import OptionError
from medvcd_sdk.samples import DEMO_MODEL, demo_image

_WORKS = ("report", "decoding", "question", "dataset")
_QUESTION = "Is this an image of the abdomen? Answer yes or no."


def _count(help: str) -> Any:
    return typer.Option(help=help, min=1, rich_help_panel="Work")


def bench(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A Hub id or folder.")] = DEMO_MODEL,
    methods: Annotated[
        str, typer.Option("--methods", "--method", help="Names with commas, or all.")
    ] = "medvcd",
    work: Annotated[
        str,
        typer.Option(
            help="report: a fixed number of tokens, from the image file. decoding: the same, with "
            "the image already encoded. question: one yes/no question. dataset: rows of --data.",
            rich_help_panel="Work",
        ),
    ] = "report",
    beams: Annotated[list[int] | None, _count("Repeatable. Default: 1.")] = None,
    prompt_tokens: Annotated[int, _count("For decoding: add text up to this length.")] = 350,
    new_tokens: Annotated[int, _count("Exactly; for questions, at most.")] = 160,
    batch: Annotated[int, _count("Prompts that stock `generate` takes at once.")] = 1,
    repeats: Annotated[int, _count("Timed runs of each arm.")] = 3,
    memory: Annotated[bool, typer.Option(help="Measure peak memory, in one more run.")] = True,
    data: Annotated[Path | None, options.option("Data", "A dataset file.")] = None,
    images: Annotated[Path | None, options.option("Data", "Its images' folder.")] = None,
    limit: Annotated[int, _count("The first rows of --data that have their image.")] = 100,
    as_json: options.AsJson = False,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    lora: options.Lora = None,
    device_map: options.DeviceMap = None,
    compile: options.Compile = None,
    draft: options.Draft = None,
    draft_from: options.DraftFrom = None,
    processor: options.Processor = None,
    model_part: options.Parts = None,
    calibration: options.Calibration = None,
) -> None:
    """Time and peak memory on this machine, as ratios to the model's own `generate`."""
    if work not in _WORKS or (work == "dataset") != (data is not None):
        raise OptionError(f"--work is one of {', '.join(_WORKS)}; dataset goes with --data.")
    given = dict(context.params)
    if not processor and "SmolVLM" in model:
        # Its default of 17 tiles alone is over 1,100 tokens.
        five_tiles = work == "decoding" and prompt_tokens >= 350
        given["processor"] = [
            "size={'longest_edge': 1024}" if five_tiles else "do_image_splitting=False"
        ]
    with options.status("Loading the model") as stage, TemporaryDirectory() as folder:
        from medvcd_sdk.bench import table, workloads
        from medvcd_sdk.bench.measuring import compare
        from medvcd_sdk.vlm.answer import Question

        chosen = _methods(methods, with_plain=bool(compile))
        questions = _rows(data, images, limit) if data else [Question(demo_image(), _QUESTION)]
        search: dict[str, Any] = {"max_new_tokens": new_tokens}
        if work == "report":
            files = _different_images(Path(folder), batch)
            questions = [Question(file, workloads.REQUEST) for file in files]
            search |= {"eos_token_id": None, "stop_strings": None}
        vlm = options.load_model(given, "plain")
        chosen = [method.with_prompter(vlm.prompter) for method in chosen]
        results = []
        for width in beams or [1]:
            kind = "greedy" if width == 1 else f"{width} beams"
            if work == "decoding":
                inputs = workloads.report_prompt(vlm, demo_image(), prompt_tokens, batch)
                title = f"{batch} × ({inputs['input_ids'].shape[1]} + {new_tokens} tokens)"
                arms = workloads.decoding_arms(
                    vlm.wrapped, inputs, chosen, new_tokens=new_tokens, beams=width
                )
            else:
                title = f"{len(questions)} × {work}, from the image file"
                arms = workloads.answering_arms(
                    vlm, questions, chosen, batch, **search, num_beams=width
                )
            results += compare(
                f"{title}, {kind}", arms, vlm.model, repeats=repeats, memory=memory, on_run=stage
            )
    setting = {"model": model, "processor": given["processor"], **table.machine(vlm.model)}
    if as_json:
        print(json.dumps({**setting, "results": list(map(asdict, results))}, indent=2))
    else:
        print(table.render(setting, results))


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
    from medvcd_sdk.evaluation.datasets.prompts import write_prompt
    from medvcd_sdk.evaluation.runs.config import Dataset
    from medvcd_sdk.evaluation.runs.selection import select
    from medvcd_sdk.vlm.answer import Question

    dataset = Dataset(data=data, name=data.stem, images=images, skip_missing=True, limit=limit)
    return [Question(list(item.sources), write_prompt(item)) for item in select(dataset).items]
