from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medvcd_adapters.prompting import left_pad
from medvcd_adapters.weights import Weight, read_file, read_weights, rename, split_qkv
from medvcd_sdk.errors import CheckpointError
from medvcd_sdk.plugin.loader import Checkpoint


def on_disk(tensor):
    return Weight(tensor.to("meta"), tensor.clone)


@given(groups=st.integers(1, 4), queries=st.integers(1, 4), head=st.integers(1, 3))
def test_split_qkv_undoes_the_interleaving(groups, queries, head):
    rows = torch.arange(groups * (queries + 2) * head * 2).view(-1, 2)
    q, k, v = rows.split([groups * queries * head, groups * head, groups * head])
    blocks = zip(q.chunk(groups), k.chunk(groups), v.chunk(groups), strict=True)
    fused = torch.cat([part for block in blocks for part in block])
    split = split_qkv({"a.qkv.weight": on_disk(fused)}, "qkv", groups, queries)
    assert {name: weight.read().tolist() for name, weight in split.items()} == {
        "a.q_proj.weight": q.tolist(),
        "a.k_proj.weight": k.tolist(),
        "a.v_proj.weight": v.tolist(),
    }


def test_a_fused_weight_that_does_not_divide_is_refused():
    with pytest.raises(CheckpointError, match=r"shape \(7, 2\)"):
        split_qkv({"a.qkv.weight": on_disk(torch.zeros(7, 2))}, "qkv")


def test_rename_chains_its_rules_and_overwrites_nothing():
    weights = dict.fromkeys(["a.x", "b.x", "c.x"], on_disk(torch.zeros(1)))
    assert list(rename(weights, {"^a": "d", "^d": "e", "^c": None})) == ["e.x", "b.x"]
    with pytest.raises(CheckpointError, match=r"b\.x twice"):
        rename(weights, {"^a": "b"})


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickle_gives_back_views_scalars_and_every_dtype(tmp_path, is_archive):
    flat = torch.arange(40.0)
    tensors = {
        "slice": flat[8:20].view(3, 4),
        "transposed": flat[20:].view(4, 5).T,
        "expanded": torch.arange(5).expand(2, -1),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "half": flat.bfloat16(),
        "parameter": torch.nn.Parameter(flat.half()),
    }
    torch.save(tensors, tmp_path / "model.pt", _use_new_zipfile_serialization=is_archive)
    found = {name: weight[...] for name, weight in read_file(tmp_path / "model.pt").items()}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("content", [{"a": Fraction(1, 2)}, {"state_dict": {}}, [1]])
def test_a_pickle_of_more_than_tensors_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="more than tensors"):
        read_file(tmp_path / "model.pt")


def test_a_folder_without_weights_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="Download the whole checkpoint"):
        read_weights(Checkpoint(str(tmp_path)))


def test_left_pad():
    padded = left_pad([[5], [9, 7]], pad_id=9)
    assert padded["input_ids"].tolist() == [[9, 5], [9, 7]]
    assert padded["attention_mask"].tolist() == [[0, 1], [1, 1]]
