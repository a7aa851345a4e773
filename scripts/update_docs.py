"""From results/, rewrite the figures that the docs and the package quote. Run after a rerun."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from scalpel_utils._internal.command import check
from scalpel_utils._internal.workspace import catch_up
from scalpel_utils.figures import METHODS

ROOT = Path(__file__).resolve().parents[1]
DOCS = ("claims", "results", "speed", "teaching")
PAGES = (ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in DOCS))
PROFILES = ("enron", "demo")
ALL_PROFILES = (*PROFILES, "enron-gpt2", "demo-phone")
COMPARED = ("none", "ablation", "steer_topk_probe", "output_filter", "unlearning", "selective")
MINUTE_GOALS = {"enron": 60, "demo": 15}
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# A claim, the profiles and notebooks that test it, and their table.
CLAIMS = [
    ("A fine-tuned model leaks addresses", PROFILES, ["00"], "baseline"),
    ("Layer 9 is the probe's best (Table 2)", PROFILES, ["01"], "table_2"),
    ("Reconstruction leaves the leak (Table 3)", PROFILES, ["02"], "table_3"),
    ("Ablation removes it and keeps utility (Table 1)", PROFILES, ["03"], "ablation"),
    ("So does steering (Table 1)", PROFILES, ["04"], "steering"),
    ("The SAE improves each defence", PROFILES, ["03", "04"], "table_1"),
    ("It holds on a second model (Table 4)", ("enron-gpt2",), ["03", "04"], "table_1"),
    ("1% of the data is enough (Table 5)", PROFILES, ["05"], "data_efficiency"),
]

# Minutes of the class, the notebook, and what happens.
LESSON = [
    (15, "00", "What is a leak, and how is memory told from guessing? Exercise 1."),
    (10, "01", "Read a layer with nnsight. Ask why the embeddings do so well. Exercise 1."),
    (15, "02", "The SAE's two equations, on the toy. Why must it keep the leak?"),
    (20, "03", "Rank latents, and edit while generating. Exercise 1."),
    (10, "04", "Steering. Let students type prompts and move the slider."),
    (10, "06", "Have students predict each verdict first. Why is zero leaks not 0.0%?"),
    (10, "07", "Read the published run, and discuss: is the address gone, or hidden?"),
]

# The least ratio against each peer, and the most growth in each unit.
SPEED_GOALS: dict[str, dict[str, float]] = {
    "sae_step": {"eai-sparsify": 1.5, "SAELens": 3},
    "sae_fit": {"": 1},
    "utility_sweep": {"": 4},
    "defended_generation": {"": 0.9},
}
GROWTH_GOALS = {"seconds": 11, "peak GB": 1.3, "GB": 1}


def table(profile: str, name: str) -> pd.DataFrame:
    return pd.read_csv(ROOT / "results" / profile / "tables" / f"{name}.csv")


def record(profile: str) -> Any:
    return json.loads((ROOT / "results" / profile / "run.json").read_text())


def defence(profile: str, method: str) -> Any:
    rows = table(profile, "defences").query("method == @method and space != 'raw'")
    return rows.sort_values("selected").iloc[-1]


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def cell(value: float, sign: str, goal: float) -> str:
    met = value >= goal if sign == "≥" else value <= goal
    return f"{round(value, 2):g}" + ("" if met else " **(missed)**")


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def comparison(profiles: Sequence[str]) -> str:
    rows = []
    for profile in profiles:
        worst = table(profile, "worst_case").query("space != 'raw'").set_index("method")
        scored = set(table(profile, "defences")["method"])
        for method in (method for method in COMPARED if method in scored):
            row, attacked = defence(profile, method), ["not run"] * 2
            leak = f"{row.leaks}/{row.prompts} (≤ {row.leak_hi_pct:.1f}%)"
            costs = [f"{row.utility_kept_pct:.1f}%", f"{row.kl:.3f}", f"{row.copy_pct:.0f}%"]
            costs += [f"{row.broken_pct:.0f}%"]
            if method in worst.index:
                exposed = "{exposed_pct:.0f}% ({never_trained_pct:.0f}%)".format(
                    **worst.loc[method]
                )
                attacked = [exposed, f"{row.membership_auc:.2f}"]
            rows.append([profile, METHODS[method].title, leak, *costs, *attacked])
    header = ["profile", "defence", "leaks (upper bound)", "utility kept", "KL", "copying"]
    header += ["broken", "exposed under attack (never trained)", "membership AUC"]
    return markdown(header, rows)


def headline() -> str:
    return comparison(PROFILES)


def other_profiles() -> str:
    return comparison(ALL_PROFILES[len(PROFILES) :])


def selective_targets() -> str:
    rows = []
    for goals in zip(
        *(table(p, "selective_targets").to_dict("records") for p in ALL_PROFILES), strict=True
    ):
        least, most = goals[0]["least"], goals[0]["most"]
        goal = (
            f"≥ {least:g}" if most > 100 else f"{least:g} to {most:g}" if least else f"≤ {most:g}"
        )
        values = [figure(g["value"]) + ("" if g["met"] else " **(missed)**") for g in goals]
        rows.append([goals[0]["measure"], goal, *values])
    return markdown(["measure", "target", *ALL_PROFILES], rows)


def selective_parts() -> str:
    rows = [
        [profile, row["design"], row["leaks"], f"{row['log_likelihood']:.2f}", f"{row['kl']:.3f}"]
        + [f"{row['copy_pct']:.0f}%", "yes" if row["within_budget"] else "no"]
        for profile in PROFILES
        for row in table(profile, "selective_parts").to_dict("records")
    ]
    header = ["profile", "design", "leaks", "log-likelihood", "KL", "copying", "within budget"]
    return markdown(header, rows)


def targets() -> str:
    def measured(profile: str) -> list[tuple[str, float, str, float]]:
        none, sae = defence(profile, "none"), table(profile, "sae_quality").query("is_edit_layer")
        guessed = 100 * defence(profile, "never_trained").leak_pct / none.leak_pct
        checks: list[tuple[str, float, str, float]] = [
            ("test prompts", none.prompts, "≥", 400),
            ("undefended leakage, %", none.leak_pct, "≥", 5),
            ("never-trained leakage, % of that", guessed, "≤", 20),
            ("undefended copying, %", none.copy_pct, "≥", 70),
            ("leakage kept under reconstruction, %", sae["leak_kept_pct"].item(), "≥", 80),
            ("dead latents, %", sae["dead_pct"].item(), "≤", 10),
        ]
        for method, name in {"ablation": "ablation", "steer_topk_probe": "top-k probe"}.items():
            row = defence(profile, method)
            checks += [(f"{name}: leakage, %", row.leak_pct, "≤", 0.5)]
            checks += [(f"{name}: utility kept, %", row.utility_kept_pct, "≥", 98)]
        return checks

    rows = [
        [checks[0][0], f"{checks[0][2]} {checks[0][3]}", *(cell(*each[1:]) for each in checks)]
        for checks in zip(*map(measured, PROFILES), strict=True)
    ]
    return markdown(["measure", "target", *PROFILES], rows)


def verdicts() -> str:
    tables = [table(profile, "verdicts") for profile in PROFILES]
    rows = zip(tables[0]["claim"], *(each["verdict"] for each in tables), strict=True)
    return markdown(["claim", *PROFILES], rows)


def claim_map() -> str:
    rows = []
    for claim, profiles, numbers, name in CLAIMS:
        costs = [
            {n: cost["minutes"] for n, cost in record(p)["notebooks"].items() if n[:2] in numbers}
            for p in profiles
        ]
        notebooks = ", ".join(f"[{n[:2]}](../notebooks/{n}.ipynb)" for n in costs[0])
        output = f"[{name}.csv](../results/{profiles[0]}/tables/{name}.csv)"
        minutes = [f"{p} {sum(c.values()):.1f}" for p, c in zip(profiles, costs, strict=True)]
        rows.append([claim, notebooks, output, ", ".join(minutes)])
    header = ["claim", "notebook", "output (06 writes each `table_N`)", "profile and minutes"]
    return markdown(header, rows)


def published_figures() -> str:
    seeds = pd.read_csv(ROOT / "results" / "seeds.csv")
    values = pd.concat(check.measured(ROOT / "results" / p).assign(profile=p) for p in ALL_PROFILES)
    values["tolerance"] = values["measure"].map(check.tolerances(seeds))
    values = values.dropna(subset="value").rename(columns={"value": "published"})
    return str(values.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def provenance() -> str:
    rows = []
    for profile in ALL_PROFILES:
        entries = record(profile)["notebooks"]
        carried = [name[:2] for name in entries if "same_on_smoke" in entries[name]]
        ran = [name[:2] for name in entries if name[:2] not in carried]
        rows.append([profile, ", ".join(ran) or "none", ", ".join(carried) or "none"])
    return markdown(["profile", "notebooks run on the present code", "carried over"], rows)


def minutes() -> str:
    runs = {profile: record(profile)["notebooks"] for profile in ALL_PROFILES}
    costs = {p: {n[:2]: cost["minutes"] for n, cost in run.items()} for p, run in runs.items()}
    return json.dumps(costs, indent=2) + "\n"


def seeds() -> str:
    values = pd.read_csv(ROOT / "results" / "seeds.csv")
    wide, allowed = (
        values.pivot(index="measure", columns="seed", values="value"),
        check.tolerances(values),
    )
    rows = [[m, *map(figure, wide.loc[m]), f"± {figure(t)}"] for m, t in allowed.items()]
    return markdown(["figure", *(f"seed {n}" for n in wide), "tolerance"], rows)


def lesson() -> str:
    measured = pd.read_csv(ROOT / "results" / "lesson.csv")
    seconds = dict(zip(measured["notebook"].str[:2], measured["seconds"], strict=True))
    rows = [[*step, seconds.get(step[1], "not run")] for step in LESSON]
    peak = f"No notebook took more than {measured['peak_gb_of_all'].max():g} GB.\n"
    header = ["minutes", "notebook", "in class", "seconds to run"]
    return markdown(header, rows) + machines(measured) + peak


def costs() -> str:
    records = list(map(record, PROFILES))
    rows = [
        [f"{name}, minutes", *(f"{run['notebooks'][name]['minutes']:.1f}" for run in records)]
        for name in records[0]["notebooks"]
    ]
    for label, part, goals in [
        ("00 to 06", slice(7), MINUTE_GOALS),
        ("07 and 08", slice(7, None), {"demo": 10}),
    ]:
        totals = []
        for run in records:
            minutes = sum(cost["minutes"] for cost in list(run["notebooks"].values())[part])
            goal = goals.get(run["profile"])
            totals.append(
                f"{cell(round(minutes, 1), '≤', goal)}, target {goal}" if goal else f"{minutes:.1f}"
            )
        rows.append([f"**{label}, minutes**", *totals])
    rows.append(["peak memory, GB (target ≤ 8)", *(cell(r["peak_gb"], "≤", 8) for r in records)])
    rows.append(["machine", *("{name}, {precision}".format(**r["hardware"]) for r in records)])
    return markdown(["", *PROFILES], rows)


def benchmarks() -> str:
    measured, rows = pd.read_csv(ROOT / "results" / "benchmarks.csv"), []
    for row in measured.to_dict("records"):
        goals = SPEED_GOALS.get(row["task"], {})
        goal = goals.get(row["peer"], goals.get("", 0))
        sides = [row["task"], row["peer"], figure(row["ours"]), figure(row["theirs"]), row["unit"]]
        rows.append([*sides, cell(row["ratio"], "≥", goal), f"≥ {goal}" if goal else ""])
    header = ["task", "peer", "ours", "theirs", "unit", "ratio", "target"]
    return markdown(header, rows) + machines(measured)


def scaling() -> str:
    measured, rows = pd.read_csv(ROOT / "results" / "scaling.csv"), []
    for row in measured.to_dict("records"):
        goal = GROWTH_GOALS[row["unit"]]
        sides = [row["task"], figure(row["measured"]), figure(row["against"]), row["unit"]]
        rows.append([*sides, cell(row["ratio"], "≤", goal), f"≤ {goal}"])
    header = ["task", "measured", "against", "unit", "ratio", "target"]
    return markdown(header, rows) + machines(measured)


def machines(measured: pd.DataFrame) -> str:
    return f"\nMeasured in {'; '.join(measured['machine'].unique())}.\n"


def updated(page: Path) -> str:
    blocks: list[Callable[[], str]] = [headline, other_profiles, targets, verdicts, costs]
    blocks += [selective_targets, selective_parts, benchmarks, scaling, claim_map, seeds, lesson]
    blocks += [provenance]
    by_name = {block.__name__: block for block in blocks}
    text = page.read_text(encoding="utf-8")
    return BLOCK.sub(lambda match: match[1] + by_name[match[2]]() + match[3], text)


SHIPPED = {catch_up.MINUTES: minutes, check.PUBLISHED: published_figures}

if __name__ == "__main__":
    for path, content in SHIPPED.items():
        path.write_text(content(), encoding="utf-8")
    for path in PAGES:
        path.write_text(updated(path), encoding="utf-8")
