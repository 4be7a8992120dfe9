"""`medvcd explain`."""

from pathlib import Path
from typing import Annotated

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli.asked import read_asked, say_if_cut


@options.takes(options.MODEL, options.CALIBRATION, options.IMAGE)
def explain(
    context: typer.Context,
    asked: options.Asked,
    model: options.Model,
    out: Annotated[Path, typer.Option(help="The page to write.", readable=False)] = Path(
        "explanation.html"
    ),
    method: options.MethodName = "medvcd",
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = None,
    generate: options.Generate = None,
    allow_blank: options.AllowBlank = False,
    synonyms: options.Synonyms = None,
) -> None:
    """Write a page that marks what to doubt in the plain answer and in a method's."""
    images, question = read_asked(context.params)
    search = {"system": system, "slices": context.params["slices"]}
    search |= options.generation(context.params)
    with options.status("Loading the model") as stage:
        options.import_library()
        from medvcd_sdk.explain import explain
        from medvcd_sdk.explain.destination import check_destination

        check_destination(out)
        vlm = options.load_model(context.params, options.one_method(method))
        explanation = explain(
            vlm, images, question, allow_blank=allow_blank, on_stage=stage, **search
        )
    print(explanation.save(out))
    say_if_cut(explanation.plain.answer, explanation.steered.answer)
