"""Runs the model on any set of answers, reusing as much of the cache as they share with it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from medvcd_sdk.hf.loop import one_token_longer, read_prompt, reorder_rows
from medvcd_sdk.ops.over_trust import strongest_head
from medvcd_sdk.plugin.method import Engine


class LastToken(NamedTuple):
    """What the model makes of each row's last token."""

    logits: Tensor
    on_answer: Tensor
    """Its last layer's attention on the answer so far: (rows, tokens)."""
    on_image: Tensor
    """And in all on the image: (rows,)."""


class LookAhead:
    """Rows come grouped by prompt, the same number for each."""

    def __init__(
        self, engine: Engine, model: Any, prompts: Tensor, config: Any, arguments: dict[str, Any]
    ) -> None:
        self.engine, self.model = engine, model
        self.beams, self.start = len(prompts), prompts.shape[1]
        self.prompts = self.beams // config.num_beams
        self.prefill = read_prompt(model, prompts, config, arguments)
        self.cache = arguments["cache"]
        self.first_arguments, self.arguments, self.extended = arguments, arguments, 0
        visual = engine.memories()[-1]["visual"]
        self.prompt_keys = visual.shape[-1]
        self.has_image = visual[:: config.num_beams].flatten(1).any(1).to(prompts.device)
        self.held = prompts[:, self.start :]
        """The answer in each row of the cache."""
        self.reading = self._reading(self.prefill)

    def read(self, sequences: Tensor) -> LastToken:
        """Rows that the last pass read, such as candidates that became beams, cost no new pass."""
        length = sequences.shape[1] - self.start
        rows, shared = self._closest(sequences)
        if shared == length == self.held.shape[1]:
            return LastToken._make(part[rows] for part in self.reading)
        kept = min(shared, length - 1)
        self._hold(rows, kept)
        for count in range(kept + 1, length + 1):
            output = self.model(**self._inputs(sequences, count), return_dict=True)
        self.held, self.reading = sequences[:, self.start :], self._reading(output)
        return self.reading

    def settle(self, sequences: Tensor) -> Any:
        """The cache as beam search leaves it, one token short of `sequences`."""
        self._hold(*self._closest(sequences[:, :-1]))
        return self.cache

    def _closest(self, sequences: Tensor) -> tuple[Tensor, int]:
        """For each sequence the cache's row that agrees longest, and how far all those agree."""
        length = min(sequences.shape[1] - self.start, self.held.shape[1])
        wanted = sequences[:, self.start : self.start + length].unflatten(0, (self.prompts, -1))
        held = self.held[:, :length].unflatten(0, (self.prompts, -1))
        shared, rows = (wanted[:, :, None] == held[:, None]).cumprod(-1).sum(-1).max(-1)
        first_rows = torch.arange(self.prompts, device=rows.device) * held.shape[1]
        return (rows + first_rows[:, None]).flatten(), int(shared.min())

    def _hold(self, rows: Tensor, length: int) -> None:
        self.cache.crop(length - self.held.shape[1])
        reorder_rows(self.model, self.cache, rows)

    def _inputs(self, sequences: Tensor, count: int) -> dict[str, Any]:
        """The arguments that read the answer's token number `count`."""
        if count < self.extended:
            self.arguments, self.extended = self.first_arguments, 0
        for _ in range(self.extended, count):
            self.arguments = one_token_longer(self.model, self.prefill, self.arguments)
        self.extended, copies = count, len(sequences) // self.beams
        sequences = sequences[:, : self.start + count]
        inputs: dict[str, Any] = self.model.prepare_inputs_for_generation(
            sequences[::copies], next_sequence_length=1, **self.arguments
        )
        for name, value in inputs.items():
            # Multimodal rotary positions are (axes, batch, tokens).
            dim = -2 if name == "position_ids" else 0
            if isinstance(value, Tensor) and value.ndim and value.shape[dim] == self.beams:
                inputs[name] = value.repeat_interleave(copies, dim)
        return inputs | {"input_ids": sequences[:, -1:].to(inputs["input_ids"])}

    def _reading(self, output: Any) -> LastToken:
        last = self.engine.memories()[-1]
        row = strongest_head(last["weights"].flatten(1, 2))
        on_image = (row * last["visual"][:, 0]).sum(-1)
        parts = output.logits[:, -1], row[:, self.prompt_keys :], on_image
        return LastToken._make(part.to(self.held.device, torch.float32) for part in parts)
