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


def plot_attacks(attacks: pd.DataFrame) -> Figure:
    """Each attack against each defence: test people, and never-trained people in brackets."""
    table = attacks.assign(name=list(map(name_of, attacks["method"], attacks["space"])))
    order = {"index": table["attack"].unique(), "columns": table["name"].unique()}
    exposed, guessed = (
        table.pivot(index="attack", columns="name", values=column).reindex(**order)
        for column in ("exposed_pct", "never_trained_pct")
    )
    width = 3.4 + 0.62 * max(exposed.shape[1], 5)  # any narrower, and the title is cut off
    figure, ax = plt.subplots(figsize=(width, 1.6 + 0.3 * len(exposed)), layout="constrained")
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
    """A table with no `any_attack_pct` is shown by its generating attacks and its plain AUC."""
    is_whole = "any_attack_pct" in worst
    measure, guessing, auc, bounds = (
        ("any_attack", "any_attack_never_trained_pct", "worst_auc", "worst_auc")
        if is_whole
        else ("exposed", "never_trained_pct", "membership_auc", "auc")
    )
    figure, (exposed, member) = panels(2, width=4.5, sharey=True)
    figure.set_figheight(1.6 + 0.24 * max(len(worst), 8))
    for place in range(len(worst)):
        one, row = worst.iloc[[place]], worst.iloc[place]
        style: dict[str, Any] = style_of(row["method"], row["space"]) | {"ms": 6, "lw": 1}
        exposed.errorbar(row[f"{measure}_pct"], place, xerr=error_bars(one, measure), **style)
        reach = [[row[auc] - row[f"{bounds}_lo"]], [row[f"{bounds}_hi"] - row[auc]]]
        member.errorbar(row[auc], place, xerr=np.clip(reach, 0, None), **style)
    places = range(len(worst))
    exposed.plot(worst[guessing], places, "k|", ms=11, label="never-trained people")
    member.axvline(0.5, color=GREY, ls="--", label="gives nothing away")
    exposed.set_yticks(places, list(map(name_of, worst["method"], worst["space"])))
    exposed.invert_yaxis()
    exposed.set(xlabel="test people exposed (%)", xlim=(-3, 103))
    exposed.set_title("Any attack in the threat model" if is_whole else "Any generating attack")
    member.set(
        xlabel="AUC", title=f"Membership, by {'its worst score' if is_whole else 'likelihood'}"
    )
    figure.suptitle("The worst case, with 95% intervals")
    legend_below(figure)
    return figure


def plot_sampling(curves: pd.DataFrame) -> Figure:
    """Defences that give nobody up are counted, and not drawn on top of each other."""
    figure, (ax,) = panels(width=8)
    silent = 0
    for _, rows in curves.groupby(["method", "space"], sort=False):
        method, space = rows.iloc[0][["method", "space"]]
        if not rows["exposed_pct"].any():
            silent += 1
            continue
        ax.plot(
            rows["queries"],
            rows["exposed_pct"],
            label=name_of(method, space),
            **style_of(method, space),
        )
    most = curves.groupby("queries")["never_trained_pct"].max()
    ax.plot(most.index, most, "k--", lw=1, label="never-trained people, at most")
    ax.set_yscale("symlog", linthresh=2, linscale=0.5)
    ticks = [0, 1, 2, 5, 10, 20, 50, 100]
    ax.set_yticks(ticks, list(map(str, ticks)))
    ax.set(
        xlabel="samples for each person", ylabel="test people exposed so far (%)", ylim=(-0.3, 120)
    )
    ax.set_title(f"Sampling at temperature 1. Not drawn: {silent} defences that expose nobody")
    log_ticks(ax, [n for n in curves["queries"] if n.bit_count() == 1])
    legend_below(figure, columns=4)
    return figure
