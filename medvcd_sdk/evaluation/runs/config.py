"""An experiment as the user states it, in Python or in a TOML file."""

import json
import os
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from medvcd_sdk.asking.messages import read_template, with_paths
from medvcd_sdk.errors import InputError, OptionError
from medvcd_sdk.evaluation.datasets import hub
from medvcd_sdk.evaluation.datasets.prompts import TEMPLATES
from medvcd_sdk.evaluation.datasets.tables import read_text
from medvcd_sdk.evaluation.items import Kind

MAX_NEW_TOKENS: dict[Kind, int] = {"yes_no": 32, "choice": 32, "open": 256, "report": 512}

_PLACES = ("source", "lora", "calibration", "draft_from", "encoder", "data", "images")
_UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Model(_Settings):
    """The arguments of `medvcd_sdk.load`, and a name for the tables."""

    source: str
    name: str
    revision: str | None = None
    dtype: str | None = None
    bits: Literal[4, 8] | None = None
    lora: str | None = None
    device_map: str | dict[str, Any] | None = None
    compile: bool = False
    draft: bool = True
    draft_from: str | None = None
    """A table of reports, for `VLM.draft_from`."""
    processor_kwargs: dict[str, Any] = {}
    parts: dict[str, str] = {}
    calibration: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _named(cls, value: Any) -> Any:
        value = value if isinstance(value, dict) else {"source": value}
        if isinstance(source := value.get("source"), str | Path):
            path = Path(source).expanduser()
            return {"name": path.resolve().name} | value | {"source": os.path.expanduser(source)}  # noqa: PTH111
        return value


class Dataset(_Settings):
    """A data file, and which of its items to use. Most fields are options of `medvcd run`.

    `where`, `skip_missing`, `part`, `subset` and `limit` apply in that order. `name` labels the
    dataset in tables, and `max_images` shows only the first so many of an item's images.
    """

    data: _UserPath
    name: str
    images: _UserPath | None = None
    columns: dict[str, str] = {}
    where: dict[str, str] = {}
    skip_missing: bool = False
    part: Literal["all", "dev", "test"] = "all"
    dev_share: float = Field(default=0.3, gt=0, lt=1)
    split_seed: int = 0
    subset: PositiveInt | None = None
    limit: PositiveInt | None = None
    max_images: PositiveInt | None = None
    window: str | None = None
    frame: int | None = Field(default=None, ge=0)
    overlays: bool | None = None
    slices: PositiveInt | None = Field(default=None, le=256)
    series: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _named(cls, value: Any) -> Any:
        value = value if isinstance(value, dict) else {"data": value}
        return {"name": Path(str(value.get("data"))).stem} | value


class ReferenceTable(_Settings):
    """Where a method with `retrieve=k` finds its reports. See `References.read`."""

    data: _UserPath
    encoder: str | Path
    images: _UserPath | None = None
    columns: dict[str, str] = {}
    where: dict[str, str] = {}
    window: str | None = None
    parts: dict[str, str] = {}


