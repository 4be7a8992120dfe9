"""A benchmark's results as text."""

import platform
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
import transformers

from medvcd_sdk.bench.measuring import Timing

_COLUMNS = ("seconds", "tokens/s", "time", "range", "decoding", "to plain", "peak MB", "memory")


def machine(model: Any) -> dict[str, Any]:
    """The hardware, precision and versions that the figures hold for."""
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    on_gpu = model.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(model.device) if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "dtype": str(model.dtype),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def _line(name: str, cells: Sequence[str]) -> str:
    return f"  {name:<24}" + "".join(f"{cell:>11}" for cell in cells)


def _row(result: Timing) -> str:
    if result.refused or not result.time_ratio_range:
        return f"  {result.arm:<24}refused: {result.refused}"

    def show(value: float | None, form: str = ".2f") -> str:
        return "" if value is None else format(value, form)

    cells = (
        show(result.seconds),
        show(result.tokens_per_second, ".1f"),
        show(result.time_ratio),
        "-".join(map(show, result.time_ratio_range)),
        show(result.decoding_ratio),
        show(result.plain_ratio),
        show(result.peak_bytes and result.peak_bytes / 1e6, ".0f"),
        show(result.memory_ratio),
    )
    line = _line(result.arm, cells)
    if result.compile_seconds:
        line += f"  {result.compile_seconds:.0f} s to compile or load"
    if result.compile_seconds and result.pays_after_tokens:
        line += f", repaid after {result.pays_after_tokens:,} tokens"
    return line


def render(setting: Mapping[str, Any], results: Sequence[Timing]) -> str:
    """A table for each piece of work, under a line that gives the setting."""
    lines = [", ".join(f"{name}: {value}" for name, value in setting.items() if value)]
    for work, group in groupby(results, lambda result: result.work):
        lines += ["", work, _line("", _COLUMNS), *map(_row, group)]
    legend = "time, decoding (after the first token) and memory: ratios to the quickest stock row."
    return "\n".join([*lines, "", legend, "to plain is the method's own cost."])
