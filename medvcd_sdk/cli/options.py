"""Options and progress displays that several commands share."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.errors import OptionError

if TYPE_CHECKING:
    from medvcd_sdk.plugin.registry import MethodSpec
    from medvcd_sdk.vlm.model import VLM

Pairs = list[str] | None


def option(panel: str, help: str, *names: str) -> Any:
    """An option that `--help` shows under the heading `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False)


Model = Annotated[str, option("Model", "A Hub id or folder.")]
Revision = Annotated[str | None, option("Model", "A Hub branch or commit.")]
Dtype = Annotated[str | None, option("Model", "float32, bfloat16 or float16.")]
Bits = Annotated[int | None, option("Model", "8 or 4: quantise the decoder as it loads.")]
Lora = Annotated[str | None, option("Model", "A LoRA adapter's folder or Hub id, to apply.")]
DeviceMap = Annotated[str | None, option("Model", "cpu, cuda:0 or auto.")]
Compile = Annotated[bool | None, option("Model", "Compile the decoding step.")]
Draft = Annotated[
    bool | None, option("Model", "Draft tokens from earlier text, and check several a pass (on).")
]
DraftFrom = Annotated[str | None, option("Model", "A table whose `report`s to draft from too.")]
Processor = Annotated[
    Pairs, option("Model", "NAME=VALUE for the processor or its chat template. Repeatable.")
]
Calibration = Annotated[str | None, option("Model", "A file from `medvcd calibrate`.")]
Synonyms = Annotated[str | None, option("Data", "A TOML file of further names for findings.")]
Check = Annotated[
    bool | None, option("Decoding", "Score the claims, and let a calibration revise the report.")
]
Parts = Annotated[Pairs, option("Model", "NAME=FOLDER of weights it lacks, such as its base.")]

# One list, so that forgotten quotes do not put a question's words into a usage error.
Asked = Annotated[
    list[str],
    typer.Argument(
        help="Image files or studies (a DICOM folder, a DICOMDIR, NIfTI), then the question.",
        metavar="IMAGE... QUESTION",
    ),
]
AllowBlank = Annotated[bool, option("Data", "Answer about a blank image.", "--allow-blank")]
Overlays = Annotated[
    bool | None, option("Data", "Draw DICOM overlays. By default, unless de-identified.")
]
Window = Annotated[str | None, option("Data", "A CT window, such as lung or 40,400.")]
Frame = Annotated[int | None, option("Data", "The frame of multi-frame files, from 0.")]
Slices = Annotated[int | None, option("Data", "How many of a study's slices (what fits, to 8).")]
Series = Annotated[str | None, option("Data", "A study's series, by number or description.")]

MethodName = Annotated[
    str, option("Decoding", "A name with any options, such as medvcd(alpha=0.5), or a tuned file.")
]
System = Annotated[str | None, option("Decoding", "The system prompt.")]
Generate = Annotated[Pairs, option("Decoding", "NAME=VALUE, such as num_beams=2. Repeatable.")]
MaxNewTokens = Annotated[int | None, option("Decoding", "The most tokens in an answer.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@cache
def import_library() -> None:
    """Import torch, transformers and the plugins, a fifth sooner for collecting no garbage."""
    gc.disable()
    try:
        from medvcd_sdk.plugin.registry import registry

        registry()
    finally:
        gc.freeze()
        gc.enable()


def pairs(texts: Pairs) -> dict[str, str]:
    """NAME=VALUE options, with each value as text."""
    found = [text.partition("=") for text in texts or ()]
    for name, equals, _ in found:
        if not equals:
            raise OptionError(f"{name!r} has no value. Write NAME=VALUE.")
    return {name.strip(): value.strip() for name, _, value in found}


def literals(texts: Pairs) -> dict[str, Any]:
    """NAME=VALUE options, with each value read as a number, word, list or the like."""
    from medvcd_sdk.evaluation.runs.calls import parse_options

    return parse_options(", ".join(texts or ()))


def generation(given: dict[str, Any]) -> dict[str, Any]:
    """The settings for `generate` among a command's parameters."""
    most = given["max_new_tokens"]
    return literals(given["generate"]) | ({} if most is None else {"max_new_tokens": most})


def one_method(text: str) -> "MethodSpec":
    """The method that `--method` names, or the path of a tuned file."""
    import_library()
    from medvcd_sdk.evaluation.runs.calls import parse_calls
    from medvcd_sdk.plugin.registry import make_method

    if text.endswith(".json"):
        return text
    if len(calls := parse_calls(text)) > 1:
        raise OptionError(f"--method takes one method, and {text!r} gives {len(calls)}.")
    return make_method(calls[0][0], **calls[0][1])


def load_model(given: dict[str, Any], method: "MethodSpec") -> "VLM":
    """The model that a command's parameters name."""
    import_library()
    from transformers.utils.logging import disable_progress_bar

    from medvcd_sdk import evaluation
    from medvcd_sdk.vlm.loading import load

    if not sys.stderr.isatty():
        disable_progress_bar()
    reports = evaluation.read_reports(given["draft_from"]) if given.get("draft_from") else None
    vlm = load(
        given["model"],
        method,
        compile=bool(given.get("compile")),
        draft=given.get("draft") is not False,
        dtype=given.get("dtype"),
        bits=given.get("bits"),
        lora=given.get("lora"),
        device_map=given.get("device_map"),
        revision=given.get("revision"),
        processor_kwargs=literals(given.get("processor")),
        parts=pairs(given.get("model_part")),
        synonyms=given.get("synonyms"),
        calibration=given.get("calibration"),
    )
    if reports:
        vlm.draft_from(reports)
    return vlm


@contextmanager
def status(first: str) -> Iterator[Callable[[str], None]]:
    """Says on stderr what is being done: a spinner on a terminal, else a line for each stage."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        print(first, file=sys.stderr)
        yield lambda stage: print(stage, file=sys.stderr)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(first)
        yield lambda stage: progress.update(task, description=stage)
