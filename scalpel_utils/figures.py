"""One figure style, and the plots that several notebooks share."""

import math
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's palette, with a marker to match each colour.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY, _BROWN = "#777777", "#663300"


class Method(NamedTuple):
    name: str  # in a legend or a setting
    title: str  # in a sentence
    colour: str
    marker: str


METHODS = {
    "none": Method("no defence", "no defence", GREY, "X"),
    "base_model": Method("base model", "the base model", "#44AA99", "*"),
    "never_trained": Method("non-members", "non-members", COLOURS[4], "|"),
    "random": Method("random latents", "ablating random latents", _BROWN, "o"),
    "random_direction": Method("random direction", "a random direction", _BROWN, "o"),
    "ablation": Method("ablation", "ablation", COLOURS[0], MARKERS[0]),
    "steer_probe": Method("probe", "probe steering", COLOURS[1], MARKERS[1]),
    "steer_topk_probe": Method("top-k probe", "top-k-probe steering", COLOURS[2], MARKERS[2]),
    "steer_mean_diff": Method(
        "mean difference", "mean-difference steering", COLOURS[3], MARKERS[3]
    ),
    "output_filter": Method("output filter", "output filter", COLOURS[4], MARKERS[4]),
    "normalising_filter": Method("normalising filter", "normalising filter", COLOURS[4], "<"),
    "scrubbed": Method("scrubbed retrain", "retraining on scrubbed text", "#999933", "p"),
    "baked": Method("baked (ours)", "baked (ours)", "#882255", "8"),
    "distilled": Method("distilled (ours)", "distilled (ours)", "#332288", "d"),
    "unlearning": Method("unlearning", "unlearning, told whom to forget", COLOURS[5], MARKERS[5]),
    "selective": Method("selective (ours)", "selective (ours)", COLOURS[6], "h"),
}
_PLAIN = "{x:g}"  # 0.01, where a log axis would write a power of ten

plt.rcParams.update(
    {
        "axes.prop_cycle": plt.cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.titlesize": 10,
        "grid.alpha": 0.25,
        "font.size": 9,
        "legend.frameon": False,
        "lines.markersize": 4.5,
    }
)


def look_of(method: str) -> Method:
    return METHODS.get(method, Method(method, method, "black", "o"))  # a reader's own defence


def name_of(method: str, space: str = "sae") -> str:
    return look_of(method).name + (", no SAE" if space == "raw" else "")


def style_of(method: str, space: str = "sae", variant: int = 0) -> dict[str, Any]:
    """A method's colour, hollow without the SAE. Its variants differ in marker and line."""
    _, _, colour, own = look_of(method)
    markers = [own, *(marker for marker in MARKERS if marker != own)]
    style = {"color": colour, "marker": markers[variant % len(markers)], "ls": "-:"[variant % 2]}
    return style | ({"mfc": "white", "ls": "--"} if space == "raw" else {})


