"""Lets transformers prepare a `generate` call and search, while the engine runs the model."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationMixin, LogitsProcessorList

from medvcd_sdk.errors import MedVCDError, OptionError

Kwargs = dict[str, Any]
Forward = Callable[..., Any]

_LOOP_OPTIONS = ("synced_gpus", "streamer", "tokenizer")


def reraise_as_option_error(check: Callable[..., Any]) -> Callable[..., Any]:
    """One of transformers' checks of its arguments, raising our error."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except MedVCDError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(f"`generate` refuses its arguments: {error}") from None

    return checked


def generation_config(model: Any, arguments: Kwargs) -> Any:
    """The config that `generate` will make of `arguments`. `model` is a weight-sharing copy.

    What its checkpoint prefers for speed alone gives way.
    """
    for module in model.modules():
        if preferred := vars(module).get("generation_config"):
            module.generation_config = copy(preferred)
            module.generation_config.cache_implementation = None
            module.generation_config.use_cache = True
    settings = {name: value for name, value in arguments.items() if name != "generation_config"}
    prepare = reraise_as_option_error(model._prepare_generation_config)
    return prepare(arguments.get("generation_config"), **settings)[0]


def end_tokens(eos_token_id: Any) -> list[int]:
    """A config's end tokens, which may be none, one or several, as a list."""
    return torch.as_tensor([] if eos_token_id is None else eos_token_id).flatten().tolist()


def read_prompt(model: Any, input_ids: Tensor, config: Any, arguments: Kwargs) -> Any:
    """The model's output for the part of the prompt that its cache lacks."""
    return model._prefill(input_ids, config, arguments)


def one_token_longer(model: Any, output: Any, arguments: Kwargs) -> Kwargs:
    """A loop's arguments, with their masks and positions extended by a token."""
    longer: Kwargs = model._update_model_kwargs_for_generation(
        output, dict(arguments), is_encoder_decoder=model.config.is_encoder_decoder
    )
    return longer


def reorder_rows(model: Any, cache: Any, rows: Tensor) -> None:
    """From a method's own loop: make the cache, and all that is kept beside it, hold `rows`."""
    model._reorder_cache(cache, rows)


@dataclass(frozen=True)
class PreparedCall:
    """A `generate` call at the moment when its search would start."""

    generator: Any
    """The module whose loop it is: the model, or its language model."""
    config: Any
    input_ids: Tensor
    arguments: Kwargs
    """These two have a row for each beam or sample."""
    prompt_ids: Tensor
    prompt_arguments: Kwargs
    """These two have a row for each prompt, if each is to be read once."""
    processors: Sequence[Any]
    """The logits processors that the config asks for, and the caller's own."""
    warpers: Sequence[Any]
    """Those that come last, such as the temperature."""
    stopping_criteria: Any
    options: Kwargs

    def read_prompt(self, forward: Forward, cache: Any) -> Any:
        """Hand the prompt to `forward`, in the model's place. The search goes on with `cache`."""
        self._divert(forward)
        self.arguments["cache"] = self.prompt_arguments["cache"] = cache
        return read_prompt(self.generator, self.prompt_ids, self.config, self.prompt_arguments)

    def first_step_inputs(self, output: Any) -> Kwargs:
        """`forward`'s arguments for the first new token, for which any token stands in."""
        inputs: Kwargs = self.generator.prepare_inputs_for_generation(
            pad(self.input_ids, (0, 1)),
            next_sequence_length=1,
            **one_token_longer(self.generator, output, self.arguments),
        )
        return inputs

    def search(
        self,
        first_output: Any,
        forward: Forward,
        reorder: Callable[[Tensor], None],
        processors: Sequence[Any],
        stopping_criteria: Any,
        loop: Callable[..., Any] | None = None,
    ) -> Any:
        """Run `loop`, or transformers' own, from the prompt's output on."""

        def reorder_cache(cache: Any, rows: Tensor) -> Any:
            reorder(rows)
            return cache

        generator = self.generator
        self._divert(forward)
        generator._prefill = lambda *_, **__: first_output
        generator._reorder_cache = reorder_cache
        stock = (
            type(generator)._beam_search if self.config.num_beams > 1 else type(generator)._sample
        )
        return (loop or stock)(
            generator,
            self.input_ids,
            logits_processor=LogitsProcessorList(processors),
            stopping_criteria=stopping_criteria,
            generation_config=self.config,
            **self.options,
            **self.arguments,
        )

    def _divert(self, forward: Forward) -> None:
        # transformers reads the signature to learn what the model takes.
        self.generator.forward = update_wrapper(partial(forward), self.generator.forward)


def generate_through(
    model: Any, arguments: Kwargs, run: Callable[[PreparedCall], Any], *, read_once: bool
) -> Any:
    """`model.generate`, with `run` in place of its search. `model` is a weight-sharing copy.

    With `read_once`, a prompt is not repeated for each of its beams before it is read.
    """
    unexpanded: list[tuple[Tensor, Kwargs]] = []
    warpers_follow = object()

    def expand(stock: Forward, expand_size: int, input_ids: Tensor, **kwargs: Any) -> Any:
        if expand_size > 1 and read_once:
            unexpanded.append((input_ids, dict(kwargs)))
            del unexpanded[0][1]["is_encoder_decoder"]
            kwargs.pop("mm_encoder_outputs", None)
            if "encoder_outputs" in kwargs:
                kwargs["encoder_outputs"] = copy(kwargs["encoder_outputs"])
        return stock(expand_size=expand_size, input_ids=input_ids, **kwargs)

    def build_processors(stock: Forward, **given: Any) -> Any:
        # Taken from the call, since some models' own `generate` would drop them.
        own = LogitsProcessorList([*(arguments.get("logits_processor") or []), warpers_follow])
        return stock(**given | {"logits_processor": own})

    def loop(generator: Any, input_ids: Tensor, **given: Any) -> Any:
        processors, config = given.pop("logits_processor"), given.pop("generation_config")
        criteria, place = given.pop("stopping_criteria"), processors.index(warpers_follow)
        options = {name: given.pop(name) for name in _LOOP_OPTIONS if name in given}
        ids, per_prompt = unexpanded[0] if unexpanded else (input_ids, {})
        before, after = processors[:place], processors[place + 1 :]
        rows = input_ids, given, ids, given | per_prompt
        return run(PreparedCall(generator, config, *rows, before, after, criteria, options))

    for module in model.modules():
        if isinstance(module, GenerationMixin):
            module._expand_inputs_for_generation = partial(
                expand, module._expand_inputs_for_generation
            )
            module._get_logits_processor = partial(build_processors, module._get_logits_processor)
            for name in (
                "_get_logits_processor",
                "_validate_model_kwargs",
                "_validate_generation_mode",
            ):
                setattr(module, name, reraise_as_option_error(getattr(module, name)))
            # transformers would withhold the tokenizer and the streamer from a custom loop.
            module._extract_generation_mode_kwargs = partial(
                lambda stock, _, *args: stock(None, *args), module._extract_generation_mode_kwargs
            )
    return model.generate(**arguments | {"custom_generate": loop})
