"""Tiny random dual encoders, in each published layout."""

import json

import open_clip
import pytest
import tiny
import torch
from tokenizers import pre_tokenizers
from transformers import (
    BertConfig,
    BertTokenizer,
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    CLIPProcessor,
    CLIPTokenizer,
)

from medvcd_sdk import MedVCD
from medvcd_sdk.plugin.registry import make_method

VIT = {"image_size": 32, "patch_size": 8, "width": 128, "layers": 3}
RESNET = {"image_size": 32, "width": 4, "layers": [1, 1, 1, 1]}
TEXT = {"context_length": 32, "width": 64, "heads": 1, "layers": 1}
TRUNK = {
    "timm_model_name": "vit_base_patch16_224",
    "timm_pool": "",
    "timm_proj": "linear",
    "image_size": 64,
    "timm_model_kwargs": {"img_size": 64, "embed_dim": 32, "depth": 3, "num_heads": 2},
}


def write_transformers(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = [*letters, *(each + "</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer({name: index for index, name in enumerate(names)}, [])
    text = {**tiny.VISION, "vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    config = CLIPConfig(
        text_config=text, vision_config=tiny.VISION | {"num_hidden_layers": 3}, projection_dim=16
    )
    tiny.lively(CLIPModel(config)).save_pretrained(folder)
    images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    CLIPProcessor(images, tokenizer).save_pretrained(folder)
    return folder


def write_open_clip(folder, model, config):
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    torch.save(tiny.lively(model).state_dict(), folder / "open_clip_pytorch_model.bin")
    return folder


def write_own_vit(folder):
    config = {"embed_dim": 16, "vision_cfg": VIT, "text_cfg": TEXT}
    return write_open_clip(folder, open_clip.CLIP(**config), {"model_cfg": config})


def write_biomedclip(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    BertTokenizer({name: index for index, name in enumerate(names)}).save_pretrained(folder)
    bert = BertConfig(
        vocab_size=64,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    bert.save_pretrained(folder / "bert")
    text = {
        "hf_model_name": str(folder / "bert"),
        "hf_tokenizer_name": str(folder / "bert"),
        "hf_proj_type": "mlp",
        "hf_pooler_type": "cls_last_hidden_state_pooler",
        "context_length": 64,
    }
    model = open_clip.CustomTextCLIP(16, TRUNK, text | {"hf_model_pretrained": False})
    config = {
        "model_cfg": {"embed_dim": 16, "vision_cfg": TRUNK, "text_cfg": text},
        "preprocess_cfg": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
    }
    return write_open_clip(folder, model, config)


def write_pubmedclip(path, vision):
    model = tiny.lively(open_clip.CLIP(16, vision, TEXT, quick_gelu=True))
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    saved = {"best_epoch": 3, "optimizer_state_dict": optimizer, "best_loss": 0.5}
    torch.save(saved | {"state_dict": model.state_dict()}, path)
    return path


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    torch.manual_seed(0)
    new = tmp_path_factory.mktemp
    return {
        "transformers": write_transformers(new("clip")),
        "open_clip": write_own_vit(new("open_clip")),
        "biomedclip": write_biomedclip(new("biomedclip")),
        "pubmedclip": write_pubmedclip(new("pubmedclip") / "PubMedCLIP_ViT32.pth", VIT),
        "resnet": write_pubmedclip(new("resnet") / "PubMedCLIP_RN50.pth", RESNET),
    }


@pytest.fixture(scope="session")
def vlms(checkpoints):
    from medvcd_sdk import load

    return {name: load(path) for name, path in checkpoints.items() if name != "resnet"}


@pytest.fixture(params=["transformers", "open_clip", "biomedclip"])
def vlm(request, vlms):
    return vlms[request.param]


@pytest.fixture(
    params=[
        MedVCD(),
        MedVCD(beta=0.6, keep_ratio=0.4, clusters=2, saliency_weight=3, mask_ratio=0.7, seed=5),
        MedVCD(stop_layer=1, clusters=0),
        MedVCD(stop_layer=3, keep_ratio=1),
        MedVCD(keep_ratio=1, beta=0),
        MedVCD(alpha=0),
        make_method("medvcd-paper"),
    ]
)
def method(request):
    return request.param
