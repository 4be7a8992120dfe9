"""Other people's adapters: found, named when broken, and judged by the conformance check."""

import runpy
import warnings
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedConfig

from medvcd_adapters.native import TokenIdAdapter
from medvcd_sdk import wrap
from medvcd_sdk.errors import InputError, PluginError, PluginWarning, UnsupportedError
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.plugin.registry import Registry
from medvcd_sdk.testing import check_adapter

EXAMPLE = Path(__file__).parents[2] / "plugins/example-adapter/medvcd_example_adapter.py"
HEADER = "from medvcd_sdk import Adapter, hookimpl\n"
ADAPTER = """
class Mine(Adapter):
    name = {name!r}
    matches = classmethod(lambda cls, model: {matches})
    visual_tokens = None

@hookimpl
def medvcd_register_adapters(register):
    register(Mine)
"""


class TaggedModel(LlamaForCausalLM):
    """Writes its image over whatever ids stand between two tags."""

    def forward(self, input_ids, pixel_values=None, position_ids=None, attention_mask=None, **rest):
        states = self.model.embed_tokens(input_ids)
        for row, patches in enumerate([] if pixel_values is None else pixel_values):
            start = input_ids[row].tolist().index(self.config.image_tags[0]) + 1
            states[row, start : start + len(patches)] = patches
        return super().forward(
            inputs_embeds=states, position_ids=position_ids, attention_mask=attention_mask, **rest
        )


@pytest.fixture(scope="module")
def tagged():
    model = tiny.lively(TaggedModel(LlamaConfig(**tiny.TEXT, image_tags=[4, 5])))
    ids = torch.tensor([[1, 20, 4, *range(30, 42), 5, *range(20, 26)]])
    pixels = torch.randn(1, 12, 32, generator=torch.Generator().manual_seed(0)) / 4
    return model, {"input_ids": ids, "pixel_values": pixels}


def test_the_example_is_short_and_conforms(tagged):
    assert len(EXAMPLE.read_text().splitlines()) < 30
    check_adapter(*tagged, runpy.run_path(str(EXAMPLE))["TaggedSpanAdapter"])


