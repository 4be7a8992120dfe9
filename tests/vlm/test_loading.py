import pytest
import tiny
import torch
from transformers import PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from medvcd_adapters.native_checkpoints import NativeLoader
from medvcd_sdk import load
from medvcd_sdk.errors import OptionError, UnsupportedError
from medvcd_sdk.vlm import placement


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_kwargs": {"trust_remote_code": True}}, "remote code"),
        ({"model_kwargs": {"use_kernels": True}}, "remote code"),
        ({"model_kwargs": {"attn_implementation": {"text_config": "some/kernel"}}}, "remote code"),
        ({"model_kwargs": {"attn_implementation": "flash"}}, "model_kwargs.*flash"),
        ({"model_kwargs": {"misspelt": 1}}, "model_kwargs.*misspelt"),
        ({"device_map": 99}, "no device"),
        ({"device_map": {"": "cuda:99"}}, "no device"),
    ],
)
def test_bad_options_are_named(smolvlm_folder, options, cause):
    with pytest.raises(OptionError, match=cause):
        load(smolvlm_folder, **options)


def test_a_processor_setting_of_the_wrong_type_is_named(smolvlm_folder):
    vlm = load(smolvlm_folder, processor_kwargs={"do_image_splitting": "no"})
    with pytest.raises(OptionError, match="do_image_splitting"):
        vlm.ask(tiny.picture(), "Why?")


@pytest.mark.skipif(is_flash_attn_2_available(), reason="flash attention is installed")
def test_missing_flash_attention_is_not_fetched(smolvlm_folder):
    with pytest.raises(UnsupportedError, match="flash-attn"):
        load(smolvlm_folder, model_kwargs={"attn_implementation": "flash_attention_2"})


def test_a_missing_package_is_named(smolvlm_folder, monkeypatch):
    monkeypatch.setattr(NativeLoader, "load", lambda *_: __import__("absent_quantiser"))
    with pytest.raises(UnsupportedError, match="absent_quantiser"):
        load(smolvlm_folder)


def test_a_stream_does_not_show_an_end_token_that_is_plain_text(smolvlm_folder):
    vlm = load(smolvlm_folder)
    ids = vlm.prompter.tokenizer.encode("abc")
    spelling = iter(ids)
    settings = {"eos_token_id": ids[-1], "prefix_allowed_tokens_fn": lambda *_: [next(spelling)]}
    assert list(vlm.stream(tiny.picture(), "Why?", method="plain", **settings)) == ["a", "b"]


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(smolvlm_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UnsupportedError, match=r"driver.*device_map='cpu'"):
        load(smolvlm_folder)
    assert load(smolvlm_folder, device_map="cpu").model.device.type == "cpu"


def test_a_model_to_compile_goes_on_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(placement, "default_device", lambda: "cuda")
    monkeypatch.setattr(placement, "_check_device", lambda place: None)
    assert placement.placement(None, None, compile=True)["device_map"] == "cuda:1"
    assert placement.placement(None, None, compile=False)["device_map"] == "auto"


def test_no_kernel_is_fetched_from_the_hub(smolvlm_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    load(smolvlm_folder, model_kwargs={"use_kernels": None})
    assert asked == [False]
