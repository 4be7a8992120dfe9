"""OPERA's loop: look ahead, penalise, take a beam step, and now and then roll back.

A batch moves in step, as logits processors expect. When one prompt rolls back, the others go back
with it and then repeat their own choices, so each ends as it would alone.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput

from medvcd_sdk.hf.beams import Beams, BeamSearch
from medvcd_sdk.methods.opera.decoder import LookAhead
from medvcd_sdk.ops.over_trust import extend_columns, over_trust, penalise, renormalise
from medvcd_sdk.plugin.method import Engine, Step

OPENING = 10
"""The first tokens of an answer, which have too little behind them to lean on."""
_STATES_KEPT = 512


class Settings(NamedTuple):
    """As `OPERA` describes them."""

    scale: float
    penalty_weight: float
    candidates: int
    threshold: int


@dataclass(frozen=True)
class State:
    """The search, as it stands before one position is chosen."""

    beams: Beams
    columns: Tensor
    """Each beam's column products, without its last token's row."""
    anchors: Tensor
    """What each beam slot leant on at every earlier position: (prompts, beams, positions)."""


class Rollbacks:
    """The states that the search may return to, and what it has banned at each."""

    def __init__(self, settings: Settings, beam_search: BeamSearch) -> None:
        self.settings, self.beam_search = settings, beam_search
        self.states: dict[int, State] = {}
        self.used: Counter[tuple[int, int]] = Counter()
        self.bans: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}
        """By prompt and position, the rows and tokens that were chosen there and regretted."""

    def remember(self, position: int, state: State) -> None:
        """Keep the state before `position`, and forget the oldest."""
        self.states[position] = state
        self.states.pop(position - _STATES_KEPT, None)

    def state_to_resume(self, anchors: Tensor, steered: Tensor) -> State | None:
        """The state to go back to, if some prompt's beams keep leaning on one token."""
        targets = []
        for prompt in steered.nonzero().flatten().tolist():
            if (target := self._target(prompt, anchors[prompt])) is not None:
                self._ban(prompt, target)
                targets.append(target)
        return self.states[min(targets)] if targets else None

    def _target(self, prompt: int, anchors: Tensor) -> int | None:
        anchor, now = int(anchors[:, -1].mode().values), anchors.shape[1] - 1
        if anchor < OPENING or not ((anchors == anchor).sum(1) > self.settings.threshold).all():
            return None
        for target in (anchor + 1, anchor):
            if self.used[prompt, target] < self.settings.candidates:
                return target if target < now and target in self.states else None
        return None

    def _ban(self, prompt: int, target: int) -> None:
        self.used[prompt, target] += 1
        # Later bans named beams that will not come about again.
        self.bans = {
            (p, at): ban for (p, at), ban in self.bans.items() if p != prompt or at <= target
        }
        rows, tokens = self.beam_search.last_choice(self.states[target + 1].beams)
        self.bans.setdefault((prompt, target), []).append((rows[prompt], tokens[prompt]))

    def choose_again(self, position: int, penalised: Tensor, scores: Tensor) -> None:
        """Where a prompt has rolled back to, give it its unpenalised scores less the bans."""
        width = self.beam_search.config.num_beams
        for prompt in range(len(scores) // width):
            if bans := self.bans.get((prompt, position)):
                rows = slice(prompt * width, (prompt + 1) * width)
                penalised[rows] = scores[rows]
                for ban in bans:
                    penalised[ban] = -torch.inf
                penalised[rows] = renormalise(penalised[rows])


def _look_ahead(
    settings: Settings, decoder: LookAhead, sequences: Tensor, scores: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """The penalised scores, and the anchor of most of each row's candidates."""
    best, candidates = scores.topk(min(settings.candidates, scores.shape[1]))
    count = candidates.shape[1]
    ahead = decoder.read(
        torch.cat([sequences.repeat_interleave(count, 0), candidates.view(-1, 1)], 1)
    )
    columns = extend_columns(columns.repeat_interleave(count, 0), ahead.on_answer, settings.scale)
    phi, anchors = over_trust(columns)
    penalties = -ahead.on_image if columns.shape[1] <= OPENING else phi
    best = penalise(best, settings.penalty_weight * penalties.view_as(best))
    penalised = torch.full_like(scores, -torch.inf).scatter_(1, candidates, best)
    # On the CPU, a tie goes to the earliest anchor.
    return penalised, anchors.view_as(best).cpu().mode().values


def search(
    settings: Settings,
    engine: Engine,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    """OPERA's beam search, with the arguments and result of a `custom_generate` loop."""
    config = generation_config
    decoder = LookAhead(engine, model, input_ids, config, arguments)
    beam_search = BeamSearch(model, config, stopping_criteria, input_ids)
    rollbacks = Rollbacks(settings, beam_search)
    shape = (decoder.prompts, config.num_beams)
    with_image = decoder.has_image.repeat_interleave(config.num_beams).unsqueeze(1)
    no_anchors = torch.zeros(*shape, 0, dtype=torch.long, device="cpu")
    state = State(beam_search.first, decoder.reading.on_answer, no_anchors)
    records: dict[str, list[Tensor]] = {
        name: []
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    while (beams := state.beams).open.any():
        position, sequences = beams.length - beam_search.start, beams.sequences
        rollbacks.remember(position, state)
        logits, on_answer, _ = decoder.read(sequences)
        engine.observe(Step(sequences.new_tensor(position), logits, None, None), logits)
        plain = logits_processor(sequences, logits.log_softmax(-1))
        columns = extend_columns(state.columns, on_answer, settings.scale)
        scores, anchor = _look_ahead(settings, decoder, sequences, plain, columns)
        anchors = torch.cat([state.anchors, anchor.view(*shape, 1)], 2)
        if earlier := rollbacks.state_to_resume(anchors, decoder.has_image & beams.open):
            state = earlier
            continue
        scores = scores.where(with_image, plain)
        rollbacks.choose_again(position, scores, plain)
        for name, steps in records.items():
            steps[position:] = [scores if name == "scores" else logits]
        beams = beam_search.advance(beams, scores)
        state = State(beams, columns[beam_search.last_choice(beams)[0].flatten()], anchors)
    best, cache = beam_search.best(beams), decoder.settle(beams.sequences)
    if not config.return_dict_in_generate:
        return best.tokens
    return GenerateBeamDecoderOnlyOutput(
        sequences=best.tokens,
        sequences_scores=best.scores if config.output_scores else None,
        beam_indices=best.parents,
        cache=cache,
        **{name: tuple(steps) for name, steps in records.items()},
    )