def test_the_installed_example_is_found_by_entry_point(tagged):
    pytest.importorskip(
        "medvcd_example_adapter", reason="needs `pip install ./plugins/example-adapter`"
    )
    model, inputs = tagged
    assert wrap(model).describe(**inputs).startswith("tagged-span adapter on TaggedModel")
    assert "12 visual tokens" in wrap(model).describe(**inputs)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A registry of the built-ins and of plugins with this source, by distribution name."""
    monkeypatch.syspath_prepend(tmp_path)

    def registry(entry_name=None, **sources):
        entries = [e for e in entry_points(group="medvcd") if e.dist.name == "medvcd-sdk"]
        for owner, source in sources.items():
            module = f"{tmp_path.name}_{owner}"
            (tmp_path / f"{module}.py").write_text(HEADER + source)
            entry = EntryPoint(entry_name or owner, module, "medvcd")
            entries.insert(0, entry._for(SimpleNamespace(name=owner)))
        return Registry(entries)

    return registry


def adapter(name, matches="False"):
    return ADAPTER.format(name=name, matches=matches)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_package_that_is_missing", "a_package_that_is_missing"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no function marked"),
        (adapter("half").replace("_adapters(", "_adapter("), "medvcd_register_adapter"),
        (adapter("half").replace("(register)", "(add)"), "add"),
        (adapter("half") + "    register(int)", "not a subclass of Adapter"),
        (adapter("half") + "    1 / 0", "ZeroDivisionError"),
        (adapter("half").replace("    visual_tokens = None", ""), "visual_tokens"),
    ],
    ids=lambda value: None if len(value) < 30 else "source",
)
def test_a_broken_plugin_is_named_and_the_rest_load(install, source, cause):
    with pytest.warns(PluginWarning, match=f"(?s)'acme' is broken.*{cause}") as caught:
        found = install(acme=source, zeta=adapter("sound"))
    assert len(caught) == 1
    assert {"sound", "token-id"} <= set(found.adapters)
    assert "half" not in found.adapters


def test_a_plugin_cannot_displace_a_built_in(install):
    with pytest.warns(PluginWarning, match="'medvcd-sdk' and 'acme' both register 'token-id'"):
        found = install(acme=adapter("token-id"))
    assert found.adapters["token-id"] is TokenIdAdapter


def test_two_plugins_that_clash_are_both_named(install):
    with pytest.warns(PluginWarning, match="'acme' and 'zeta' both register 'mine'"):
        found = install(zeta=adapter("mine"), acme=adapter("mine"))
    assert found.owners[found.adapters["mine"]] == "acme"


def test_a_repeated_entry_point_name_displaces_nothing(install):
    with warnings.catch_warnings(action="error"):
        found = install("medvcd_adapters", acme=adapter("mine"))
    assert {"mine", "token-id"} <= set(found.adapters)


def test_a_plugin_outranks_the_built_ins_unless_its_matching_fails(install):
    found = install(acme=adapter("faulty", "model.missing"), zeta=adapter("mine", "True"))
    with pytest.warns(PluginWarning, match="'faulty' of plugin 'acme' failed"):
        assert found.best_match(found.adapters.values(), tiny.llava()).name == "mine"


def test_a_plugins_loader_outranks_the_generic_one(install, smolvlm_folder):
    source = adapter("mine", "True").replace("Adapter", "Loader").replace("_adapters", "_loaders")
    source = source.replace("visual_tokens", "load")
    found = install(acme="from medvcd_sdk.plugin.loader import Loader" + source)
    assert found.best_match(found.loaders.values(), Checkpoint(str(smolvlm_folder))).name == "mine"


class Shifted(TokenIdAdapter):
    def visual_tokens(self, inputs):
        return super().visual_tokens(inputs).roll(1, 1)


class Blind(TokenIdAdapter):
    def visual_tokens(self, inputs):
        return torch.zeros_like(super().visual_tokens(inputs))


class DeafToPadding(TokenIdAdapter):
    def visual_tokens(self, inputs):
        return super().visual_tokens(inputs)[-1:].expand_as(inputs["input_ids"])


class Unscaled(TokenIdAdapter):
    def tap(self, module, attend):
        super().tap(module, lambda *states, **_: attend(*states, scaling=1.0))


@pytest.mark.filterwarnings("ignore::medvcd_sdk.errors.NoImageWarning")
@pytest.mark.parametrize(
    ("faulty", "failure"),
    [
        (Shifted, "not those that carry the image"),
        (Blind, "locates no visual token"),
        (DeafToPadding, "padded batch"),
        (Unscaled, "does not reproduce"),
    ],
)
def test_the_check_catches_a_faulty_adapter(faulty, failure):
    with pytest.raises(PluginError, match=failure):
        check_adapter(tiny.llava(), tiny.prompt(), faulty)


def test_the_check_ignores_dropout_and_the_preferred_search():
    model = tiny.llava(attention_dropout=0.5).train()
    model.generation_config.num_beams = 3
    check_adapter(model, tiny.prompt() | {"max_new_tokens": 9})
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pixel_values": -torch.ones(1, 3, 32, 32)}, "blank"),
        ({"input_ids": tiny.prompt()["input_ids"].tolist()}, "return_tensors"),
    ],
)
def test_the_check_blames_no_adapter_for_a_poor_prompt(changes, cause):
    with pytest.raises(InputError, match=cause):
        check_adapter(tiny.llava(), tiny.prompt() | changes)


def test_the_check_needs_text_after_the_image():
    prompt = tiny.prompt(words=0)
    ending = {name: prompt[name][:, :-1] for name in ("input_ids", "attention_mask")}
    with pytest.raises(PluginError, match="needs text there"):
        check_adapter(tiny.llava(), prompt | ending)


def authors_object(**attributes):
    model = torch.nn.Module()
    vars(model).update(attributes)
    return model


def remote_config(**settings):
    return PreTrainedConfig(name_or_path="models/mine", **settings)


@pytest.mark.parametrize(
    ("attributes", "call"),
    [
        ({"config": remote_config(model_type="llava_mistral", mm_vision_tower="clip")}, None),
        ({"config": remote_config(model_type="internvl_chat")}, None),
        ({"config": remote_config(model_type="qwen", visual={})}, None),
        (
            dict.fromkeys(["vision_encoder", "perceiver", "lang_encoder"]),
            r'"med-flamingo/med-flamingo", parts=\{"base"',
        ),
    ],
    ids=["LLaVA-Med", "InternVL-2", "Qwen-VL", "open_flamingo"],
)
def test_an_object_of_the_authors_code_is_sent_to_load(attributes, call):
    call = call or r"'models/mine'\)"
    with pytest.raises(UnsupportedError, match=rf"medvcd_sdk\.load\({call}"):
        wrap(authors_object(**attributes))
