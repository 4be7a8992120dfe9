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
    images: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="The images' folder, if it has moved or no run records it.",
        ),
    ] = None,
    no_images: Annotated[bool, typer.Option("--no-images", help="Show no image.")] = False,
    latex_row: Annotated[
        list[str] | None, typer.Option(help="A method or model for report.tex. Repeatable.")
    ] = None,
    latex_columns: Annotated[
        str, typer.Option(help="The metrics for report.tex, as accuracy,accuracy_vs_plain,f1.")
    ] = "",
    data: shared.Data = None,
    by: shared.By = None,
    column: shared.Columns = None,
    vocabulary: shared.Vocabulary = None,
    metrics: shared.Extras = "",
    labels: shared.Labels = None,
    judge: shared.JudgeName = None,
    judge_url: shared.JudgeUrl = None,
    judge_cache: shared.JudgeCache = None,
    bertscore_model: shared.BertModel = None,
    bertscore_layer: shared.BertLayer = None,
) -> None:
    """Say what won, and write a page of every answer, with tables and plots for a paper."""
    from medvcd_sdk.evaluation.report.writing import check_folder, write_report

    first = paths[0]
    out = (
        out.expanduser()
        if out
        else (first / "report" if first.is_dir() else first.with_name(f"{first.stem}-report"))
    )
    check_folder(out)  # Before the metrics, which can take hours.
    written = write_report(
        shared.read_scores(context.params),
        out,
        images=images,
        show_images=not no_images,
        latex_rows=latex_row or (),
        latex_columns=latex_columns.lower().replace(",", " ").split(),
    )
    for path in dict.fromkeys(each if each.parent == out else each.parent for each in written):
        print(path)
