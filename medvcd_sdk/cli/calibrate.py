"""`medvcd calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli.options import option
from medvcd_sdk.cli.run import progress


@options.takes(options.MODEL)
def calibrate(
    context: typer.Context,
    model: options.Model,
    data: Annotated[
        Path, option("Data", "A table of past cases: `image`, and `report` or labels.")
    ],
    question: Annotated[str, option("Decoding", "How you ask the model for a report.")],
    out: Annotated[Path, option("Output", "The file to write, such as site.calibration.")],
    holdout: Annotated[
        Path | None,
        option("Data", "Cases that the model was not trained on (a quarter of --data)."),
    ] = None,
    images: Annotated[Path | None, option("Data", "The images' folder (the table's).")] = None,
    witness: Annotated[
        list[str] | None,
        option(
            "Witnesses", "An image encoder, a table of scores, words:MODEL or answers. Repeatable."
        ),
    ] = None,
    own_features: Annotated[
        bool, option("Witnesses", "Probe the model's own image features too (yes).")
    ] = True,
    risk: Annotated[
        float | None, option("Witnesses", "The most that passed claims may be false, as in 0.05.")
    ] = None,
    column: Annotated[
        options.Pairs, option("Data", "ROLE=NAME, for image, report or patient. Repeatable.")
    ] = None,
    synonyms: options.Synonyms = None,
    window: options.Window = None,
    batch_size: Annotated[int, option("Decoding", "Images at a time (16).")] = 16,
    max_new_tokens: Annotated[int, option("Decoding", "The most tokens in a report (256).")] = 256,
) -> None:
    """Learn from past images and reports how likely each finding is. Run it again to resume."""
    with options.status("Loading the model"):
        vlm = options.load_model(context.params, "plain")
        from medvcd_sdk.evaluation.calibrating import steps

    with progress() as counter:
        made = steps.calibrate(
            vlm,
            data,
            question=question,
            out=out,
            holdout=holdout,
            images=images,
            witnesses=witness or (),
            own_features=own_features,
            risk=risk,
            columns=options.pairs(column),
            window=window,
            batch_size=batch_size,
            max_new_tokens=max_new_tokens,
            on_progress=counter("images"),
        )
    print(*made.summary, f"Wrote {made.path}. {made.page} says what it can judge.", sep="\n")
