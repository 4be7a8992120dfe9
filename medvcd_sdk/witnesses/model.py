"""Witnesses that are the wrapped model itself."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool1d

from medvcd_sdk.plugin.loader import Turn
from medvcd_sdk.plugin.witness import Floats, Sample, Witness

_STRETCHES = 16


class OwnFeatures(Witness):
    """A probe on the model's own visual tokens, whose encoding it shares with the answer."""

    name = "features"
    describes_images = True

    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        replier = self.model.replier("plain")
        inputs = replier.encode([[Turn([each.image], "?")] for each in samples], 1)
        # Tokens run in reading order, so each stretch of them is one region of the image.
        rows = [
            adaptive_avg_pool1d(states.float().T, _STRETCHES).flatten()
            for states in replier.wrapped.visual_states(**inputs)
        ]
        return torch.stack(rows).cpu().numpy()


class OwnAnswers(Witness):
    """The model's own answers, when it is asked whether the image shows each finding."""

    name = "answers"

    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        from medvcd_sdk.checking.self_check import ask_about

        support = np.array([ask_about(self.model, each.image, findings) for each in samples])
        return np.asarray(np.arctanh((2 * support - 1).clip(-0.999999, 0.999999)))

    def score(self, measured: Floats, findings: Sequence[str]) -> Floats:
        return measured
