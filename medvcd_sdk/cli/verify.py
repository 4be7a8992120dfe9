"""`medvcd verify`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.cli import options, run
from medvcd_sdk.cli.asked import print_claims, read_asked
from medvcd_sdk.cli.options import option
from medvcd_sdk.errors import InputError, MedVCDError, OptionError

if TYPE_CHECKING:
    from medvcd_sdk.checking.verifier import Verifier

_MOST_BYTES = 2**16  # More than any text that `verify` takes.
_FOR_ONE_TEXT = {"paths": "IMAGE", "text": "--text", "file": "--file", "as_json": "--json"}
_FOR_A_TABLE = ("out", "images", "column", "where")

ModelIfNeeded = Annotated[
    str | None, option("Model", "A Hub id or folder, unless the calibration needs none.")
]


@options.takes(options.MODEL, options.CALIBRATION, options.IMAGE)
def verify(
    context: typer.Context,
    paths: Annotated[
        list[str] | None, typer.Argument(help="Image files, or a study.", metavar="[IMAGE]...")
    ] = None,
    model: ModelIfNeeded = None,
    text: Annotated[str | None, option("One text", "The text to check, in English.")] = None,
    file: Annotated[
        Path | None, option("One text", "A UTF-8 file that holds it; - is standard input.")
    ] = None,
    data: Annotated[
        Path | None, option("A table", "A table with `image` and `report`, or a run's folder.")
    ] = None,
    images: Annotated[Path | None, option("A table", "The images' folder (the table's).")] = None,
    out: Annotated[
        Path | None, option("A table", "The folder to write. The same command resumes it.")
    ] = None,
    column: Annotated[
        options.Pairs, option("A table", "ROLE=NAME, for image, report, id or patient. Repeatable.")
    ] = None,
    where: Annotated[
        options.Pairs, option("A table", "COLUMN=PATTERN, such as method=plain. Repeatable.")
    ] = None,
    batch_size: Annotated[int, option("A table", "Images at a time (8).")] = 8,
    synonyms: options.Synonyms = None,
    calibrated_for: Annotated[
        str, option("Data", "The claims that 0.5 is a threshold for: objects, everything.")
    ] = "auto",
    as_json: options.AsJson = False,
    allow_blank: options.AllowBlank = False,
) -> None:
    """Check what a report claims about its image. With --data, make a worklist of many reports."""
    given = context.params
    if not (model or given["calibration"]):
        raise OptionError("Name a --calibration, or a --model to ask, or both.")
    if data:
        if wrong := [flag for name, flag in _FOR_ONE_TEXT.items() if given[name]]:
            raise OptionError(f"{wrong[0]} is for one text, and --data for a table. Choose one.")
        _verify_table(given)
    elif wrong := [name for name in _FOR_A_TABLE if given[name]]:
        raise OptionError(f"--{wrong[0]} is for a table. Name one with --data.")
    elif not paths:
        raise InputError("Name the images and their --text or --file, or a table with --data.")
    elif (text is None) == (file is None):
        raise InputError("Give the text to check with either --text or --file.")
    else:
        _verify_text(given, _read(file) if file else text or "")


def _verify_text(given: dict[str, Any], text: str) -> None:
    sources = read_asked(given | {"asked": [*given["paths"], "no question"]})[0]
    with options.status("Loading the model") as stage:
        options.import_library()
        from medvcd_sdk.checking.grounded import check_calibrated_for
        from medvcd_sdk.checking.self_check import read_claims

        # These are refused before the model is loaded.
        check_calibrated_for(given["calibrated_for"])
        read_claims(text, None)
        verifier = load_verifier(given)
        stage("Checking")
        settings = {name: given[name] for name in ("calibrated_for", "allow_blank", "slices")}
        (found,) = verifier.verify_batch([(sources, text)], on_error="raise", **settings)
    if given["as_json"]:
        print(json.dumps({"model": given["model"], **found.to_json()}, indent=2))
        return
    if not found.claims:
        print("The text names nothing to look for in the image.")
    print_claims(found.claim_lists(), found.note)


def _verify_table(given: dict[str, Any]) -> None:
    if not given["out"]:
        raise OptionError("Name the folder to write with --out.")
    data, images, out = (
        given[name] and Path(given[name]).expanduser() for name in ("data", "images", "out")
    )
    with options.status("Reading the table") as stage:
        options.import_library()
        from medvcd_sdk.calibration import read_calibration
        from medvcd_sdk.checking.calibrated import witness_that_needs_the_model
        from medvcd_sdk.evaluation.reviewing.checking import Checking
        from medvcd_sdk.evaluation.reviewing.folder import ReviewFolder
        from medvcd_sdk.evaluation.reviewing.pairs import ImageOptions, read_pairs
        from medvcd_sdk.evaluation.reviewing.steps import review
        from medvcd_sdk.evaluation.runs.folder import UnfinishedError

        columns, where = options.pairs(given["column"]), options.pairs(given["where"])
        source = read_pairs(
            data, images, columns, where, ImageOptions(*map(given.get, ImageOptions._fields))
        )
        (folder := ReviewFolder(out)).check(source.pairs)
        by_calibration = given["calibration"] and given["calibrated_for"] == "auto"
        if by_calibration and not witness_that_needs_the_model(
            read_calibration(given["calibration"])
        ):
            given = given | {"model": None}
        stage("Loading the model" if given["model"] else "Loading the witnesses, and no model")
        settings = (given[name] for name in ("calibrated_for", "allow_blank", "batch_size"))
        checking = Checking(load_verifier(given), folder, *settings)
    with run.progress() as counter:
        made = review(checking, source, counter("reports"))
    for remark in source.remarks:
        print(remark, file=sys.stderr)
    run.say_failures(made.failures)
    unjudged = f"{made.unjudged} could not be judged by the calibration, and " * bool(
        by_calibration
    )
    print(f"Of {made.reports} reports, {unjudged}{len(made.failures)} failed. Open {made.page}")
    if len(made.failures) == made.reports:
        raise MedVCDError(f"Every row failed. The first: {made.failures[0]}")
    if made.retryable:
        raise UnfinishedError(
            f"The images of {made.retryable} rows could not be read. Once they can, the same "
            "command checks those rows."
        )


def load_verifier(given: dict[str, Any]) -> "Verifier":
    """What a command's parameters name: a model, or else only a calibration's witnesses."""
    if given["model"]:
        return options.load_model(given, "plain").verifier
    if given["synonyms"]:
        raise OptionError("A calibration holds its own synonyms. Leave --synonyms out.")
    options.import_library()
    from transformers.utils.logging import disable_progress_bar

    from medvcd_sdk.checking import verifier

    disable_progress_bar()
    return verifier.load_verifier(given["calibration"])


def _read(file: Path) -> str:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.expanduser().open("rb") as stream:
            held = stream.read(_MOST_BYTES + 1)
        if len(held) > _MOST_BYTES:
            raise InputError("The file is too long. Verify it in parts.")
        return held.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"The file of text cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError("The file is not UTF-8 text. Save it as that.") from None
