"""`generate` takes what transformers' takes, and returns what it returns."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode
from transformers import (
    DynamicCache,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    TextIteratorStreamer,
)

from medvcd_sdk import MedVCD, MedVCDError, wrap
from medvcd_sdk.errors import InputError, NoImageWarning, NumericalError, UnsupportedError
from medvcd_sdk.testing import check_adapter, check_method
from medvcd_sdk.testing.probes import leaving_no_trace

OFF = {"alpha": 0, "beta": 0, "keep_ratio": 1}
SEARCHES = [
    {},
    {"do_sample": True, "top_p": 0.9},
    {"do_sample": True, "num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 2, "do_sample": True},
]


@pytest.fixture(scope="module")
def model():
    return tiny.llava()


def run(model, inputs, **settings):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **defaults | settings)


def logits(output):
    return torch.stack(output.logits, 1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_conformance(model):
    check_adapter(model, tiny.prompt())
    for method in ("plain", "medvcd", "medvcd-paper"):
        check_method(method)


@pytest.mark.parametrize("search", SEARCHES)
def test_off_is_the_bare_model_and_on_is_not(model, search):
    inputs = tiny.batch([tiny.prompt(), tiny.prompt(words=3, seed=1)])
    bare, on = run(model, inputs, **search), run(wrap(model), inputs, **search)
    for off in (wrap(model, **OFF), wrap(model, "plain")):
        assert torch.equal(run(off, inputs, **search).sequences, bare.sequences)
    assert (type(on), on.keys()) == (type(bare), bare.keys())
    assert on.sequences.shape == bare.sequences.shape
    assert on.cache.layers[0].keys.shape == bare.cache.layers[0].keys.shape
    assert ((on.logits[0] - bare.logits[0]).abs().amax(1) > 1e-2).all()
    assert torch.equal(run(wrap(model), inputs, **search).sequences, on.sequences)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("method", ["medvcd", "medvcd-paper"])
def test_each_row_of_a_ragged_batch_equals_its_solo_run(model, side, method):
    rows = [tiny.prompt(4, 2), tiny.prompt(9, 1, seed=1), tiny.prompt(5, 0, seed=2)]
    wrapped, inputs = wrap(model, method, refresh_every=3), tiny.batch(rows, side)
    with pytest.warns(NoImageWarning, match=r"\[2\]"):
        together = run(wrapped, inputs)
    assert torch.equal(together.sequences[:, :-8], inputs["input_ids"])
    solos = [run(wrapped, rows[0]), run(wrapped, rows[1])]
    solos.append(run(model, rows[2], **wrapped.method.generation_defaults))
    for row, solo in enumerate(solos):
        assert torch.equal(together.sequences[row, -8:], solo.sequences[0, -8:])
        assert_close(logits(together).chunk(3)[row], logits(solo))


def test_the_contrast_takes_no_second_pass_or_encoding(model):
    calls = []
    parts = (model.model.vision_tower, model.model.language_model, model.lm_head)
    hooks = [part.register_forward_hook(lambda m, *_: calls.append(type(m))) for part in parts]
    run(wrap(model), tiny.prompt(), num_beams=2)
    for hook in hooks:
        hook.remove()
    assert [calls.count(type(part)) for part in parts] == [1, 8, 8]


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cutoff_leaves_the_best_allowed_token(model, beams):
    inputs, strict = tiny.prompt(), wrap(model, plausibility=1.0, beta=0, keep_ratio=1)
    best, second = run(model, inputs).logits[0][0].topk(2).indices.tolist()
    for ban in (
        {"bad_words_ids": [[best]]},
        {"sequence_bias": [[[best], -100.0]]},
        {"eos_token_id": best, "min_new_tokens": 1},
    ):
        output = run(strict, inputs, max_new_tokens=1, num_beams=beams, **ban)
        assert output.sequences[0, -1] == second
    forced = run(strict, inputs, num_beams=beams, prefix_allowed_tokens_fn=lambda *_: [50])
    assert forced.sequences[0, -8:].tolist() == [50] * 8


def test_beam_scores_are_probabilities_of_plausible_tokens(model):
    scores = run(wrap(model), tiny.prompt(), num_beams=2, output_scores=True).scores
    assert_close(torch.stack(scores).exp().sum(-1), torch.ones(8, 2))


def test_positional_inputs_config_streamer_and_hidden_states(model):
    inputs, wrapped = tiny.prompt(), wrap(model, "medvcd-paper")
    streamer = TextIteratorStreamer(
        tokenizer := tiny.byte_tokenizer("<p>", "<e>"), skip_prompt=True
    )
    config = GenerationConfig(max_new_tokens=5, num_beams=1)
    tokens = wrapped.generate(
        inputs["input_ids"], config, pixel_values=inputs["pixel_values"], streamer=streamer
    )
    assert "".join(streamer) == tokenizer.decode(tokens[0, -5:])
    ours, bare = (run(m, inputs, output_hidden_states=True) for m in (wrap(model), model))
    for found, expected in zip(ours.hidden_states, bare.hidden_states, strict=True):
        assert [state.shape for state in found] == [state.shape for state in expected]


@pytest.mark.parametrize("method", ["plain", "medvcd"])
def test_encoded_images_survive_beam_search(model, method):
    inputs = tiny.prompt()
    expected = run(wrap(model, method), inputs, num_beams=2).sequences
    with torch.no_grad():
        features = model.model.get_image_features(inputs.pop("pixel_values"))
    for _ in range(2):
        found = run(
            wrap(model, method), inputs, num_beams=2, mm_encoder_outputs={"image": features}
        )
        assert torch.equal(found.sequences, expected)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_after_an_exception(model, error):
    def fail(ids, scores):
        raise error

    inputs = tiny.prompt()
    before, wrapped = run(model, inputs), wrap(model, draft=False)
    answer = run(wrapped, inputs)
    with leaving_no_trace(model), pytest.raises(error):
        run(wrapped, inputs, logits_processor=[fail])
    assert torch.equal(logits(run(model, inputs)), logits(before))
    assert torch.equal(logits(run(wrapped, inputs)), logits(answer))


def test_the_cache_is_freed_without_a_collection(model):
    gc.disable()
    try:
        cache = weakref.ref(run(wrap(model), tiny.prompt(), num_beams=2).cache)
        assert cache() is None
    finally:
        gc.enable()


def test_threads_get_the_answers_that_they_get_alone(model):
    jobs = [(m, tiny.prompt(3 + n, seed=n)) for n, m in enumerate([wrap(model), model] * 2)]
    alone = [logits(run(*job)) for job in jobs]
    barrier = threading.Barrier(len(jobs), timeout=120)

    def in_lockstep(ids, scores):
        barrier.wait()
        return scores

    with ThreadPoolExecutor(len(jobs)) as pool:
        together = pool.map(lambda job: logits(run(*job, logits_processor=[in_lockstep])), jobs)
    for found, expected in zip(together, alone, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("first", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("turn", ["text", "pixels again", "new image"])
@pytest.mark.parametrize("method", ["medvcd", "medvcd-paper"])
def test_a_second_turn_equals_a_fresh_run(model, method, turn, first):
    wrapped, inputs = wrap(model, method), tiny.prompt()
    earlier = run(wrapped, inputs, **first)
    more = tiny.prompt(images=int(turn == "new image"), seed=4)
    ids = torch.cat([earlier.sequences, more["input_ids"]], 1)
    pixels = torch.cat([row["pixel_values"] for row in (inputs, more) if "pixel_values" in row])
    fresh = run(wrapped, {"input_ids": ids, "pixel_values": pixels})
    given = {} if turn == "text" else {"pixel_values": pixels[-1:]}
    again = run(wrapped, {"input_ids": ids, **given}, cache=earlier.cache)
    assert_close(logits(again), logits(fresh))
    assert again.cache is earlier.cache


def test_a_second_turn_given_the_old_pixels_too_says_so_and_can_be_asked_again(model):
    wrapped, inputs, more = wrap(model), tiny.prompt(), tiny.prompt(seed=4)
    earlier = run(wrapped, inputs)
    ids = torch.cat([earlier.sequences, more["input_ids"]], 1)
    whole = {
        "input_ids": ids,
        "pixel_values": torch.cat([i["pixel_values"] for i in (inputs, more)]),
    }
    with pytest.raises(InputError, match="new images alone"):
        run(wrapped, whole, cache=earlier.cache)
    again = run(wrapped, whole | {"pixel_values": more["pixel_values"]}, cache=earlier.cache)
    assert_close(logits(again), logits(run(wrapped, whole)))


def test_a_prompt_that_ends_with_its_image_is_refused_by_cause(model):
    inputs = tiny.prompt(words=0)
    inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    with pytest.raises(InputError, match="Put text after it"):
        run(wrap(model), inputs)


def test_a_cache_without_history_is_read_afresh_or_refused(model):
    inputs = tiny.prompt()
    ids = run(model, inputs).sequences
    fresh = run(wrap(model), {"input_ids": ids, "pixel_values": inputs["pixel_values"]})
    again = run(wrap(model), {"input_ids": ids}, cache=run(wrap(model, "plain"), inputs).cache)
    assert_close(logits(again), logits(fresh))
    with pytest.raises(InputError, match="without `cache`"):
        run(wrap(model), {"input_ids": ids}, cache=run(model, inputs).cache)
    empty = DynamicCache(config=model.config)
    assert run(wrap(model), inputs, cache=empty).cache is empty


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("medvdc", {}, "Did you mean 'medvcd'"),
        ("medvcd", {"alhpa": 1}, "'alhpa'. Did you mean 'alpha'"),
        ("medvcd", {"keep_ratio": 80}, r"keep_ratio=80 is outside \(0, 1\]; for 80% pass 0.8"),
        ("medvcd", {"keep_ratio": 0}, "keep_ratio=0"),
        ("medvcd", {"alpha": float("nan")}, "alpha=nan"),
        ("medvcd", {"beta": "0.1"}, "beta='0.1' is not a number"),
        ("medvcd", {"refresh_every": 1.5}, "whole number"),
        (MedVCD(), {"stop_layer": 4}, "stop_layer=4 is past the 3 layers"),
        ("plain", {"alpha": 1}, "'alpha'"),
        ("medvcd", {"adapter": "nope"}, "adapter 'nope'"),
        ("absent.json", {}, "not a settings file"),
    ],
)
def test_bad_settings_are_refused_by_name(model, method, options, message):
    with pytest.raises(MedVCDError, match=message):
        wrap(model, method, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_lookup_num_tokens": 3}, "assisted_generation"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "contrastive_search"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"cache_implementation": "static"}, "compile=True"),
        ({"custom_generate": "some/repository"}, "custom_generate"),
        ({"output_attentions": True}, "output_attentions"),
        ({"prefill_chunk_size": 4}, "prefill_chunk_size"),
        ({"alpha": 0.5}, "alpha"),
        ({"num_beams": 0}, "num_beams=0"),
        ({"input_ids": None}, "input_ids"),
    ],
)
def test_bad_calls_are_refused_before_any_work(arguments, message):
    model = tiny.llava()
    model.model.vision_tower.register_forward_pre_hook(lambda *_: pytest.fail("work began"))
    with pytest.raises(MedVCDError, match=message):
        wrap(model).generate(**tiny.prompt() | arguments, max_new_tokens=2)


def test_a_text_only_model_is_refused():
    with pytest.raises(UnsupportedError, match=r"LlamaForCausalLM.*text-only"):
        wrap(LlamaForCausalLM(LlamaConfig(**tiny.TEXT)))


@pytest.mark.parametrize("method", ["plain", "medvcd"])
def test_overflow_in_float16_names_the_remedy(method):
    model, inputs = tiny.llava().half(), tiny.prompt()
    model.model.language_model.layers[0].mlp.up_proj.weight.data *= 6e4
    with pytest.raises(NumericalError, match="bfloat16"):
        run(wrap(model, method), inputs)


def test_wrapping_twice_replaces_the_method(model):
    twice = wrap(wrap(model, alpha=2), alpha=0)
    assert twice.unwrapped is model
    assert twice.config is model.config
    assert twice.describe(**tiny.prompt()).splitlines()[:2] == [
        "token-id adapter on LlavaForConditionalGeneration: 3 attention layers, 16 visual tokens",
        "medvcd: VATS, SAC",
    ]


def test_sixteen_bit_logits_keep_their_differences_under_a_large_offset():
    model, inputs = tiny.llava(attention_bias=True, rope_theta=1e12), tiny.prompt()
    attention = model.model.language_model.layers[0].self_attn
    # The slowest rotary pair barely turns, so it adds the same to every logit.
    attention.q_proj.bias.data[3::8], attention.k_proj.bias.data[3::8] = 32, 128
    attention.q_proj.weight.data[3::4] = attention.k_proj.weight.data[3::4] = 0
    exact = run(wrap(model, alpha=0, keep_ratio=1), inputs).logits[0]
    found = run(wrap(model.bfloat16(), alpha=0, keep_ratio=1), inputs).logits[0]
    assert (found - exact).abs().max() < 0.5


def test_a_repetition_penalty_ignores_padding(model):
    rows = [tiny.prompt(2), tiny.prompt(9, seed=1)]
    settings = {"repetition_penalty": 3.0, "output_scores": True}
    together, alone = (
        run(wrap(model, plausibility=1e-9), i, **settings) for i in (tiny.batch(rows), rows[0])
    )
    assert_close(together.scores[0][0], alone.scores[0][0])


def test_placeholders_without_pixels_are_refused(model):
    inputs, more = tiny.prompt(), tiny.prompt(seed=1)
    with pytest.raises(InputError, match="no pixels"):
        run(wrap(model), {"input_ids": inputs["input_ids"]})
    first = run(wrap(model), inputs)
    more["input_ids"] = torch.cat(
        [first.sequences, more.pop("attention_mask") * more["input_ids"]], 1
    )
    second = run(wrap(model), more, cache=first.cache)
    with pytest.raises(InputError, match="all its images"):
        run(wrap(model, "m3id"), {"input_ids": second.sequences}, cache=second.cache)


@pytest.mark.parametrize("off", [{"method": "plain"}, OFF])
def test_plain_decoding_of_a_right_padded_batch_equals_its_solo_runs(model, off):
    rows = [tiny.prompt(2), tiny.prompt(9, seed=1)]
    together = run(wrap(model, **off), tiny.batch(rows, "right"))
    assert_close(logits(together)[:1], logits(run(model, rows[0])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_a_padded_batch_holds_and_attention_logits_stay_wide(model, dtype):
    seen = []

    class Watched(MedVCD):
        def attention_bias(self, attention):
            seen.append(attention.logits.dtype)
            return super().attention_bias(attention)

    inputs, wrapped = (
        tiny.batch([tiny.prompt(2), tiny.prompt(9)]),
        wrap(model, Watched(keep_ratio=1)),
    )
    with torch.autocast("cpu", dtype):
        found = run(wrapped, inputs).logits[0]
    assert set(seen) == {torch.float32}
    assert (found - run(wrapped, inputs).logits[0]).abs().max() < 0.3


def test_inference_mode_changes_nothing(model):
    inputs = tiny.batch([tiny.prompt(2), tiny.prompt(9)])
    with torch.inference_mode():
        found = run(wrap(model), inputs)
    assert torch.equal(logits(found), logits(run(wrap(model), inputs)))


def test_a_long_prompt_makes_no_tensor_that_grows_with_its_square():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    wrapped, sizes = wrap(tiny.llava(num_hidden_layers=1, max_position_embeddings=9000)), []
    for words in (2000, 8000):
        with Largest() as largest:
            run(wrapped, tiny.prompt(words), max_new_tokens=2)
        sizes.append(largest.size)
    assert sizes[1] < 4.2 * sizes[0]
