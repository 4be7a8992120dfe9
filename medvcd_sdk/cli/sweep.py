"""`medvcd sweep`."""

from pathlib import Path
from typing import Annotated

import typer


def sweep(
    types: Annotated[
        list[str] | None, typer.Argument(help="Model types, such as qwen3_vl. Default: all.")
    ] = None,
    update: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            writable=True,
            help="A Markdown page whose support table to replace.",
        ),
    ] = None,
) -> None:
    """Run the conformance check on a tiny random model of each type in transformers."""
    import transformers
    from rich.console import Console
    from rich.progress import track

    from medvcd_sdk.errors import OptionError
    from medvcd_sdk.files import replace_file
    from medvcd_sdk.plugin.registry import unknown
    from medvcd_sdk.testing.catalogue import MODEL_TYPES
    from medvcd_sdk.testing.sweep import SweepOutcome, check_type, support_table, with_table

    if strangers := [name for name in types or [] if name not in MODEL_TYPES]:
        raise unknown("model type", strangers[0], MODEL_TYPES)
    if update and types:
        raise OptionError("--update replaces the whole table, so it takes no model types.")
    if update:
        with_table(update.read_bytes(), "")  # A page without markers is refused now.
    transformers.logging.set_verbosity_error()  # Shrunken configs draw many warnings.
    chosen = track(types or MODEL_TYPES, "Checking", console=Console(stderr=True))
    results = [check_type(model_type) for model_type in chosen]
    print(table := support_table(results))
    if update:
        replace_file(update, with_table(update.read_bytes(), table))
    raise typer.Exit(any(result.outcome is SweepOutcome.FAILS for result in results))
