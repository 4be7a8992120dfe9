from dataclasses import dataclass

import pytest
import torch
from methods.families import BASELINES, family

from medvcd_sdk.errors import PluginError
from medvcd_sdk.methods.vcd import VCD
from medvcd_sdk.plugin.method import Branch, Need
from medvcd_sdk.plugin.registry import make_method, registry
from medvcd_sdk.testing import check_method
from medvcd_sdk.testing.method_table import method_table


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
        (torch.clone, {Need.BRANCH}, "same logits as the prompt"),
        (torch.randn_like, {Need.BRANCH}, "global random generator"),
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


def test_the_table_gives_each_reason_once():
    methods = [make_method(name) for name in ("cutoff", "m3id", "pai")]
    assert method_table(methods, [("Idefics", *family("Idefics"))]).splitlines()[2:] == [
        "| Idefics | yes | no (1) | no (1) |",
        "",
        "1. Its image enters through cross-attention.",
    ]
