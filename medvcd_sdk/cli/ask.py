"""`medvcd ask`, `medvcd demo` and `medvcd list`."""

import json
import sys
from dataclasses import MISSING, asdict, fields
from typing import Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.samples import DEMO_MODEL, demo_image

_DEMO_QUESTION = "What kind of medical scan is this, and what part of the body does it show?"


def ask(
    context: typer.Context,
    image: options.Image,
    question: options.Words,
    model: options.Model,
    method: options.MethodName = "medvcd",
    as_json: options.AsJson = False,
    choice: Annotated[
        list[str] | None, options.option("Decoding", "An allowed answer. Repeatable.")
    ] = None,
    threshold: Annotated[
        float | None, options.option("Decoding", "Abstain below this confidence.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = None,
    generate: options.Generate = None,
    window: options.Window = None,
    frame: options.Frame = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device_map: options.DeviceMap = None,
    compile: options.Compile = None,
    processor: options.Processor = None,
    model_part: options.Parts = None,
) -> None:
    """Answer a question about an image."""
    picture = options.read_picture(image, context.params)
    search: dict[str, Any] = {
        "choices": choice or None,
        "threshold": threshold,
    } | options.generation(context.params)
    with options.status("Loading the model") as stage:
        vlm = options.load_model(context.params, options.one_method(method))
        stage("Answering")
        answer = vlm.ask(picture, " ".join(question), **search)
    if as_json:
        asked = {"model": model, "settings": repr(vlm.wrapped.method), "image": picture.info}
        print(json.dumps(asdict(answer) | asked, indent=2))
        return
    print(answer.text)
    for text, probability in (answer.choices or {}).items():
        print(f"  {probability:6.1%}  {text}")
    if answer.stop_reason == "length":
        print("The answer was cut short. Raise --max-new-tokens for the rest.", file=sys.stderr)


def demo() -> None:
    """See a small model answer about a real scan, plainly and with Med-VCD."""
    print(f"Model: {DEMO_MODEL} (0.5 GB, downloaded once)")
    print("It is not a medical model, and its answers are often wrong. This shows the mechanics.")
    print("Image: an abdominal MR slice, from a DICOM file that pydicom ships")
    print(f"Question: {_DEMO_QUESTION}", flush=True)
    given: dict[str, Any] = {"model": DEMO_MODEL, "processor": ["do_image_splitting=False"]}
    with options.status("Loading the model") as stage:
        vlm = options.load_model(given, "medvcd")
        answers = {}
        for title, method in (("Plain", "plain"), ("Med-VCD", "medvcd")):
            stage(f"Answering: {title}")
            answers[title] = vlm.ask(demo_image(), _DEMO_QUESTION, method=method, max_new_tokens=96)
    for title, answer in answers.items():
        print(f"\n{title}: {answer.text}")


def _about(cls: type) -> str:
    line = (cls.__doc__ or "").partition("\n")[0]
    return "" if line.startswith(f"{cls.__name__}(") else line  # A dataclass's own is a signature.


def list_plugins(as_json: options.AsJson = False) -> None:
    """List the installed methods, adapters and checkpoint loaders."""
    options.import_library()
    from medvcd_sdk.plugin.registry import registry

    found = registry()
    listing = {
        kind: {
            name: {"about": _about(cls), "from": found.owners[cls]}
            for name, cls in getattr(found, kind).items()
        }
        for kind in ("methods", "adapters", "loaders")
    }
    for name, cls in found.methods.items():
        listing["methods"][name]["options"] = " ".join(
            f.name if f.default is MISSING else f"{f.name}={f.default}" for f in fields(cls)
        )
    if as_json:
        print(json.dumps({**listing, "problems": found.problems}, indent=2))
        return
    for kind, entries in listing.items():
        print(f"{kind.capitalize()}:")
        for name, entry in entries.items():
            origin = "" if entry["from"] == "medvcd-sdk" else f" [{entry['from']}]"
            print(f"  {name:<18}{entry['about']}{origin}")
            if entry.get("options"):
                print(f"  {'':<18}{entry['options']}")