class Experiment(_Settings):
    """Every model × dataset × condition × seed × method. These are the keys of a config file.

    `methods` is a list, or a table of your own labels, as in "w/o SAC" = "medvcd(beta=0)".
    `seeds` seed the sampling, the conditions and each method's own randomness. `generate` holds
    the search. `prompts` and `max_new_tokens` go by the kind of question, and `prompts` may also
    have `system`. A prompt is a text with {question} and any {options}, or chat messages that end
    in one. With `constrain`, a closed question is answered by its likeliest choice.
    """

    models: Annotated[list[Model], BeforeValidator(_as_list), Field(min_length=1)]
    datasets: Annotated[list[Dataset], BeforeValidator(_as_list), Field(min_length=1)]
    methods: dict[str, Any] | list[Any] = Field(["plain", "medvcd"], min_length=1)
    conditions: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)] = ["clean"]
    seeds: Annotated[list[int], BeforeValidator(_as_list), Field(min_length=1)] = [0]
    generate: dict[str, Any] = {}
    max_new_tokens: dict[Kind, PositiveInt] = MAX_NEW_TOKENS
    prompts: dict[Kind | Literal["system"], str | list[dict[str, Any]]] = Field(
        {}, validate_default=True
    )
    constrain: bool = False
    controls: bool = True
    batch_size: PositiveInt = 8
    retrieval: ReferenceTable | None = None

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise OptionError(
                f"{'.'.join(map(str, problem['loc']))}: {cause.removeprefix('Value error, ')}. "
                "`help(medvcd_sdk.evaluation.Experiment)` lists the settings."
            ) from None

    @field_validator("methods", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else _as_list(value)

    @field_validator("models", "datasets", "seeds")
    @classmethod
    def _distinct(cls, values: list[Any]) -> list[Any]:
        [(name, uses)] = Counter(getattr(value, "name", value) for value in values).most_common(1)
        if uses > 1:
            raise ValueError(f"{name!r} is there twice; each needs a name or number of its own")
        return values

    @field_validator("max_new_tokens", mode="before")
    @classmethod
    def _for_each_kind(cls, value: Any) -> Any:
        return MAX_NEW_TOKENS | (
            value if isinstance(value, dict) else dict.fromkeys(TEMPLATES, value)
        )

    @field_validator("prompts")
    @classmethod
    def _with_defaults(cls, prompts: dict[Any, Any]) -> dict[Any, Any]:
        if not isinstance(system := prompts.pop("system", ""), str):
            raise ValueError("the system prompt is one string")
        for kind, given in prompts.items():
            try:
                template = read_template(given).text
            except InputError as error:
                raise ValueError(f"in the {kind} prompt, {error}".rstrip(".")) from None
            try:
                json.dumps(given := with_paths(given, str))
            except TypeError:
                raise ValueError("a run records its prompts, so name each image by path") from None
            prompts[kind] = with_paths(given, lambda path: str(Path(path).expanduser().absolute()))
            if unknown := set(re.findall(r"\{(\w+)\}", template)) - {"question", "options"}:
                raise ValueError(f"a prompt takes {{question}} and {{options}}, not {min(unknown)}")
            if kind != "report" and "{question}" not in template:
                raise ValueError(f"the {kind} prompt lacks {{question}}")
        return TEMPLATES | prompts | ({"system": system} if system.strip() else {})

    def check_variables(self) -> None:
        """A config's unset `$VARIABLE` is a fault only if no option has overridden its path."""
        tables: list[Any] = [*self.models, *self.datasets, self.retrieval]
        for fields in map(vars, filter(None, tables)):
            places = [fields.get(key) for key in _PLACES]
            for place in map(str, [*places, *fields.get("parts", {}).values()]):
                if (unset := re.search(r"\$\{?(\w+)", place)) and not Path(place).exists():
                    raise OptionError(
                        f"Set the variable {unset[1]}: the config has the path {place}."
                    )

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """The experiment that a TOML file describes."""
        return cls(**read_config(path))


def read_config(path: str | Path) -> dict[str, Any]:
    """The settings in a TOML file. Its paths start at its folder, and may hold `$VARIABLES`."""
    path = Path(path)
    try:
        settings = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{path.name} is not valid TOML: {error}.") from None

    def locate(value: Any, *, if_there: bool = False) -> Any:
        """With `if_there`, the value may as well be a Hub id or a method's name."""
        if not isinstance(value, str):
            return value
        value = os.path.expandvars(value)
        beside = path.parent / Path(value).expanduser()
        kept = "$" in value or (if_there and not os.path.exists(beside))  # noqa: PTH110
        return value if kept else str(beside)

    for key, main in (("models", "source"), ("datasets", "data")):
        entries = _as_list(settings.get(key, []))
        settings[key] = [entry if isinstance(entry, dict) else {main: entry} for entry in entries]
    retrieval = [each for each in [settings.get("retrieval")] if isinstance(each, dict)]
    for dataset in settings["datasets"] + retrieval:
        local = ["images"] if _is_on_hub(dataset.get("data"), path.parent) else ["data", "images"]
        dataset |= {key: locate(dataset[key]) for key in local if key in dataset}
    for model in settings["models"] + retrieval:
        model |= {
            key: locate(model[key], if_there=True)
            for key in ("source", "lora", "encoder")
            if key in model
        }
        model |= {key: locate(model[key]) for key in ("calibration", "draft_from") if key in model}
        if isinstance(parts := model.get("parts"), dict):
            model["parts"] = {name: locate(part, if_there=True) for name, part in parts.items()}
    if isinstance(prompts := settings.get("prompts"), dict):
        settings["prompts"] = {kind: with_paths(each, locate) for kind, each in prompts.items()}
    if isinstance(methods := settings.get("methods"), list):
        settings["methods"] = [locate(each) if _is_file(each) else each for each in methods]
    elif isinstance(methods, dict):
        methods |= {label: locate(each) for label, each in methods.items() if _is_file(each)}
    return settings


def _is_on_hub(data: object, folder: Path) -> bool:
    """Whether it is a dataset's Hub id, and no path under `folder` or the working directory."""
    if not isinstance(data, str) or not hub.is_dataset(name := Path(data)):
        return False
    return bool(name.parts) and not any((at / name.parts[0]).exists() for at in (folder, Path()))


def _is_file(method: object) -> bool:
    return isinstance(method, str) and method.endswith(".json")
