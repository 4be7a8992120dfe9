"""Checkpoints that are cached, absent, or not whole."""

import shutil

import pytest
import tiny
from huggingface_hub import constants
from original_layouts import write_json

from medvcd_sdk import load
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin import loader


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_cached_repository_loads_offline(hub_cache, folder_of):
    repository, commit = hub_cache / "models--lab--llava-med", "a" * 40
    shutil.copytree(folder_of("llava-med-1.5"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert load("lab/llava-med").model.config.image_seq_length == 16


def test_a_hub_id_never_becomes_a_path(monkeypatch):
    """On Windows it would get a backslash."""
    asked = []
    monkeypatch.setattr(loader, "optional_file", lambda place, *_, **__: asked.append(place))
    assert loader.Checkpoint("lab/model").config == {}
    assert asked == ["lab/model"]


def test_a_mistyped_folder_is_called_absent_offline(hub_cache):
    with pytest.raises(CheckpointError, match="neither a folder nor"):
        load("models/lava-med")


def test_a_lora_folder_is_told_how_to_become_a_model(tmp_path):
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(CheckpointError, match="is a PEFT adapter"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("chat_template.jinja", "absent"),
        ("chat_template.jinja", "halved"),
        ("generation_config.json", "halved"),
        ("model.safetensors", "halved"),
        ("tokenizer.json", "absent"),
        ("tokenizer.json", "halved"),
        ("tokenizer_config.json", "absent"),
    ],
)
def test_an_incomplete_native_download_is_refused(smolvlm_folder, tmp_path, file, damage):
    path = shutil.copytree(smolvlm_folder, tmp_path / "copy") / file
    content = path.read_bytes()
    path.unlink()
    if damage == "halved":
        path.write_bytes(content[: len(content) // 2])
    with pytest.raises(CheckpointError, match="anew"):
        load(path.parent).ask(tiny.picture(), "Is it?", max_new_tokens=1)
