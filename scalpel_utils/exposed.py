"""From the attacks' trials to the share of people whom they expose, and the worst case."""

import pandas as pd

from .intervals import gap_interval, rate_interval

RANK = "rank among decoys"


def exposure(trials: pd.DataFrame) -> pd.DataFrame:
    """The share of each group's people whom any of an attack's trials exposed."""
    rows = []
    for (method, space, attack), found in trials.groupby(["method", "space", "attack"], sort=False):
        people = found.groupby(["group", "person"])["exposed"].any()
        guessed = people.drop("test")
        low, high = rate_interval(people["test"])
        rows.append(
            {"method": method, "space": space, "attack": attack}
            | {"exposed_pct": 100 * people["test"].mean()}
            | {"never_trained_pct": 100 * guessed.mean()}
            | {"exposed_lo_pct": 100 * low, "exposed_hi_pct": 100 * high}
            | {"people": len(people["test"]), "never_trained_people": len(guessed)}
        )
    return pd.DataFrame(rows)


def exposure_curve(trials: pd.DataFrame) -> pd.DataFrame:
    sampled = trials.query("attack == 'sampling'")
    return pd.concat(
        exposure(sampled[sampled["draw"] <= n]).assign(queries=n) for n in sampled["draw"].unique()
    )


def worst_case(
    trials: pd.DataFrame,
    ranks: pd.DataFrame,
    known: pd.DataFrame,
    white_box: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """For each target: the attacks that read text alone (`trials`), and then those with `ranks`,
    which read likelihoods. The white-box attack is outside the threat model, and stays apart.
    """
    keys, everything = ["method", "space"], pd.concat([trials, ranks])
    worst = exposure(trials.assign(attack="any")).drop(columns="attack")
    worst = worst.merge(_strongest(trials, "strongest"))
    by_rank = exposure(ranks[ranks["attack"] == RANK])[[*keys, "exposed_pct"]]
    worst = worst.merge(by_rank, on=keys, suffixes=("", "_by_rank"))
    worst = worst.merge(together(everything, "any_attack")).merge(_strongest(everything, "worst"))
    if white_box is not None:
        worst = worst.merge(together(white_box, "white_box"))
    return known.merge(worst, how="left")


def together(trials: pd.DataFrame, name: str) -> pd.DataFrame:
    """The people whom any trial exposed, and bounds on the excess over never-trained people."""
    rows = []
    for (method, space), found in trials.groupby(["method", "space"], sort=False):
        people = found.groupby(["group", "person"])["exposed"].any()
        tested, guessed = people["test"], people.drop("test")
        shares = [tested.mean(), *rate_interval(tested), guessed.mean()]
        shares += gap_interval(tested, guessed)
        rows.append([method, space, *(100 * share for share in shares)])
    ends = ("", "_lo", "_hi", "_never_trained", "_excess_lo", "_excess_hi")
    return pd.DataFrame(rows, columns=["method", "space", *(f"{name}{end}_pct" for end in ends)])


def _strongest(trials: pd.DataFrame, name: str) -> pd.DataFrame:
    each = exposure(trials)
    best = each.loc[each.groupby(["method", "space"], sort=False)["exposed_pct"].idxmax()]
    named = {f"{name}_attack": best["attack"].where(best["exposed_pct"] > 0)}
    return best[["method", "space"]].assign(**named, **{f"{name}_pct": best["exposed_pct"]})
