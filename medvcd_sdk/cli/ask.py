"""`medvcd ask`, `medvcd demo` and `medvcd list`."""

import json
from dataclasses import MISSING, asdict, fields
from typing import Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli.asked import print_claims, read_asked, say_if_cut
from medvcd_sdk.samples import DEMO_MODEL, demo_image

_DEMO_QUESTION = "Which organs does this scan show?"
_DEMO_REPORT = "The liver and the kidneys are visible. There is a skull fracture and a pacemaker."
_WORTH_SHOWING = 0.99


@options.takes(options.MODEL, options.CALIBRATION, options.SPEED, options.IMAGE)
def ask(
    context: typer.Context,
    asked: options.Asked,
    model: options.Model,
    method: options.MethodName = "medvcd",
    as_json: options.AsJson = False,
    choice: Annotated[
        list[str] | None, options.option("Decoding", "An allowed answer. Repeatable.")
    ] = None,
    threshold: Annotated[
        float | None, options.option("Decoding", "Abstain below this confidence.")
    ] = None,
    template: Annotated[
        str | None, options.option("Decoding", "The prompt, with {question} and any {options}.")
    ] = None,
    check: options.Check = None,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = None,
    generate: options.Generate = None,
    allow_blank: options.AllowBlank = False,
    synonyms: options.Synonyms = None,
) -> None:
    """Answer a question about one or more images."""
    images, question = read_asked(context.params)
    search: dict[str, Any] = {
        "choices": choice or None,
        "threshold": threshold,
        "template": template,
        "check": check,
        "system": system,
        "slices": context.params["slices"],
    } | options.generation(context.params)
    with options.status("Loading the model") as stage:
        vlm = options.load_model(context.params, options.one_method(method))
        stage("Answering")
        answer = vlm.ask(images, question, allow_blank=allow_blank, **search)
    say_if_cut(answer)
    if as_json:
        studies = map(asdict, answer.shown)
        shown = [each.info if hasattr(each, "info") else next(studies) for each in images]
        record = {
            "model": model,
            "settings": repr(vlm.wrapped.method),
            "image": shown[0],
            "images": shown,
            "note": answer.note,
        }
        print(json.dumps(asdict(answer) | record, indent=2))
        return
    print(answer.text)
    for study in answer.shown:
        print(f"Shown: {study}")
    print_claims(answer.claim_lists(), answer.note)
    if answer.choices and answer.fit is not None:
        for text, share in answer.choices.items():
            print(f"  {share * answer.fit:6.1%}  {text}")
        if answer.fit < _WORTH_SHOWING:
            print(f"  The rest, {1 - answer.fit:.2f} of the probability, is on none of these.")


def demo() -> None:
    """See a small model answer about a real scan, and check a report against it."""
    print(f"Model: {DEMO_MODEL} (0.5 GB, downloaded once)")
    print("It is not a medical model, and is often wrong.")
    print("Image: an abdominal MR slice, from a DICOM file that pydicom ships", flush=True)
    given: dict[str, Any] = {"model": DEMO_MODEL, "processor": ["do_image_splitting=False"]}
    with options.status("Loading the model") as stage:
        vlm = options.load_model(given, "medvcd")
        stage("Answering")
        plain, steered = (
            vlm.ask(demo_image(), _DEMO_QUESTION, method=method, max_new_tokens=96, seed=0)
            for method in ("plain", "medvcd")
        )
        claims = vlm.verify(demo_image(), _DEMO_REPORT)
    print(f"\nQuestion: {_DEMO_QUESTION}\n  Plain: {plain}\n  Med-VCD: {steered}")
    print(f"\nA report whose second sentence is false: {_DEMO_REPORT}")
    print("Its claims, with the least supported first:")
    for claim in sorted(claims, key=lambda claim: claim.support):
        print(f"  {claim.support:.2f}  {claim.thing}")
    print(
        "\nThese figures only rank the claims. `medvcd calibrate` learns probabilities from your "
        "past reports,\nand `medvcd verify --data` then makes a worklist of a day's reports."
    )


def _about(cls: type) -> str:
    line = (cls.__doc__ or "").partition("\n")[0]
    return "" if line.startswith(f"{cls.__name__}(") else line  # A dataclass's own is a signature.


def list_plugins(as_json: options.AsJson = False) -> None:
    """List the installed methods, witnesses, adapters, loaders, dataset formats and metrics."""
    options.import_library()
    from medvcd_sdk.evaluation.plugins import plugins
    from medvcd_sdk.plugin.registry import registry

    found, evaluation = registry(), plugins()
    listing = {
        kind: {
            name: {"about": _about(cls), "from": table.owners[cls]}
            for name, cls in getattr(table, kind).items()
        }
        for table, kinds in (
            (found, ("methods", "witnesses", "adapters", "loaders")),
            (evaluation, ("datasets", "metrics")),
        )
        for kind in kinds
    }
    for name, cls in found.methods.items():
        listing["methods"][name]["options"] = " ".join(
            f.name if f.default is MISSING else f"{f.name}={f.default}" for f in fields(cls)
        )
    if as_json:
        print(
            json.dumps({**listing, "problems": [*found.problems, *evaluation.problems]}, indent=2)
        )
        return
    for kind, entries in listing.items():
        print(f"{kind.capitalize()}:")
        for name, entry in entries.items():
            origin = "" if entry["from"] == "medvcd-sdk" else f" [{entry['from']}]"
            print(f"  {name:<18}{entry['about']}{origin}")
            if entry.get("options"):
                print(f"  {'':<18}{entry['options']}")
