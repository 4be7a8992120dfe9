"""Options and progress displays that several commands share."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.errors import OptionError

if TYPE_CHECKING:
    from medvcd_sdk.plugin.registry import MethodSpec
    from medvcd_sdk.vlm.model import VLM

Pairs = list[str] | None
Command = Callable[..., None]


def option(panel: str, help: str, *names: str) -> Any:
    """An option that `--help` shows under the heading `panel`."""
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False)


Model = Annotated[str, option("Model", "A Hub id or folder.")]
Synonyms = Annotated[str | None, option("Data", "A TOML file of further names for findings.")]
Check = Annotated[
    bool | None, option("Decoding", "Score the claims, and let a calibration revise the report.")
]

# One list, so that forgotten quotes do not put a question's words into a usage error.
Asked = Annotated[
    list[str],
    typer.Argument(
        help="Image files or studies (a DICOM folder, a DICOMDIR, NIfTI), then the question.",
        metavar="IMAGE... QUESTION",
    ),
]
Window = Annotated[str | None, option("Data", "A CT window, such as lung or 40,400.")]
AllowBlank = Annotated[bool, option("Data", "Answer about a blank image.", "--allow-blank")]

MethodName = Annotated[
    str, option("Decoding", "A name with any options, such as medvcd(alpha=0.5), or a tuned file.")
]
System = Annotated[str | None, option("Decoding", "The system prompt.")]
Generate = Annotated[Pairs, option("Decoding", "NAME=VALUE, such as num_beams=2. Repeatable.")]
MaxNewTokens = Annotated[int | None, option("Decoding", "The most tokens in an answer.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Group = dict[str, Any]
"""Options that commands share, by name. Each is None unless it is given."""

MODEL: Group = {
    "revision": Annotated[str | None, option("Model", "A Hub branch or commit.")],
    "dtype": Annotated[str | None, option("Model", "float32, bfloat16 or float16.")],
    "bits": Annotated[int | None, option("Model", "8 or 4: quantise the decoder as it loads.")],
    "lora": Annotated[str | None, option("Model", "A LoRA adapter's folder or Hub id, to apply.")],
    "device_map": Annotated[str | None, option("Model", "cpu, cuda:0 or auto.")],
    "processor": Annotated[
        Pairs, option("Model", "NAME=VALUE for the processor or its chat template. Repeatable.")
    ],
    "model_part": Annotated[
        Pairs, option("Model", "NAME=FOLDER of weights it lacks, such as its base.")
    ],
}
CALIBRATION: Group = {
    "calibration": Annotated[str | None, option("Model", "A file from `medvcd calibrate`.")]
}
SPEED: Group = {
    "compile": Annotated[bool | None, option("Model", "Compile the decoding step.")],
    "draft": Annotated[
        bool | None, option("Model", "Speculative decoding, with drafts from earlier text (on).")
    ],
    "draft_from": Annotated[str | None, option("Model", "A table of reports to draft from too.")],
}
IMAGE: Group = {
    "window": Window,
    "frame": Annotated[int | None, option("Data", "The frame of multi-frame files, from 0.")],
    "slices": Annotated[
        int | None, option("Data", "How many of a study's slices (what fits, up to 8).")
    ],
    "series": Annotated[str | None, option("Data", "A study's series, by number or description.")],
    "overlays": Annotated[
        bool | None, option("Data", "Draw DICOM overlays. By default, unless de-identified.")
    ],
}


def takes(*groups: Group) -> Callable[[Command], Command]:
    """Gives a command these options too. It finds their values in `context.params`."""
    shared = {name: annotation for group in groups for name, annotation in group.items()}

    def add(command: Command) -> Command:
        own = signature(command)

        @wraps(command)
        def run(**given: Any) -> None:
            command(**{name: given[name] for name in own.parameters})

        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in shared.items()
        ]
        vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *added])
        run.__annotations__ = command.__annotations__ | shared
        return run

    return add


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
