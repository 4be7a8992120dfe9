"""`medvcd score`, and the options that `medvcd report` shares with it."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.cli.options import pairs
from medvcd_sdk.errors import OptionError

if TYPE_CHECKING:
    from medvcd_sdk.evaluation.scores import Scores

Paths = Annotated[list[Path], typer.Argument(help="Run folders and other systems' answer files.")]
Data = Annotated[Path | None, typer.Option(help="The dataset that the answer files answer.")]
By = Annotated[
    list[str] | None, typer.Option(help="A column to break the scores down by. Repeatable.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(help="ROLE=NAME, such as id=uid or reply=generated. Repeatable."),
]
Vocabulary = Annotated[
    Path | None, typer.Option(help="The words for each object, for CHAIR on COCO's captions.")
]
Extras = Annotated[
    str,
    typer.Option(
        help="More metrics, with commas: bertscore, chexbert, radgraph, ratescore and chair "
        "download weights; medheval adds MedHEval's own rules for closed questions."
    ),
]
Labels = Annotated[
    list[Path] | None,
    typer.Option(help="Findings of each report, for CHAIR and Recall. Repeatable."),
]
JudgeName = Annotated[
    str | None, typer.Option(help="The model that gives S_h: a Hub id or folder.")
]
JudgeUrl = Annotated[
    str | None,
    typer.Option(help="Send questions, references and replies to this OpenAI-compatible judge."),
]
JudgeCache = Annotated[Path | None, typer.Option(help="A file that keeps the judge's verdicts.")]
BertModel = Annotated[str | None, typer.Option(help="BERTScore's encoder, if not roberta-large.")]
BertLayer = Annotated[int | None, typer.Option(help="The layer of that encoder.")]


def score(
    context: typer.Context,
    paths: Paths,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, from 0 to 1.")] = False,
    data: Data = None,
    by: By = None,
    column: Columns = None,
    vocabulary: Vocabulary = None,
    metrics: Extras = "",
    labels: Labels = None,
    judge: JudgeName = None,
    judge_url: JudgeUrl = None,
    judge_cache: JudgeCache = None,
    bertscore_model: BertModel = None,
    bertscore_layer: BertLayer = None,
) -> None:
    """Score a run folder or an answer file, without the model."""
    scores = read_scores(context.params)
    if as_json:
        print(json.dumps(scores.to_json(), indent=2, allow_nan=False))
    else:
        from medvcd_sdk.evaluation.report.summary import summary

        print(summary(scores))


def read_scores(given: dict[str, Any]) -> "Scores":
    """Scores what a command's parameters name, with progress and remarks on stderr."""
    from rich.console import Console
    from rich.progress import Progress

    from medvcd_sdk.evaluation import scoring
    from medvcd_sdk.evaluation.metrics.judge import Judge
    from medvcd_sdk.evaluation.metrics.selection import Metrics

    if not given["judge"] and (given["judge_url"] or given["judge_cache"]):
        raise OptionError("Name the judge's model too: --judge NAME.")
    extras = given["metrics"].lower().replace(",", " ").split()
    metrics = Metrics(
        extras=[*extras, "bertscore"] if given["bertscore_model"] else extras,
        labels=given["labels"] or (),
        judge=given["judge"] and Judge(given["judge"], given["judge_url"], given["judge_cache"]),
        bertscore_model=given["bertscore_model"] or Metrics.bertscore_model,
        bertscore_layer=given["bertscore_layer"],
        vocabulary=given.get("vocabulary"),
    )
    console = Console(stderr=True)
    # Some metric packages print as they load, which would spoil the JSON.
    with (
        redirect_stdout(sys.stderr),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        progress.add_task("Scoring", total=None)
        scores = scoring.score(
            *given["paths"],
            data=given["data"],
            metrics=metrics,
            by=given.get("by") or (),
            columns=pairs(given.get("column")),
            track=lambda texts, name: progress.track(texts, description=name),
        )
    for remark in scores.remarks:
        print(f"note: {remark}", file=sys.stderr)
    return scores
