"""`medvcd report`."""

from pathlib import Path
from typing import Annotated

import typer

from medvcd_sdk.cli import score as shared


def report(
    context: typer.Context,
    paths: shared.Paths,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. Default: DIR/report.")
    ] = None,
    data: shared.Data = None,
    metrics: shared.Extras = "",
    labels: shared.Labels = None,
    judge: shared.JudgeName = None,
    judge_url: shared.JudgeUrl = None,
    judge_cache: shared.JudgeCache = None,
    bertscore_model: shared.BertModel = None,
    bertscore_layer: shared.BertLayer = None,
) -> None:
    """Set each method beside plain decoding, in Markdown, CSV, LaTeX and an HTML page."""
    from medvcd_sdk.evaluation.report.writing import check_folder, write_report

    first = paths[0]
    out = out or (first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report"))
    check_folder(out)  # Before the metrics, which can take hours.
    for path in write_report(shared.read_scores(context.params), out):
        print(path)
