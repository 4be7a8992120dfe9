"""`compile=True`. Most tests run the traced graph as it is; one builds it with the C++ compiler."""

import shutil
from dataclasses import dataclass, field

import pytest
import tiny
import torch
from flamingo_layout import write_med_flamingo
from original_layouts import write_internvl2

from medvcd_sdk import Method, load, wrap
from medvcd_sdk.errors import UnsupportedError
from medvcd_sdk.files import DiskCache
from medvcd_sdk.hf.encodings import EncodingCache
from medvcd_sdk.methods import medvcd
from medvcd_sdk.plugin.method import Mix, Need
from medvcd_sdk.speed import compiler, graphs, layers
from medvcd_sdk.testing.catalogue import tiny_model


class Interpreter(compiler.Compiler):
    """Traces and cuts a step as the compiler does, then runs the pieces in Python."""

    def __init__(self):
        super().__init__()
        self.traces = {}

    def runner(self, key, function, tensors, free):
        key = (
            key,
            repr(free),
            tuple(t.shape for t, dims in zip(tensors, free, strict=True) if not dims),
        )
        if key not in self.traces:
            whole = graphs.trace(function, tensors, free)
            self.traces[key] = whole, *graphs.cut(whole)
        _, pieces, results = self.traces[key]

        def run(tensors):
            tensors = list(tensors)
            for piece in pieces:
                tensors += piece.graph(*(tensors[index] for index in piece.reads))
            return [tensors[index] for index in results]

        return run


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(layers, "_SMALLEST_WEIGHT", 1)


def interpreted(model, method="medvcd", draft=False, **options):
    wrapped = wrap(model, method, compile=True, draft=draft, **options)
    wrapped.compiler = Interpreter()
    return wrapped


def assert_same_as_uncompiled(wrapped, inputs, steps=10, atol=1e-4, **search):
    search |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    found, expected = (
        model.generate(**inputs, **search, return_dict_in_generate=True, output_logits=True)
        for model in (wrapped, wrap(wrapped.unwrapped, wrapped.method, draft=False))
    )
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=atol, rtol=0)
    for mine, theirs in zip(found.cache.layers, expected.cache.layers, strict=True):
        assert mine.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close(mine.keys, theirs.keys, atol=atol, rtol=0)


def test_one_graph_serves_every_length_and_its_layers_compile_once():
    wrapped = interpreted(tiny.llava(num_hidden_layers=4), refresh_every=7)
    assert_same_as_uncompiled(wrapped, tiny.prompt(5), steps=110, num_beams=2)
    assert_same_as_uncompiled(wrapped, tiny.prompt(90, images=2), num_beams=2)
    ((_, pieces, _),) = wrapped.compiler.traces.values()
    assert len({piece.graph.code for piece in pieces}) == 3  # The start, any layer and the head.


def test_the_history_catches_up_between_rare_selections():
    wrapped = interpreted(tiny.llava(num_hidden_layers=1), refresh_every=35, beta=0.7)
    assert_same_as_uncompiled(wrapped, tiny.prompt(), steps=38)


class Lagging(Method):
    """Hands on what it stored at the refresh before."""

    name = "lagging"
    needs = frozenset({Need.ATTENTION})

    def refreshes(self, step):
        return step % 2 == 0

    def attend(self, attention):
        earlier = attention.memory.get("read")
        if attention.refresh:
            attention.memory["read"] = attention.weights @ attention.values
        return Mix(attention.weights, earlier)


class Peeking(medvcd.MedVCD):
    def attend(self, attention):
        assert not attention.refresh or float(attention.weights.max()) <= 1
        return super().attend(attention)


@pytest.mark.parametrize("method", [Lagging(), Peeking(refresh_every=2)])
def test_a_plugins_refresh_may_read_values_and_its_old_memory(method):
    wrapped = interpreted(tiny.llava(num_hidden_layers=1), method)
    assert_same_as_uncompiled(wrapped, tiny.prompt(), steps=5)


@pytest.mark.parametrize("beams", [(1, 3), (3, 6)])
def test_one_graph_serves_all_small_batches_and_one_all_large_ones(beams):
    wrapped = interpreted(tiny.llava(num_hidden_layers=2), refresh_every=4)
    rows = [tiny.prompt(4, 2), tiny.prompt(9, seed=1), tiny.prompt(2, seed=2)]
    assert_same_as_uncompiled(wrapped, tiny.batch(rows), num_beams=beams[0])
    assert_same_as_uncompiled(wrapped, tiny.batch(rows[:2]), num_beams=beams[1])
    assert len(wrapped.compiler.traces) == 1


def test_an_image_that_is_already_encoded_needs_no_graph_of_its_own():
    wrapped = interpreted(tiny.llava(num_hidden_layers=1), "plain")
    wrapped.encodings = EncodingCache(2**20)
    for _ in range(2):
        wrapped.generate(**tiny.prompt(), max_new_tokens=2, min_new_tokens=2)
    assert len(wrapped.compiler.traces) == 1


