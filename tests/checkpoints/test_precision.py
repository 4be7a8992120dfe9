"""16-bit, 8-bit and 4-bit loading, and LoRA adapters."""

import shutil
import sys

import pytest
import torch
from original_layouts import write_json, write_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from medvcd_adapters.weights import read_weights
from medvcd_sdk import load
from medvcd_sdk.checking.identity import has_weights, weights_sample
from medvcd_sdk.errors import CheckpointError, OptionError
from medvcd_sdk.plugin.loader import Checkpoint
from medvcd_sdk.vlm import lora, placement

QUERY = "model.layers.1.self_attn.q_proj"
PROJECTOR = "model.mm_projector.2.bias"


def odds(vlm, image):
    return vlm.ask(image, "Is it?", choices=["yes", "no"], method="medvcd").choices["yes"]


def rewritten(folder, copy, change):
    weights = {name: each.read() for name, each in read_weights(Checkpoint(str(folder))).items()}
    shutil.copytree(folder, copy)
    write_weights(copy, change(weights))
    return copy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_weights_stay_so_whatever_comes_first(folder_of, tmp_path, images, dtype):
    def narrow(weights):
        return {name: w if "lm_head" in name else w.to(dtype) for name, w in weights.items()}

    folder = folder_of("llava-med-1.5")
    vlm = load(rewritten(folder, tmp_path / "half", narrow), device_map="cpu")
    assert {weight.dtype for weight in vlm.model.parameters()} == {dtype}
    assert odds(vlm, images[0]) == pytest.approx(odds(load(folder), images[0]), abs=0.05)


def test_a_native_checkpoint_keeps_its_precision(smolvlm_folder, tmp_path):
    folder = shutil.copytree(smolvlm_folder, tmp_path / "half")
    load(folder).model.bfloat16().save_pretrained(folder)
    assert load(folder, device_map="cpu").model.dtype == torch.bfloat16
    assert load(folder, dtype="float32").model.dtype == torch.float32


@pytest.mark.parametrize("bits", [8, 4])
def test_bits_quantise_the_decoder_alone(folder_of, images, monkeypatch, bits):
    layers = pytest.importorskip("bitsandbytes").nn
    # Its AVX-512 kernel takes only widths that are multiples of 64, and these layers are narrower.
    monkeypatch.setattr(layers.modules, "has_avx512bf16", lambda: False)
    folder = folder_of("llava-med-1.5")
    small = load(folder, bits=bits, dtype="bfloat16")
    kind = layers.Linear4bit if bits == 4 else layers.Linear8bitLt
    names = [name for name, layer in small.model.named_modules() if isinstance(layer, kind)]
    assert len(names) == 14 and all(".language_model.layers." in name for name in names)
    assert odds(small, images[0]) == pytest.approx(odds(load(folder), images[0]), abs=0.15)


def test_bitsandbytes_can_fetch_no_kernel_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    placement.import_bitsandbytes()
    assert sys.modules.pop("bitsandbytes").get_kernel is None
    assert __import__("kernels").get_kernel


@pytest.mark.parametrize("bits", [16, True, "4"])
def test_other_bits_are_refused(smolvlm_folder, bits):
    with pytest.raises(OptionError, match="neither 8 nor 4"):
        load(smolvlm_folder, bits=bits)


def test_an_adapter_saved_by_peft_gives_its_merged_model(smolvlm_folder, tmp_path, images):
    config = LoraConfig(
        target_modules=["q_proj"],
        modules_to_save=["lm_head"],
        init_lora_weights=False,
        lora_dropout=0.5,
        use_dora=True,
    )
    torch.manual_seed(0)
    tuned = get_peft_model(load(smolvlm_folder).model, config)
    tuned.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    tuned.save_pretrained(tmp_path / "lora")
    merged = shutil.copytree(smolvlm_folder, tmp_path / "merged")
    tuned.merge_and_unload().save_pretrained(merged)
    found = odds(load(smolvlm_folder, lora=tmp_path / "lora"), images[0])
    assert found == pytest.approx(odds(load(merged), images[0]), abs=1e-4)
    assert found != pytest.approx(odds(load(smolvlm_folder), images[0]), abs=1e-3)


def write_lora(folder, layer=QUERY, width=32, factors="AB", alpha=1):
    """As LLaVA's training script saves it. Returns what it adds to the layer, and the new bias."""
    random = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randn(size, generator=random) for size in ((2, width), (32, 2), (32,)))
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha, "target_modules": ["q_proj"]}
    write_json(folder / "adapter_config.json", settings)
    weights = {f"base_model.model.{layer}.lora_{k}.weight": {"A": a, "B": b}[k] for k in factors}
    save_file(weights, folder / "adapter_model.safetensors")
    torch.save({f"base_model.model.{PROJECTOR}": bias}, folder / "non_lora_trainables.bin")
    return b @ a * alpha / 2, bias


def test_an_adapter_trained_in_the_authors_layout_applies(folder_of, tmp_path, images):
    folder, (change, bias) = folder_of("llava-med-1.5"), write_lora(tmp_path / "lora")

    def merge(weights):
        return weights | {f"{QUERY}.weight": weights[f"{QUERY}.weight"] + change, PROJECTOR: bias}

    merged = load(rewritten(folder, tmp_path / "merged", merge))
    found = odds(load(folder, lora=tmp_path / "lora"), images[0])
    assert found == pytest.approx(odds(merged, images[0]), abs=1e-4)
    assert found != pytest.approx(odds(load(folder), images[0]), abs=1e-3)


@pytest.mark.parametrize(("alpha", "merges"), [(1, True), (1e-5, False)])
def test_an_adapter_is_merged_unless_rounding_would_lose_it(folder_of, tmp_path, alpha, merges):
    write_lora(tmp_path, alpha=alpha)
    model = load(folder_of("llava-med-1.5"), lora=tmp_path, dtype="bfloat16").model
    assert any("lora_" in name for name, _ in model.named_parameters()) != merges


def test_a_calibration_knows_an_adapter_whether_merged_or_not(folder_of, tmp_path, monkeypatch):
    write_lora(tmp_path)
    merged = load(folder_of("llava-med-1.5"), lora=tmp_path).model
    monkeypatch.setattr(lora, "_merged", lambda _: None)
    sample = weights_sample(load(folder_of("llava-med-1.5"), lora=tmp_path).model).numpy()
    assert has_weights(merged, sample) and has_weights(merged.bfloat16(), sample)
    merged.lm_head.weight.data *= 2
    assert not has_weights(merged, sample)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"layer": "model.layers.7.self_attn.q_proj"}, r"has no .*layers\.7"),
        ({"width": 64}, "size mismatch"),
        ({"factors": "A"}, "only one of them has .*lora_B"),
    ],
)
def test_an_adapter_is_never_partly_applied(folder_of, tmp_path, fault, cause):
    write_lora(tmp_path, **fault)
    with pytest.raises(CheckpointError, match=cause):
        load(folder_of("llava-med-1.5"), lora=tmp_path)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_that_lacks_a_file_is_refused(smolvlm_folder, tmp_path, name):
    write_lora(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(CheckpointError, match=name):
        load(smolvlm_folder, lora=tmp_path)
