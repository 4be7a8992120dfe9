"""transformers' beam search, a step at a time, as values that a rollback can return to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# transformers' score for a slot that holds no beam.
_EMPTY = -1e9


@dataclass(frozen=True)
class Hypotheses:
    """Each tensor starts (prompts, beams)."""

    tokens: Tensor
    scores: Tensor
    parents: Tensor
    """The row that each new token continued."""


@dataclass(frozen=True)
class Beams:
    """A beam search as it stands between two steps."""

    length: int
    running: Hypotheses
    finished: Hypotheses
    filled: Tensor
    """Which of `finished` hold a hypothesis."""
    promising: Tensor
    """Whether a prompt's running beams may yet beat its finished ones: (prompts, 1)."""
    open: Tensor
    """Whether a prompt's search goes on: (prompts,)."""

    @property
    def sequences(self) -> Tensor:
        """The running beams' tokens: (rows, length)."""
        return self.running.tokens.flatten(0, 1)[:, : self.length]


class BeamSearch:
    """Takes the steps. `first` is where the search starts."""

    def __init__(self, model: Any, config: Any, stopping_criteria: Any, prompts: Tensor) -> None:
        self.model, self.config, self.stopping_criteria = model, config, stopping_criteria
        self.start = prompts.shape[1]
        ends = config._eos_token_tensor
        self.continuations = config.num_beams * (2 if ends is None else max(2, 1 + len(ends)))
        prompts = prompts.unflatten(0, (-1, config.num_beams))
        shape, room = prompts.shape[:2], config.max_length - self.start
        filler = -1 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        tokens = pad(prompts, (0, room), value=filler)
        parents = prompts.new_full((*shape, room), -1, dtype=torch.int32)
        empty = prompts.new_full(shape, _EMPTY, dtype=torch.float32)
        everywhere = torch.ones_like(empty, dtype=torch.bool)
        self.first = Beams(
            self.start,
            Hypotheses(tokens, pad(empty[:, 1:], (1, 0)), parents),
            Hypotheses(tokens, empty, parents),
            filled=~everywhere,
            promising=everywhere[:, :1],
            open=everywhere[:, 0],
        )

    def advance(self, beams: Beams, scores: Tensor) -> Beams:
        """Extend the beams by one token, given its log-probabilities: (rows, vocabulary)."""
        model, config, running, finished = self.model, self.config, beams.running, beams.finished
        prompts, width = running.scores.shape
        place = {"cur_len": beams.length, "decoder_prompt_len": self.start}
        rules = {"length_penalty": config.length_penalty, "early_stopping": config.early_stopping}
        top_scores, top_tokens, top_parents = model._get_top_k_continuations(
            (scores + running.scores.view(-1, 1)).view(prompts, -1),
            running.tokens,
            running.parents,
            **place,
            do_sample=False,
            beams_to_keep=self.continuations,
            num_beams=width,
            batch_size=prompts,
        )
        continued = top_tokens.flatten(0, 1)[:, : beams.length + 1]
        stopped = self.stopping_criteria(continued, None).view(prompts, -1)
        running = Hypotheses(
            *model._get_running_beams_for_next_iteration(
                top_scores, top_tokens, top_parents, stopped, width
            )
        )
        *best, filled = model._update_finished_beams(
            sequences=finished.tokens,
            beam_scores=finished.scores,
            beam_indices=finished.parents,
            topk_running_sequences=top_tokens,
            topk_log_probs=top_scores,
            topk_running_beam_indices=top_parents,
            is_early_stop_heuristic_unsatisfied=beams.promising,
            is_sent_finished=beams.filled,
            next_token_hits_stopping_criteria=stopped,
            top_num_beam_mask=torch.arange(self.continuations, device=scores.device) < width,
            num_beams=width,
            **place | rules,
        )
        finished, place["cur_len"] = Hypotheses(*best), beams.length + 1
        promising = model._check_early_stop_heuristic(
            beams.promising,
            running.scores,
            finished.scores,
            filled,
            max_length=config.max_length,
            **place | rules,
        )
        full = filled.all(1) & (config.early_stopping is True)
        goes_on = promising[:, 0] & ~full & ~stopped.all(1)
        return Beams(beams.length + 1, running, finished, filled, promising, goes_on)

    def last_choice(self, beams: Beams) -> tuple[Tensor, Tensor]:
        """The row that each beam came from, and the token that it added: (prompts, beams)."""
        running, last = beams.running, beams.length - 1
        return running.parents[..., last - self.start].long(), running.tokens[..., last]

    def best(self, beams: Beams) -> Hypotheses:
        """The hypotheses to return, one a row."""
        tokens, scores, parents = (
            part[:, : self.config.num_return_sequences].flatten(0, 1)
            for part in vars(beams.finished).values()
        )
        longest = int((parents >= 0).sum(1).max())
        return Hypotheses(tokens[:, : self.start + longest], scores, parents[:, :longest])
