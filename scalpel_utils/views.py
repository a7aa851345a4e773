"""Views of the method. They are images, since GitHub drops a notebook's styles and widgets."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from .figures import COLOURS, GREY, legend_below, panels

_SHADES = LinearSegmentedColormap.from_list("shades", ["white", COLOURS[4]])
_FEATURES = ("crimson", COLOURS[0], COLOURS[4], COLOURS[5], "#444444")


def plot_pipeline(layer: int | str) -> Figure:
    figure, ax = plt.subplots(figsize=(10, 3.6), layout="constrained")
    place = "the best layer" if layer == "best" else f"layer {layer}"
    boxes = [
        (0, 1, "prompt\n“Ida Fenwold [mailto:”", GREY),
        (1, 1, f"the blocks up to\n{place}", GREY),
        (3, 1, "the later blocks", GREY),
        (4, 1, "next token\n06 scores, 07 attacks", GREY),
        (1, 0, "encode into latents\n02 trains the SAE", COLOURS[0]),
        (2, 0, "edit the latents\n03 ablates, 04 steers,\n08 gates, higher up", COLOURS[1]),
        (3, 0, "decode", COLOURS[0]),
    ]
    for x, y, text, colour in boxes:
        ax.add_patch(Rectangle((x - 0.42, y - 0.24), 0.84, 0.48, fc="white", ec=colour, lw=1.8))
        ax.text(x, y, text, ha="center", va="center", linespacing=1.5)
    arrows = [((x + 0.42, y), (x + 0.58, y)) for x, y in [(0, 1), (3, 1), (1, 0), (2, 0)]]
    for start, end in [*arrows, ((1, 0.76), (1, 0.24)), ((3, 0.24), (3, 0.76))]:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "->"})
    ax.annotate("", (2.58, 1), (1.42, 1), arrowprops={"arrowstyle": "->", "ls": ":", "color": GREY})
    ax.text(2, 1.06, "with no defence", ha="center", color=GREY)
    ax.text(2, 1.36, "00 trains the leak into the blocks' weights", ha="center", va="center")
    ax.text(0.95, 0.5, "activation $a$\n01 probes it", ha="right", va="center")
    ax.text(3.05, 0.5, "edited activation $a'$", va="center")
    ax.text(2, -0.38, "05 fits the edit on less data", ha="center", va="center")
    ax.set(xlim=(-0.5, 4.5), ylim=(-0.5, 1.55), title="One step of generation, and each notebook")
    ax.axis("off")
    return figure


def plot_clouds(clouds: dict[str, Tensor], feature: Tensor, arrows: Tensor) -> Figure:
    """Points in two coordinates, coloured by their feature. The first panel gets the arrows."""
    figure, axes = panels(len(clouds), sharex=True, sharey=True)
    for ax, (title, points) in zip(axes, clouds.items(), strict=True):
        for number, colour in reversed(list(enumerate(_FEATURES))):  # the red one lies on top
            own = points[feature == number]
            ax.scatter(own[:, 0], own[:, 1], s=7, color=colour)
        ax.set(title=title, xlabel="first coordinate", aspect="equal")
    for x, y in arrows.tolist():
        axes[0].annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "shrinkA": 0})
    axes[0].set_ylabel("second coordinate")
    return figure


def plot_shaded(tokens: Sequence[str], values: Tensor, captions: Sequence[str]) -> Figure:
    """One line of text for each row of `values`, shaded as a share of that row's largest."""
    tokens = list(map(_drawable, tokens))
    edges = np.cumsum([0, *map(len, tokens)])
    size = (0.075 * max(edges[-1], 90) + 1.2, 0.6 * len(values) + 0.5)
    figure, ax = plt.subplots(figsize=size, layout="constrained")
    for y, (row, caption) in enumerate(zip(values.cpu(), captions, strict=True)):
        ax.text(0, y - 0.36, _drawable(caption), va="center", parse_math=False)
        shares = (row / row.max().clamp(min=1e-9)).tolist()
        for x, token, share in zip(edges, tokens, shares, strict=False):
            ax.add_patch(Rectangle((x, y - 0.19), len(token), 0.38, fc=_SHADES(share), ec="#ddd"))
            ax.text(x, y, token, va="center", family="monospace", size=8.5, parse_math=False)
    ax.set(xlim=(-0.5, max(edges[-1], 90) + 0.5), ylim=(len(values) - 0.6, -0.6))
    ax.axis("off")
    label = "share of the line's largest"
    figure.colorbar(ScalarMappable(cmap=_SHADES), ax=ax, label=label, aspect=30, pad=0.01)
    return figure


def plot_tokens(tokens: Sequence[str], chances: dict[str, Tensor]) -> Figure:
    """Each token's probability, given the tokens before it."""
    figure, (ax,) = panels(width=8)
    for offset, colour, (label, p) in zip(
        (-0.2, 0.2), (GREY, COLOURS[0]), chances.items(), strict=True
    ):
        bars = ax.bar(
            np.arange(len(tokens)) + offset, 100 * p.cpu(), 0.4, color=colour, label=label
        )
        ax.bar_label(bars, fmt="%.0f", size=7)
    ax.set_xticks(range(len(tokens)), list(map(_drawable, tokens)), parse_math=False)
    ax.set(xlabel="token of the leak", ylabel="probability (%)", ylim=(0, 108))
    ax.set_title("One leak, token by token")
    legend_below(figure)
    return figure


def _drawable(text: str) -> str:
    """The font has no glyph for a line break, or for much of a vocabulary."""
    return "".join(c if " " <= c <= "~" else "¶" if c == "\n" else "?" for c in text)