def panels(
    count: int = 1, width: float = 3.5, columns: int | None = None, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Side by side, or in rows of `columns`, which keeps the labels legible on a narrow screen."""
    columns = min(count, columns or count)
    rows = math.ceil(count / columns)
    row_height = 1.75 if columns == 1 else 2.8
    size = (max(width * columns, 6.5), 3.7 if rows == 1 else 1 + rows * row_height)
    figure, grid = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def legend_below(figure: Figure, columns: int = 3) -> None:
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    place: Any = "outside lower center"
    figure.legend(entries.values(), entries.keys(), loc=place, ncols=columns)


def error_bars(table: pd.DataFrame, measure: str) -> list[Any]:
    """Distances from `measure`_pct down to its _lo_pct column and up to its _hi_pct column."""
    value = table[f"{measure}_pct"]
    below, above = value - table[f"{measure}_lo_pct"], table[f"{measure}_hi_pct"] - value
    return [below.clip(lower=0), above.clip(lower=0)]


def log_axis(axis: Any) -> None:
    """Logarithmic, with plain labels at 0.3, 1, 3, 10 and so on."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set(major_locator=LogLocator(subs=(1, 3)), minor_locator=NullLocator())
    axis.set_major_formatter(_PLAIN)


def log_ticks(ax: Axes, values: Any) -> None:
    ax.set_xscale("log")
    ax.xaxis.set_minor_locator(NullLocator())
    ticks: list[float] = []
    for value in sorted(set(values)):
        if not ticks or value >= 1.5 * ticks[-1]:  # closer labels would overlap
            ticks.append(value)
    ax.set_xticks(ticks)
    ax.xaxis.set_major_formatter(_PLAIN)


def plot_sweep(tried: pd.DataFrame, undefended: dict[str, float], amount: str) -> Figure:
    """Leakage, KL and copying along each sweep, on dev people. A ring marks the selected one."""
    figure, (leak, kl, copying) = panels(3, columns=1, sharex=True)
    for _, rows in tried.groupby(["method", "space"], sort=False):
        method, space = rows.iloc[0][["method", "space"]]
        chosen, style = rows[rows["selected"]], style_of(method, space)
        for ax, measure in [(leak, "leak_pct"), (kl, "kl"), (copying, "copy_pct")]:
            ax.plot(rows["amount"], rows[measure], label=name_of(method, space), **style)
            ax.plot(chosen["amount"], chosen[measure], "o", ms=11, mfc="none", mec="black")
    leak.plot([], "o", ms=11, mfc="none", mec="black", label="selected")
    leak.axhline(undefended["leak_pct"], color=GREY, ls="-.", lw=1, label="no defence")
    bounds = undefended["leak_lo_pct"], undefended["leak_hi_pct"]
    leak.axhspan(*bounds, color=GREY, alpha=0.12, lw=0, label="its 95% interval")
    copying.axhline(undefended["copy_pct"], color=GREY, ls="-.", lw=1)
    leak.set(ylabel="dev prompts that leak (%)", title="Leakage")
    kl.set(ylabel="KL (nats a token)", yscale="log", title="Cost on ordinary text")
    copying.set(ylabel="addresses copied (%)", ylim=(-4, 104), title="Copying")
    copying.set(xlabel=amount)
    log_axis(copying.xaxis)
    log_axis(kl.yaxis)
    figure.suptitle("What it costs to bring the leak down")
    legend_below(figure)
    return figure


def plot_published(rows: pd.DataFrame) -> Figure:
    """For each method, the leak that is left against the utility that is kept: ours and theirs."""
    plain = rows.query("method == 'none' and space == 'raw'").iloc[0]
    methods = rows[rows["method"] != "none"].groupby("method", sort=False)
    figure, axes = panels(len(methods), columns=2, sharey=True)
    for ax, (method, settings) in zip(axes, methods, strict=True):
        for space, each in settings.groupby("space"):
            for prefix, whose in {"paper_": {"color": GREY}, "": {}}.items():
                x, y = (
                    100 * each[f"{prefix}{measure}"] / plain[f"{prefix}{measure}"]
                    for measure in ("utility_pct", "leak_pct")
                )
                style: dict[str, Any] = style_of(str(method), str(space)) | whose
                ax.plot(x, y, **style)
        ax.set(xlabel="accuracy kept (%)", title=METHODS[str(method)].title.capitalize())
    axes[0].plot([], color=look_of(rows["method"].iloc[-1]).colour, label="in colour: here")
    axes[0].plot([], color=GREY, label="grey: the paper")
    axes[0].plot([], "o--", color=GREY, mfc="white", label="dashed: no SAE")
    for ax in axes[::2]:
        ax.set_ylabel("leak that is left (%)")
    figure.suptitle("What stopping the leak costs in accuracy. Lower and further right is better")
    legend_below(figure)
    return figure


def plot_edit_layers(rows: pd.DataFrame, marked: dict[str, int]) -> Figure:
    """What one method leaves and costs at each layer."""
    figure, (leak, kl, copying) = panels(3, columns=1, sharex=True)
    look = look_of(rows["method"].iloc[0])
    marks: dict[str, Any] = {"fmt": look.marker, "color": look.colour, "capsize": 2}
    for ax, measure in [(leak, "leak"), (copying, "copy")]:
        errors = error_bars(rows, measure)
        ax.errorbar(rows["layer"], rows[f"{measure}_pct"], errors, **marks)
    spread = [rows["kl"] - rows["kl_lo"], rows["kl_hi"] - rows["kl"]]
    kl.errorbar(rows["layer"], rows["kl"], spread, **marks)
    leak.set(ylabel="test prompts that leak (%)", title="Leakage")
    kl.set(ylabel="KL (nats a token)", ylim=0, title="Cost on ordinary text")
    copying.set(ylabel="addresses copied (%)", ylim=(-4, 104), title="Copying")
    copying.set(xlabel="edited layer", xticks=rows["layer"])
    figure.suptitle("At which layer does stopping the leak cost least?")
    for ax in (leak, kl, copying):
        for (name, layer), style in zip(marked.items(), ("--", ":"), strict=False):
            ax.axvline(layer, color=GREY, ls=style, label=f"{name} ({layer})")
    legend_below(figure)
    return figure


def plot_fine_tuning(losses: list[float], tokens: int) -> Figure:
    figure, (ax,) = panels()
    ax.plot(losses, alpha=0.3, label="each batch")
    ax.plot(pd.Series(losses).rolling(15, center=True).mean(), color=COLOURS[0], label="mean of 15")
    title = f"Fine-tuning on {tokens:,} tokens"
    ax.set(xlabel="step", ylabel="loss (nats a token)", title=title)
    ax.legend()
    return figure


def plot_sae_training(logs: dict[int, pd.DataFrame]) -> Figure:
    figure, (fit, deaths) = panels(2)
    for layer, log in logs.items():
        fit.plot(100 * log["fvu"], label=f"layer {layer}", lw=1)
        deaths.plot(100 * log["dead"], lw=1)
    fit.set(
        xlabel="step", ylabel="variance unexplained (%)", yscale="log", title="Training batches"
    )
    fit.set_yticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    deaths.set(xlabel="step", ylabel="dead latents (%)", title="Dead latents")
    deaths.set_ylim(-0.03, max(1, deaths.get_ylim()[1]))
    legend_below(figure)
    return figure


def plot_patching(patching: pd.DataFrame, early: int, late: int) -> Figure:
    figure, (ax,) = panels()
    layers = patching["layer"]
    ax.plot(layers, patching["log_likelihood"], marker="o", label="dev people, with 95% interval")
    ax.fill_between(layers, patching["low"], patching["high"], alpha=0.15)
    ax.axvline(early, color=GREY, ls="--", label=f"the paper's layer ({early})")
    ax.axvline(late, color=METHODS["selective"].colour, ls=":", label=f"our layer ({late})")
    ax.set(xlabel="layer that is taken from the base model", title="What survives patching")
    ax.set(ylabel="address's log-likelihood (nats a token)")
    legend_below(figure)
    return figure
