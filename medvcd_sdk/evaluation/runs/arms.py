"""The arms of an experiment: each method with its settings and search, and their controls."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.retrieval.asking import retrieval_name
from medvcd_sdk.evaluation.retrieval.references import check_k
from medvcd_sdk.evaluation.runs.calls import parse_calls, write_call
from medvcd_sdk.evaluation.runs.config import Experiment
from medvcd_sdk.evaluation.runs.defaults import RecordedMethods, defaults_of, settings_of
from medvcd_sdk.plugin.method import Method
from medvcd_sdk.plugin.registry import make_method, read_settings, unknown
from medvcd_sdk.prompts import template_of
from medvcd_sdk.vlm.tuned import ShareThreshold, Tuned

# Stated in every call, so that no checkpoint's own preference for sampling goes unrecorded.
GREEDY = {"do_sample": False, "num_beams": 1}
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
SEARCH = (
    *GREEDY,
    *SAMPLING,
    "early_stopping",
    "length_penalty",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "repetition_penalty",
)


@dataclass(frozen=True)
class Arm:
    """One method with one choice of settings and search: a row of the results table."""

    label: str
    method: Method
    generate: Mapping[str, Any]
    threshold: float | None = None
    tuned_on: frozenset[str] = frozenset()  # Digests of the images that chose these settings.
    retrieve: int = 0  # How many retrieved reports join the prompt.
    check: bool = False  # Whether its claims are checked, and its reports revised.
    listed: bool = True  # False for a control that was added.

    @property
    def family(self) -> str:
        """The method's name, without its settings."""
        name = retrieval_name(self.method.name) if self.retrieve else self.method.name
        return f"{name}+check" if self.check else name

    @property
    def options(self) -> dict[str, Any]:
        """Every setting of the method, defaults included."""
        return settings_of(self.method)

    @property
    def search(self) -> str:
        """The search in words, such as "greedy" or "beams=2"."""
        beams = self.generate["num_beams"]
        words = ["sample"] * self.generate["do_sample"] + [f"beams={beams}"] * (beams > 1)
        rest = [
            f"{key}={value}" for key, value in sorted(self.generate.items()) if key not in GREEDY
        ]
        return ", ".join((words or ["greedy"]) + rest)

    @property
    def changed_search(self) -> dict[str, Any]:
        """The search settings that differ from the method's own."""
        return _differences(self.generate, GREEDY | dict(self.method.generation_defaults))

    def is_control_of(self, other: "Arm") -> bool:
        """Whether this is plain decoding under the search of `other`."""
        return self.family == "plain" and self.generate == other.generate

    def seeded(self, seed: int) -> Method:
        """The method, with its own randomness moved by the run's seed."""
        own = self.options.get("seed")
        return self.method if own is None else make_method(self.method, seed=(own + seed) % 2**63)


def make_arms(experiment: Experiment, begun: RecordedMethods | None = None) -> list[Arm]:
    """The listed methods, each sweep spread out, and a plain control for each search.

    In a run that has `begun`, settings and labels follow the defaults that it began under.
    """
    begun = begun or RecordedMethods()
    arms: dict[str, Arm] = {}

    def add(arm: Arm) -> None:
        if arms.setdefault(arm.label, arm) != arm:
            raise OptionError(f"Two different methods are both labelled {arm.label!r}. Label each.")

    for arm in _listed(experiment, begun):
        add(arm)
    if any(arm.retrieve for arm in arms.values()) != (experiment.retrieval is not None):
        raise OptionError(
            "A `retrieval` table and a method such as medvcd(retrieve=3) each need the other. "
            "docs/retrieval.md has an example."
        )
    shared = GREEDY | experiment.generate
    for arm in list(arms.values()) if experiment.controls else []:
        if not any(other.is_control_of(arm) for other in arms.values()):
            control = _arm("plain", _differences(arm.generate, shared), experiment, begun)
            add(dataclasses.replace(control, listed=False))
    return list(arms.values())


def _listed(experiment: Experiment, begun: RecordedMethods) -> Iterator[Arm]:
    methods = experiment.methods
    for label, spec in methods.items() if isinstance(methods, dict) else (("", m) for m in methods):
        calls = (
            parse_calls(spec) if isinstance(spec, str) and not _is_one_file(spec) else [(spec, {})]
        )
        for name, options in calls:
            arm = _arm(name, options, experiment, begun)
            yield _on_recorded_scale(dataclasses.replace(arm, label=label or arm.label), begun)


def _on_recorded_scale(arm: Arm, begun: RecordedMethods) -> Arm:
    """A run goes on holding a threshold against what it held it against at first."""
    if not arm.threshold or arm.label not in begun.arms:
        return arm
    scale = ShareThreshold if begun.arms[arm.label].get("threshold_on") == "share" else float
    return dataclasses.replace(arm, threshold=scale(arm.threshold))


def _is_one_file(spec: str) -> bool:
    return spec.endswith(".json") and Path(spec).is_file()


def _arm(
    spec: Any, options: Mapping[str, Any], experiment: Experiment, begun: RecordedMethods
) -> Arm:
    tuned = read_settings(spec)
    _check_prompts(spec, experiment)
    options = dict(options)
    if (retrieve := options.pop("retrieve", 0)) != 0:
        check_k(retrieve)
    if not isinstance(check := options.pop("check", False), bool):
        raise OptionError(f"check={check!r} is neither true nor false.")
    own = {key: value for key, value in options.items() if key not in SEARCH}
    method = begun.method(spec, own)
    shared = GREEDY | dict(method.generation_defaults) | experiment.generate
    generate = shared | tuned.get("generate", {}) | _differences(options, own)
    _check_search(generate)
    changed = _differences(settings_of(method), defaults_of(method) | begun.kept_defaults(method))
    changed |= _differences(generate, shared)
    if (threshold := (Tuned.read(spec) or Tuned()).threshold) is not None:
        changed["threshold"] = threshold
    if retrieve:
        changed["retrieve"] = retrieve
    if check:
        changed["check"] = check
    tuned_on = frozenset(tuned.get("tuned_on", ()))
    label = write_call(method.name, changed)
    return Arm(label, method, generate, threshold, tuned_on, retrieve, check)


def _check_prompts(spec: Any, experiment: Experiment) -> None:
    """Its settings and threshold hold under its own prompts, and its control must share those."""
    tuned = read_settings(spec).get("run")
    if (read := Tuned.read(spec)) is None or "prompts" not in (tuned or ()):
        return
    for kind, template in read.prompts.items():
        if template != template_of(experiment.prompts, kind):
            raise OptionError(
                f"{spec} was tuned under another {kind} prompt or system prompt than this run's. "
                "Give the run the `prompts` that the file lists under `run`, or tune again."
            )


def _differences(settings: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in base or base[key] != value}


def _check_search(generate: Mapping[str, Any]) -> None:
    for key in generate:
        if key == "max_new_tokens":
            raise OptionError("max_new_tokens is a setting of the experiment, outside `generate`.")
        if key not in SEARCH:
            raise unknown("search setting", key, SEARCH)
        if key in SAMPLING and not generate["do_sample"]:
            raise OptionError(f"{key} has no effect without do_sample=true. Add that, or drop it.")
    beams = generate["num_beams"]
    if type(beams) is not int or beams < 1 or type(generate["do_sample"]) is not bool:
        raise OptionError("num_beams is a whole number from 1 up, and do_sample is true or false.")
