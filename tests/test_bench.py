"""The benchmark's arithmetic, on a clock that the arms set themselves."""

import pytest
import torch

from medvcd_sdk.bench import measuring, table
from medvcd_sdk.bench.measuring import RunOutput, TimedArm, compare


def test_ratios_pair_the_runs_of_one_round(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(measuring, "now", lambda: clock[0])

    def arm(name, *seconds):
        left = iter(seconds)

        def run():
            clock[0] += next(left)
            return RunOutput(100)

        return TimedArm(name, run, warm_up=lambda: None)

    arms = [
        arm("generate, float32", 20, 40, 80),
        arm("generate, bfloat16", 10, 20, 40),
        arm("medvcd", 10, 20, 40),
        arm("medvcd, compiled", 6, 11, 10),
        arm("plain, compiled", 5, 10, 5),
    ]
    results = compare("work", arms, torch.nn.Identity(), memory=False)
    assert [result.time_ratio for result in results] == pytest.approx([2, 1, 1, 0.55, 0.5])
    assert [result.plain_ratio for result in results] == [None, None, None, pytest.approx(1.2), 1]
    assert "1.20" in table.render({}, results)
