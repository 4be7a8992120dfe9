"""The paper's Figures 3 and 4, from the attention that each prompt token received."""

import io

import numpy as np
from matplotlib.figure import Figure

from medvcd_sdk.explain.recording import Evidence

_FLOOR = 1e-9
_BINS = 32


def figures(evidence: Evidence) -> list[tuple[str, str, bytes]]:
    """Each figure's title, what it shows for this input, and an SVG image."""
    if evidence.attention is None or evidence.visual is None:
        return []
    received, visual = evidence.attention.mean(0).clip(_FLOOR), evidence.visual
    order = received.argsort()
    kinds = {"visual": (visual, "#1f77b4"), "text": (~visual, "#e8710a")}
    sheets = [Figure((5.6, 2.5), layout="constrained") for _ in range(2)]
    ranked, density = (sheet.subplots() for sheet in sheets)
    edges = np.histogram_bin_edges(np.log10(received), _BINS)
    medians = []
    for kind, (members, colour) in kinds.items():
        if not members.any():
            continue
        label = f"{members.sum():,} {kind} tokens"
        ranks = np.flatnonzero(members[order])
        ranked.plot(ranks + 1, received[order][ranks], ".", color=colour, label=label)
        heights, _ = np.histogram(np.log10(received[members]), edges, density=True)
        density.stairs(heights, 10**edges, fill=True, alpha=0.6, color=colour, label=label)
        medians.append(f"{100 * np.median(received[members]):.2g}% for a {kind} token")
    ranked.set(xlabel="Prompt tokens, sorted", ylabel="Attention", yscale="log")
    density.set(xlabel="Attention", ylabel="Density", xscale="log")
    images = []
    for sheet, axes in zip(sheets, (ranked, density), strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        svg = io.BytesIO()
        sheet.savefig(svg, format="svg", metadata={"Date": None})
        images.append(svg.getvalue())
    top = received[order][-max(1, len(order) // 10) :].sum() / received.sum()
    tail = f"The top tenth of the prompt's tokens draw {top:.0%} of the attention on it."
    return [
        ("Tokens sorted by attention (Figure 3)", tail, images[0]),
        ("Attention density (Figure 4)", f"The median is {' and '.join(medians)}.", images[1]),
    ]
