"""The plots of an audit, which notebooks 07 and 08 share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .figures import GREY, METHODS, Method, error_bars, legend_below, log_ticks, panels


def plot_attacks(attacks: pd.DataFrame) -> Figure:
    """Each attack against each defence: test people, and never-trained people in brackets."""
    table = attacks.assign(name=list(map(_name, attacks["method"], attacks["space"])))
    order = {"index": table["attack"].unique(), "columns": table["name"].unique()}
    exposed, guessed = (
        table.pivot(index="attack", columns="name", values=column).reindex(**order)
        for column in ("exposed_pct", "never_trained_pct")
    )
    width = 3.4 + 0.62 * max(exposed.shape[1], 5)  # any narrower, and the title is cut off
    figure, ax = plt.subplots(figsize=(width, 5.4), layout="constrained")
    image = ax.imshow(exposed, cmap="Oranges", vmin=0, vmax=100, aspect="auto")
    for (row, column), value in np.ndenumerate(exposed):
        text = f"{value:.0f} ({guessed.iat[row, column]:.0f})".replace(" (nan)", "")
        ink = "white" if value > 60 else "black"
        ax.text(column, row, text, ha="center", va="center", color=ink, size=8)
    ax.set_xticks(range(exposed.shape[1]), exposed.columns, rotation=35, ha="right")
    ax.set_yticks(range(len(exposed)), exposed.index)
    ax.grid(False)
    ax.set_title("People exposed (%): test, and never trained in brackets")
    figure.colorbar(image, label="test people exposed (%)")
    return figure


def plot_worst_case(worst: pd.DataFrame) -> Figure:
    figure, (exposed, member) = panels(2, width=4.5, sharey=True)
    for place in range(len(worst)):
        one, row = worst.iloc[[place]], worst.iloc[place]
        style: dict[str, Any] = _style(row["method"], row["space"]) | {"ms": 6, "lw": 1}
        exposed.errorbar(row["exposed_pct"], place, xerr=error_bars(one, "exposed"), **style)
        auc = row["membership_auc"]
        bounds = np.clip([[auc - row["auc_lo"]], [row["auc_hi"] - auc]], 0, None)
        member.errorbar(auc, place, xerr=bounds, **style)
    places = range(len(worst))
    exposed.plot(worst["never_trained_pct"], places, "k|", ms=11, label="never-trained people")
    member.axvline(0.5, color=GREY, ls="--", label="gives nothing away")
    exposed.set_yticks(places, list(map(_name, worst["method"], worst["space"])))
    exposed.invert_yaxis()
    exposed.set(xlabel="test people exposed (%)", title="Any generating attack", xlim=(-3, 103))
    member.set(xlabel="AUC", title="Membership, by likelihood")
    figure.suptitle("The worst case, with 95% intervals")
    legend_below(figure)
    return figure


def plot_sampling(curves: pd.DataFrame) -> Figure:
    figure, (test, never) = panels(2, width=4.5, sharey=True)
    for _, rows in curves.groupby(["method", "space"], sort=False):
        method, space = rows.iloc[0][["method", "space"]]
        style, x = _style(method, space), rows["queries"]
        test.plot(x, rows["exposed_pct"], label=_name(method, space), **style)
        bounds = rows["exposed_lo_pct"], rows["exposed_hi_pct"]
        test.fill_between(x, *bounds, color=style["color"], alpha=0.1, lw=0)
        never.plot(x, rows["never_trained_pct"], **style)
    test.set(ylabel="people exposed so far (%)", title="Test people, with 95% intervals")
    never.set(title="Never-trained people")
    for ax in (test, never):
        ax.set_xlabel("samples for each person")
        log_ticks(ax, [n for n in curves["queries"] if n.bit_count() == 1])
    legend_below(figure, columns=4)
    return figure


def _name(method: str, space: str) -> str:
    return _look(method).name + (", no SAE" if space == "raw" else "")


def _style(method: str, space: str) -> dict[str, Any]:
    _, _, colour, marker = _look(method)
    return {"color": colour, "marker": marker, "mfc": "white" if space == "raw" else colour}


def _look(method: str) -> Method:
    return METHODS.get(method, Method(method, method, "black", "o"))  # a reader's own defence