@pytest.mark.parametrize("method", ["plain", "medvcd-paper", "vcd", "m3id", "pai", "dola"])
def test_other_methods(method):
    wrapped = interpreted(tiny.llava(), method)
    assert_same_as_uncompiled(wrapped, tiny.prompt(), num_beams=2)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl"])
def test_sliding_windows_and_multimodal_positions(model_type):
    model, inputs = tiny_model(model_type)
    assert_same_as_uncompiled(interpreted(model, refresh_every=5), inputs, steps=24, num_beams=2)


@pytest.mark.parametrize("write", [write_med_flamingo, lambda to: {"source": write_internvl2(to)}])
def test_cross_attention_and_dynamic_rotary_scaling(write, tmp_path):
    vlm = load(**write(tmp_path))
    expected = vlm.ask(tiny.picture(), "Why?", min_new_tokens=6, max_new_tokens=6)
    vlm.wrapped.compiler = Interpreter()
    found = vlm.ask(tiny.picture(), "Why?", min_new_tokens=6, max_new_tokens=6)
    assert found.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert len(vlm.wrapped.compiler.traces) == 1


def test_what_cannot_compile_is_refused(tmp_path, monkeypatch):
    class Branching(Method):
        name = "branching"

        def score(self, step):
            return step.logits * (2 if step.logits.max() > 0 else 1)

    monkeypatch.setenv("MEDVCD_CACHE", str(tmp_path))
    model = tiny.llava(num_hidden_layers=1)
    with pytest.raises(UnsupportedError, match="branch on tensor values"):
        wrap(model, Branching(), compile=True).generate(**tiny.prompt(), max_new_tokens=3)
    wrapped = wrap(model, compile=True)
    with model.lm_head.register_forward_hook(print), pytest.raises(UnsupportedError, match="hooks"):
        wrapped.generate(**tiny.prompt(), max_new_tokens=3)
    with pytest.raises(UnsupportedError, match="loop of its own"):
        wrap(model, "opera", compile=True)
    with pytest.raises(UnsupportedError, match="recurrent"):
        wrap(tiny_model("qwen3_5")[0], compile=True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
    with pytest.raises(UnsupportedError, match=r"needs torch 2\.14"):
        wrap(model, compile=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_code_is_right_and_is_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDVCD_CACHE", str(tmp_path))
    model = tiny.llava(num_hidden_layers=2)  # The second runs the first one's piece again.
    assert_same_as_uncompiled(wrap(model, compile=True), tiny.prompt(5), steps=50, num_beams=2)
    # A new wrapper starts as a later process does, with nothing but the folder.
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "trace", lambda *_: pytest.fail("traced again"))
        tiny.lively(model, seed=1)
        assert_same_as_uncompiled(wrap(model, compile=True), tiny.prompt(40), num_beams=2)

    # A damaged piece is compiled again, and the others are kept.
    damaged, *whole = sorted(tmp_path.glob("compiled/*.pt2"), key=lambda path: path.stat().st_size)
    written, content = [path.stat().st_mtime_ns for path in whole], damaged.read_bytes()
    quarter = len(content) // 4
    damaged.write_bytes(content[:quarter] + bytes(2 * quarter) + content[3 * quarter :])
    assert_same_as_uncompiled(wrap(model, compile=True), tiny.prompt(40), num_beams=2)
    assert DiskCache("compiled").read(damaged.name)
    assert [path.stat().st_mtime_ns for path in whole] == written

    damaged.parent.chmod(0o777)
    with pytest.raises(UnsupportedError, match="Other users can write"):
        wrap(model, compile=True).generate(**tiny.prompt(), max_new_tokens=3, min_new_tokens=3)


def test_a_plugin_is_traced_again_by_each_process_since_its_helpers_may_have_changed():
    def digests(method):
        compiler._class_digest.cache_clear()
        return compiler.code_digests([method, tiny.llava(num_hidden_layers=1)])

    assert digests(medvcd.MedVCD()) == digests(medvcd.MedVCD())
    assert digests(Lagging()) != digests(Lagging())


def test_a_changed_setting_that_repr_hides_is_traced_again():
    @dataclass(frozen=True, kw_only=True)
    class Nudge(Method):
        name = "nudge"
        bias: torch.Tensor = field(repr=False)

        def score(self, step):
            return step.logits + self.bias

    wrapped = interpreted(tiny.llava(num_hidden_layers=1), Nudge(bias=torch.zeros(96)))
    for method in (wrapped.method, Nudge(bias=torch.arange(96.0))):
        assert_same_as_uncompiled(wrapped.with_method(method), tiny.prompt(), steps=3)
