"""One HTML page that loads nothing and runs no script."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from medvcd_sdk.evaluation.report.comparison import Arm
from medvcd_sdk.evaluation.report.documents import Study
from medvcd_sdk.evaluation.report.plots import plots
from medvcd_sdk.evaluation.report.tables import DIFFERENCE, LEGEND

CHANGES_SHOWN = 100


def page(studies: Sequence[Study], notes: Sequence[str], arms: Mapping[str, list[Arm]]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files("medvcd_sdk.evaluation.report").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        studies=studies,
        notes=notes,
        arms=arms,
        figures={title: list(_figures(each)) for title, each in arms.items()},
        legend=LEGEND,
        difference=DIFFERENCE,
        shown=CHANGES_SHOWN,
    )


def _figures(arms: list[Arm]) -> Iterator[tuple[str, str]]:
    for model in dict.fromkeys(arm.first.model for arm in arms):
        for caption, image in plots([arm for arm in arms if arm.first.model == model]):
            yield f"{model}. {caption}", b64encode(image).decode()
