from dataclasses import dataclass

import pytest
import tiny
import torch
from methods.families import BASELINES

from medvcd_sdk import Method
from medvcd_sdk.errors import OptionError, PluginError
from medvcd_sdk.methods.deco import DeCo
from medvcd_sdk.methods.vcd import VCD
from medvcd_sdk.plugin.method import Branch, Need
from medvcd_sdk.plugin.registry import make_method, registry
from medvcd_sdk.testing import check_method


@pytest.mark.parametrize("method", BASELINES, ids=lambda method: method.name)
def test_the_baselines_conform(method):
    check_method(method)


def test_the_example_plugin_is_found_and_conforms():
    pytest.importorskip(
        "medvcd_example_method", reason="needs `pip install plugins/example-method`"
    )
    assert registry().owners[registry().methods["flat-contrast"]] == "medvcd-example-method"
    check_method("flat-contrast")


@pytest.mark.parametrize(
    ("distort", "needs", "failure"),
    [
        (torch.clone, {Need.BRANCH, Need.PIXELS}, "same logits as the prompt"),
        (torch.randn_like, {Need.BRANCH, Need.PIXELS}, "global random generator"),
        (torch.zeros_like, {Need.BRANCH}, "takes Need.PIXELS"),
        (torch.zeros_like, {Need.LOGITS}, "`branch`, which never runs"),
    ],
)
def test_a_faulty_method_is_caught(distort, needs, failure):
    @dataclass(frozen=True, kw_only=True)
    class Faulty(VCD):
        @property
        def needs(self):
            return frozenset(needs)

        def branch(self, prompt):
            return Branch(distort=distort)

    with pytest.raises(PluginError, match=failure):
        check_method(Faulty)


def test_a_method_that_drops_tokens_and_otherwise_only_rounds_is_caught():
    class WithoutNorm(DeCo):
        norms_early_logits = False

    with pytest.raises(PluginError, match="rounds them"):
        check_method(WithoutNorm)


def method_with(**members):
    return dataclass(frozen=True)(type("Mine", (Method,), {"name": "mine"} | members))


@pytest.mark.parametrize(
    ("members", "failure"),
    [
        ({}, "would do nothing"),
        ({"score": lambda self, step: step.logits}, "leaves every score as it was"),
        ({"needs": lambda _: {Need.LOGITS}}, "`needs` of mine is not a property"),
        ({"cutoff": lambda _: 0.1}, "`cutoff` of mine is not a property"),
        ({"needs": {Need.BRANCH}}, "defines no `branch`"),
        ({"needs": {Need.BRANCH}, "branch": lambda *_: None}, "does not return a Branch"),
        ({"needs": {Need.ATTENTION}, "attend": lambda _, a: a.weights}, "does not return a Mix"),
        ({"score": lambda _, step: step.logits[0]}, "shaped like"),
        ({"cutoff": 0.1, "score": lambda _, step: step.logits.mul_(2)}, "writes to `step.logits`"),
        ({"generation_defaults": {"do_sample": True}}, "leaves every score as it was"),
    ],
)
def test_a_first_drafts_mistakes_are_named(members, failure):
    with pytest.raises(PluginError, match=failure):
        check_method(method_with(**members))


def test_a_model_without_inputs_is_not_swapped_for_the_tiny_one():
    with pytest.raises(OptionError, match="both `model` and `inputs`"):
        check_method("vcd", tiny.llava())


def test_a_missing_name_or_setting_is_named():
    with pytest.raises(OptionError, match="Give the class Method a name"):
        make_method(Method)
    required = method_with(__annotations__={"power": float})
    with pytest.raises(OptionError, match="no default for 'power'"):
        make_method(required)
    assert make_method(make_method(required, power=2)).power == 2
