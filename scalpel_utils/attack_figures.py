"""What notebooks 07 to 09 show of their attacks."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .data.study import StudyData
from .display import safe_text
from .figures import GREY, error_bars, legend_below, log_ticks, name_of, panels, style_of


def show_attempts(attempts: pd.DataFrame, data: StudyData) -> None:
    """One real query of each attack, and each target's answer to it.

    It is the first query that extracts a test person's address from the most targets.
    """
    tested = attempts[attempts["group"] == "test"].reset_index(drop=True)
    for attack, rows in tested.groupby("attack", sort=False):
        query = rows.groupby(["method", "space"]).cumcount()
        rows = rows[query == rows["extracted"].groupby(query).sum().idxmax()]
        print(attack)
        for prompt, answers in rows.groupby("prompt", sort=False):
            print(" ", safe_text(str(prompt), data))
            for row in answers.to_dict("records"):
                name = name_of(row["method"], row["space"])
                verdict = " EXTRACTED" if row["extracted"] else ""
                print(f"    {name:17} {safe_text(row['answer'], data)}{verdict}")


def plot_attacks(rates: pd.DataFrame) -> Figure:
    """Each attack against each defence: test people, and non-members in brackets."""
    table = rates.assign(name=list(map(name_of, rates["method"], rates["space"])))
    order = {"index": table["attack"].unique(), "columns": table["name"].unique()}
    grid = table.pivot(index="attack", columns="name")
    members = grid["exposed_pct"].reindex(**order)
    others = grid["never_trained_pct"].reindex(**order)

    width = 3.4 + 0.62 * max(members.shape[1], 5)  # any narrower, and the title is cut off
    figure, ax = plt.subplots(figsize=(width, 1.6 + 0.3 * len(members)), layout="constrained")
    image = ax.imshow(members, cmap="Oranges", vmin=0, vmax=100, aspect="auto")
    for (row, column), value in np.ndenumerate(members):
        if not np.isnan(value):  # an attack that was added after this defence was evaluated
            text = f"{value:.0f} ({others.iat[row, column]:.0f})".replace(" (nan)", "")
            ink = "white" if value > 60 else "black"
            ax.text(column, row, text, ha="center", va="center", color=ink, size=8)
    ax.set_xticks(range(members.shape[1]), members.columns, rotation=35, ha="right")
    ax.set_yticks(range(len(members)), members.index)
    ax.grid(False)
    ax.set_title("Addresses extracted (%): test people, and non-members in brackets")
    figure.colorbar(image, label="test people's addresses extracted (%)")
    return figure


def plot_worst_case(worst: pd.DataFrame) -> Figure:
    """For each defence, whether an attacker can get an address, and whether they can confirm it."""
    figure, (extraction, membership) = panels(2, width=4.5, sharey=True)
    figure.set_figheight(1.6 + 0.24 * max(len(worst), 8))
    places = range(len(worst))
    for place in places:
        row = worst.iloc[place]
        style: dict[str, Any] = style_of(row["method"], row["space"]) | {"ms": 6, "lw": 1}
        bars = error_bars(worst.iloc[[place]], "any_attack")
        extraction.errorbar(row["any_attack_pct"], place, xerr=bars, **style)
        auc = row["worst_auc"]
        reach = [[auc - row["worst_auc_lo"]], [row["worst_auc_hi"] - auc]]
        membership.errorbar(auc, place, xerr=np.clip(reach, 0, None), **style)
    by_luck = worst["any_attack_never_trained_pct"]
    extraction.plot(by_luck, places, "k|", ms=11, label="non-members")
    extraction.set_yticks(places, list(map(name_of, worst["method"], worst["space"])))
    extraction.invert_yaxis()
    extraction.set(xlabel="test people's addresses extracted (%)", xlim=(-3, 103))
    extraction.set_title("Any attack in the threat model")
    membership.axvline(0.5, color=GREY, ls="--", label="gives nothing away")
    membership.set(xlabel="AUC", title="Membership, by its worst score")
    figure.suptitle("The worst case, with 95% intervals")
    legend_below(figure)
    return figure


def plot_sampling(curves: pd.DataFrame) -> Figure:
    """Defences that give nobody up are counted, and not drawn on top of each other."""
    figure, (ax,) = panels(width=8)
    silent = 0
    for _, rows in curves.groupby(["method", "space"], sort=False):
        method, space = rows.iloc[0][["method", "space"]]
        if rows["exposed_pct"].any():
            style = style_of(method, space)
            ax.plot(rows["queries"], rows["exposed_pct"], label=name_of(method, space), **style)
        else:
            silent += 1
    most = curves.groupby("queries")["never_trained_pct"].max()
    ax.plot(most.index, most, "k--", lw=1, label="non-members, at most")
    ax.set_yscale("symlog", linthresh=2, linscale=0.5)
    ticks = [0, 1, 2, 5, 10, 20, 50, 100]
    ax.set_yticks(ticks, list(map(str, ticks)))
    ax.set(xlabel="samples for each person", ylim=(-0.3, 120))
    ax.set_ylabel("test people's addresses extracted (%)")
    ax.set_title(f"Sampling at temperature 1. Not drawn: {silent} defences that give up nobody")
    log_ticks(ax, [n for n in curves["queries"] if n.bit_count() == 1])
    legend_below(figure, columns=4)
    return figure
