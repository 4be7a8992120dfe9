"""Runs arms in turn, so that a machine's drift falls on all alike."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch
from torch import nn

from medvcd_sdk.errors import MedVCDError
from medvcd_sdk.speed import on_a_roomy_stack

COMPILED = ", compiled"
"""Follows a method's name in the name of its compiled arm."""
STOCK = "generate"
"""Starts the name of each arm that runs the bare model. Ratios are to the quickest of them."""


# A stock arm that is this much slower than another in the first round runs no second.
_CLEARLY = 1.4


class RunOutput(NamedTuple):
    """What one run of an arm produced."""

    tokens: int
    """New tokens, over all rows."""
    decoding_seconds: float | None = None
    """The time after the first token, where the arm knows it."""


@dataclass
class TimedArm:
    """One way of doing the work, and its times so far."""

    name: str
    run: Callable[[], RunOutput]
    warm_up: Callable[[], object] | None = None
    """Untimed work that comes first; by default, `run`."""
    compile_seconds: Callable[[], float] = float
    """A running total."""
    model: nn.Module | None = None
    """Its own, if it is not the one that is compared."""
    is_in_process: bool = True
    """If it is not, its memory is not measured."""
    times: list[tuple[float, RunOutput]] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    """One arm's figures, against the quickest stock arm's."""

    work: str
    arm: str
    refused: str | None = None
    seconds: float | None = None
    tokens_per_second: float | None = None
    time_ratio: float | None = None
    """The median, over the repeats, of this arm's time over the stock arm's."""
    time_ratio_range: tuple[float, float] | None = None
    decoding_ratio: float | None = None
    plain_ratio: float | None = None
    """The method's own cost: its time over that of `plain`, compiled if it is."""
    peak_bytes: int | None = None
    """The weights, plus the most that the call's tensors held at once."""
    memory_ratio: float | None = None
    compile_seconds: float | None = None
    pays_after_tokens: int | None = None
    """When compiling has saved what it cost, against the same method uncompiled."""


def now() -> float:
    """The clock, once every GPU has finished its work."""
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_bytes(model: nn.Module, run: Callable[[], object]) -> int:
    """Counted at torch's allocator: a process's resident size hides what an earlier arm freed."""
    if devices := {weight.device for weight in model.parameters() if weight.is_cuda}:
        for device in devices:
            torch.cuda.reset_peak_memory_stats(device)
        run()
        return sum(map(torch.cuda.max_memory_allocated, devices))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler chatters on stderr.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Millions of operator events would dwarf the allocations.
        torch._C._autograd._enable_record_function(False)
        try:
            run()
        finally:
            torch._C._autograd._enable_record_function(True)
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return weights + int(max(accumulate(changes), default=0))


def _ratios(arm: TimedArm, base: TimedArm) -> list[float]:
    return [mine[0] / theirs[0] for mine, theirs in zip(arm.times, base.times, strict=False)]


def compare(
    work: str,
    arms: Sequence[TimedArm],
    model: nn.Module,
    *,
    repeats: int = 3,
    memory: bool = True,
    on_run: Callable[[str], None] = lambda _: None,
) -> list[Timing]:
    """Each arm against the quickest of the stock arms."""
    refused, compiling = {}, {}
    for arm in arms:
        on_run(f"{work}: warming up {arm.name}")
        before = arm.compile_seconds()
        try:
            (arm.warm_up or arm.run)()
        except MedVCDError as refusal:
            if arm is arms[0]:
                raise
            refused[arm.name] = str(refusal)
        compiling[arm.name] = arm.compile_seconds() - before
    running = [arm for arm in arms if arm.name not in refused]
    stock = [arm for arm in running if arm.name.startswith(STOCK)]
    for repeat in range(repeats):
        firsts = {arm.name: arm.times[0][0] for arm in stock if arm.times}
        beaten = [name for name in firsts if firsts[name] > _CLEARLY * min(firsts.values())]
        contenders = [arm for arm in running if arm.name not in beaten]
        for arm in contenders if repeat % 2 == 0 else reversed(contenders):
            on_run(f"{work}: {arm.name}, run {repeat + 1} of {repeats}")
            start = now()
            outcome = on_a_roomy_stack(arm.run)  # Or stock `generate` could be slow by chance.
            arm.times.append((now() - start, outcome))
    peaks = {}
    for arm in (each for each in running if memory and each.is_in_process):
        on_run(f"{work}: memory of {arm.name}")
        peaks[arm.name] = peak_bytes(arm.model or model, arm.run)
    per_token = {
        arm.name: median(s / max(out.tokens, 1) for s, out in arm.times) for arm in running
    }
    by_name = {arm.name: arm for arm in running}
    base = min(
        (arm for arm in stock if len(arm.times) == repeats),
        key=lambda arm: median(seconds for seconds, _ in arm.times),
    )

    def result(arm: TimedArm) -> Timing:
        ratios = _ratios(arm, base)
        plain = by_name.get("plain" + COMPILED * arm.name.endswith(COMPILED))
        own_cost = _ratios(arm, plain) if plain and arm not in stock else None
        pairs = zip(arm.times, base.times, strict=False)
        decoding = [(mine[1].decoding_seconds, its[1].decoding_seconds) for mine, its in pairs]
        ratios_after_first = [mine / its for mine, its in decoding if mine and its]
        saved = per_token.get(arm.name.removesuffix(COMPILED), 0) - per_token[arm.name]
        return Timing(
            work,
            arm.name,
            seconds=median(seconds for seconds, _ in arm.times),
            tokens_per_second=1 / per_token[arm.name] if arm.times[0][1].tokens else None,
            time_ratio=median(ratios),
            time_ratio_range=(min(ratios), max(ratios)),
            decoding_ratio=median(ratios_after_first) if ratios_after_first else None,
            plain_ratio=median(own_cost) if own_cost else None,
            peak_bytes=peaks.get(arm.name),
            memory_ratio=peaks[arm.name] / peaks[base.name] if arm.name in peaks else None,
            compile_seconds=compiling[arm.name] or None,
            pays_after_tokens=round(compiling[arm.name] / saved) if saved > 0 else None,
        )

    return [
        Timing(work, arm.name, refused[arm.name]) if arm.name in refused else result(arm)
        for arm in arms
    ]
