"""`medvcd tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli import run as shared
from medvcd_sdk.cli import score as scoring


@options.takes(shared.EXPERIMENT)
def tune(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The settings file to write, ending in .json.")],
    config: shared.Config = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="A figure that `medvcd score` gives, such as accuracy, auroc or rouge_l."
        ),
    ] = None,
    max_risk: Annotated[
        float, typer.Option(help="The error rate to stay under by abstaining.")
    ] = 0.2,
    vocabulary: scoring.Vocabulary = None,
    judge: scoring.JudgeName = None,
    judge_url: scoring.JudgeUrl = None,
) -> None:
    """Pick a method's settings and an abstention threshold on the dev part of a dataset."""
    experiment = shared.read_experiment(context.params)
    from medvcd_sdk.evaluation import tuning
    from medvcd_sdk.evaluation.metrics.judge import Judge
    from medvcd_sdk.evaluation.metrics.selection import Metrics

    metrics = Metrics(vocabulary=vocabulary, judge=Judge(judge, judge_url) if judge else None)
    with shared.progress() as counter:
        found = tuning.tune(
            experiment,
            out,
            metric=metric,
            metrics=metrics,
            max_risk=max_risk,
            on_progress=counter("answers"),
        )
    shared.say_kept_defaults(out.with_suffix(".run"))
    print(_summary(found, out) if found else f"The last worker to finish will write {out}.")


def _summary(found: dict[str, Any], out: Path) -> str:
    plain = "" if found["plain"] is None else f" (plain: {found['plain']:.3f})"
    threshold = (
        f"No threshold: none can be shown to keep errors under {found['max_risk']:.0%} here."
        if found["threshold"] is None
        else f"Threshold {found['threshold']:.3f}: it answers {found['coverage']:.0%} of closed "
        f"questions, and {found['risk']:.0%} of those wrongly."
    )
    return (
        f"Best: {found['label']}, with {found['metric']} "
        f"{found['validation'][found['label']]:.3f}{plain}.\n{threshold}\n"
        "These figures flatter the winner. To measure it, give `medvcd run` the same model and "
        f"data, with --methods {out} --part test."
    )
