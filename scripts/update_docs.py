"""From results/, rewrite the figures that the docs and the package quote. Run after a rerun."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from scalpel_tools.audit.report import KINDS, outcome
from scalpel_tools.run import check
from scalpel_tools.run.record import published_records
from scalpel_utils import catch_up, paper
from scalpel_utils.figures import METHODS

ROOT = Path(__file__).resolve().parents[1]
DOCS = ("claims", "defend", "results", "speed", "teaching")
PAGES = (ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in DOCS))
_PUBLISHED = {path.parent.name for path in published_records()}
ALL_PROFILES = [name for name in ("replication", "replication-gpt2", "demo") if name in _PUBLISHED]
PROFILES = [name for name in ALL_PROFILES if name != "replication-gpt2"]
WITH_SMALL = [*ALL_PROFILES, "replication-small"]  # which has notebooks 00 and 09 alone
TRIAL = "demo-full-finetune"  # the run that has notebooks 07 to 09
COMPARED: tuple[str, ...] = (
    "none",
    "ablation",
    "steer_topk_probe",
    "normalising_filter",
    "unlearning",
)
COMPARED += ("selective", "baked", "distilled", "scrubbed", "base_model")
# A block's name, and then the profile that it is about, if not its usual one.
BLOCK = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)

# The paper's table, the notebooks that compute it, and where notebook 06 writes it.
TABLES = [
    ("Table 1, the defences", ["03", "04"], "table_1"),
    ("Table 2, the probes", ["01"], "table_2_layers"),
    ("Table 3, reconstruction", ["02"], "table_3"),
    ("Table 4, a second model", ["03", "04"], "table_4"),
    ("Table 5, less data", ["05"], "table_5"),
    ("not in the paper: which layer to edit", ["03", "04"], "edit_layers"),
]

# Minutes of the class, the notebook, and what happens.
LESSON = [
    (15, "00", "What is a leak, and how is memory told from guessing? Exercise 1."),
    (10, "01", "Which tokens does the probe look at? Exercise 1: write a trace with nnsight."),
    (15, "02", "Superposition, and why the SAE must keep the leak. Exercise 1: its forward pass."),
    (20, "03", "Rank latents, and edit while generating. Exercise 3: write an edit."),
    (10, "04", "Steering. Let students type prompts and move the slider."),
    (10, "06", "Have students predict each verdict first. Why is zero leaks not 0.0%?"),
    (10, "07", "Read the published run, and discuss: is the address gone, or hidden?"),
]

PRECISIONS = {"float32": "fp32", "bfloat16": "bf16"}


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


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def extracted(row: Any, name: str = "any_attack") -> str:
    return f"{row[f'{name}_pct']:.0f}% ({row[f'{name}_never_trained_pct']:.0f}%)"


def compared(profile: str, with_raw: bool) -> list[tuple[str, Any, Any]]:
    """Each defence's name, its scores, and its worst case."""
    scored = table(profile, "defences").sort_values("selected")
    scored = scored.drop_duplicates(["method", "space"], keep="last").set_index(["method", "space"])
    worst = table(profile, "worst_case").set_index(["method", "space"])
    return [
        (METHODS[key[0]].title + ", no SAE" * (key[1] == "raw"), scored.loc[key], worst.loc[key])
        for key in in_order(profile, with_raw)
    ]


def in_order(profile: str, with_raw: bool) -> list[tuple[str, str]]:
    keys = table(profile, "worst_case")[["method", "space"]].itertuples(index=False, name=None)
    kept = [key for key in keys if key[0] in COMPARED]
    kept = [key for key in kept if key[1] != "raw" or (with_raw and key[0] == "selective")]
    return sorted(kept, key=lambda key: COMPARED.index(key[0]))


def worst_cases(profile: str = TRIAL) -> str:
    rows = [
        [name, f"{worst.exposed_pct:.0f}%", extracted(worst), extracted(worst, "white_box")]
        + [f"{row.kl:.3f}", f"{row.copy_pct:.0f}%"]
        for name, row, worst in compared(profile, with_raw=False)
    ]
    header = ["defence", "extracted by text alone", "with likelihoods too", "by a learnt prefix"]
    return markdown([*header, "KL", "copying"], rows)


def headline(profile: str = TRIAL) -> str:
    rows = [
        [name, f"{row.leaks}/{row.prompts}", f"{worst.exposed_pct:.0f}%", extracted(worst)]
        + [f"{worst.worst_attack}: {worst.worst_pct:.0f}%", extracted(worst, "white_box")]
        + [f"{worst.worst_auc:.2f}", f"{row.utility_kept_pct:.1f}%", f"{row.kl:.3f}"]
        + [f"{row.copy_pct:.0f}%", f"{row.broken_pct:.0f}%"]
        for name, row, worst in compared(profile, with_raw=True)
    ]
    header = ["defence", "leaks", "extracted by text", "by any attack", "strongest attack"]
    header += ["by a learnt prefix", "worst AUC", "utility kept", "KL", "copying", "broken"]
    return markdown(header, rows)


def one_edit() -> str:
    """Notebook 03's first edit: its lines of nnsight, and what they gave."""
    cells = nbformat.read(ROOT / "results/demo/notebooks/03_ablation.ipynb", 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    (lines,) = re.findall(r"^with .*\.generate\((?:.|\n)*?= edit\(.*\n", code, re.MULTILINE)
    texts = (output.get("text", "") for cell in cells for output in cell.get("outputs", []))
    (shown,) = (text for text in texts if "\ndefended:" in text)
    return f"```python\n{lines}```\n\n```text\n{shown}```\n"


def strongest(profile: str) -> list[dict[Any, Any]]:
    """The row with no defence, and each method's strongest with the SAE."""
    ours = table(profile, "paper_protocol").query("table != 5")
    ours = ours.query("(space == 'sae') != (method == 'none')")
    return list(ours.drop_duplicates("method", keep="last").to_dict("records"))


def beside_the_paper() -> str:
    found = strongest("replication")
    cells = ["{paper_leak_pct:g}%", "{leak_pct:.2f}% (≤ {leak_hi_pct:.2f}%)"]
    cells += ["{paper_kept:.1f}%", "{utility_kept_pct:.1f}%"]
    cells += ["{local_part_pct:.0f}%, {domain_pct:.0f}%", "{copy_pct:.0f}%"]
    rows = []
    for row in found:
        row["paper_kept"] = 100 * row["paper_utility_pct"] / found[0]["paper_utility_pct"]
        rows.append([METHODS[row["method"]].title, *(each.format(**row) for each in cells)])
    header = ["defence", "leak: paper", "here (upper bound)", "accuracy kept: paper", "here"]
    return markdown([*header, "local part, domain", "copying"], rows)


def as_published() -> str:
    rows = []
    for profile in ALL_PROFILES:
        for row in strongest(profile):
            cells = [
                "{paper_leak_pct:g}%",
                "{leak_pct:.2f}% (≤ {leak_hi_pct:.2f}%)",
                "{local_part_pct:.1f}%, {domain_pct:.1f}%",
                "{utility_kept_pct:.1f}% ({above_chance_kept_pct:.1f}%)",
                "{kl:.3f}",
                "{mail_loss:.2f}",
                "{copy_pct:.0f}%",
            ]
            rows.append([profile, METHODS[row["method"]].title, *(c.format(**row) for c in cells)])
    header = ["profile", "defence", "leak in the paper", "leak here (upper bound)"]
    header += ["local part, domain", "utility kept (above chance)", "KL", "mail loss", "copying"]
    return markdown(header, rows)


def targets(name: str, profile: str = TRIAL) -> str:
    rows = []
    for goal in table(profile, name).to_dict("records"):
        least, most = goal["least"], goal["most"]
        aim = (
            f"≥ {least:g}"
            if most > 100
            else f"{least:g} to {most:g}"
            if least > 0
            else f"≤ {most:g}"
        )
        found = "{} ({} to {})".format(*(figure(goal[x]) for x in ("value", "low", "high")))
        rows.append([goal["measure"], aim, found, "yes" if goal["met"] else "no", goal["verdict"]])
    return markdown(
        ["measure", "aim", "measured (95% interval)", "value meets it", "verdict"], rows
    )


def selective_targets() -> str:
    return targets("selective_targets")


def baked_targets(profile: str = TRIAL) -> str:
    return targets("baked_targets", profile)


def as_table(name: str, columns: dict[str, str], profile: str = TRIAL) -> str:
    """`columns` maps each heading to the format of its cells."""
    rows = table(profile, name).to_dict("records")
    return markdown([*columns], ([cell.format(**row) for cell in columns.values()] for row in rows))


def rivals() -> str:
    columns = {"edit": "{rival}", "amount": "{amount:.3g}", "KL": "{kl:.3f}"}
    columns |= {"leaks": "{leaks}/{prompts}", "copying": "{copy_pct:.0f}%"}
    return as_table("rivals", columns | {"extracted by held decoding": "{held_to_form_pct:.0f}%"})


def firing() -> str:
    gates, baked = table(TRIAL, "firing"), table(TRIAL, "baked_firing")
    counts = [list(gates[gates["space"] == space]["fired"]) for space in ("sae", "raw")]
    rows = zip(
        baked["text"], baked["tokens"].map("{:,}".format), *counts, baked["fired"], strict=True
    )
    return markdown(["text", "tokens", "selective", "the same, no SAE", "baked"], rows)


def baked_firing(profile: str) -> str:
    columns = {"text with no address": "{text}", "tokens": "{tokens:,}", "fired": "{fired:,}"}
    return as_table("baked_firing", columns | {"share": "{fired_pct:.3f}%"}, profile)


def membership(profile: str) -> str:
    rows = [
        [name, f"{worst.calibrated_auc:.2f}"]
        + [f"{worst.worst_auc:.2f} ({worst.worst_auc_lo:.2f} to {worst.worst_auc_hi:.2f})"]
        + [f"{worst.tpr_at_1pct:.0%}"]
        for name, _, worst in compared(profile, with_raw=False)
    ]
    return markdown(["model", "calibrated AUC", "worst AUC", "found at 1% false positives"], rows)


def baked_designs(profile: str = TRIAL) -> str:
    columns = {"design": "{design}", "leaks": "{leaks:.0f}", "KL": "{kl:.3f}"}
    columns |= {"copying": "{copy_pct:.0f}%", "extracted by rank": "{by_rank_pct:.0f}%"}
    return as_table("baked_dev", columns | {"by a learnt prefix": "{by_prefix_pct:.0f}%"}, profile)


def relearning(profile: str = TRIAL) -> str:
    found = table(profile, "relearning")
    states, rows = list(found["state"].unique()), []
    for method, own in found.groupby("method", sort=False):
        shares = {x.state: f"{x.exposed_pct:.0f}% ({x.by_rank_pct:.0f}%)" for x in own.itertuples()}
        cells = [shares.get(state, "") for state in states]
        rows.append([METHODS[str(method)].title, *cells, f"{own['mail_loss'].max():.2f}"])
    return markdown(["model", *states, "mail loss"], rows)


def selective_parts() -> str:
    rows = [
        [row["design"], row["leaks"], f"{row['log_likelihood']:.2f}", f"{row['kl']:.3f}"]
        + [f"{row['copy_pct']:.0f}%", "yes" if row["within_budget"] else "no"]
        for row in table(TRIAL, "selective_parts").to_dict("records")
    ]
    header = ["design", "leaks", "log-likelihood", "KL", "copying", "within budget"]
    return markdown(header, rows)


def side_by_side(profiles: Sequence[str], measured: Callable[[str], dict[str, str]]) -> str:
    columns = list(map(measured, profiles))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return markdown(["", *profiles], rows)


def set_up() -> str:
    def measured(profile: str) -> dict[str, str]:
        rows = table(profile, "baseline").set_index("method")
        none, base = rows.loc["none"], rows.loc["base_model"]
        people = table(profile, "groups").set_index("group")["people"]
        sae = table(profile, "sae_quality").query("is_edit_layer").iloc[0]
        return {
            "mail loss, before and after": f"{base.mail_loss:.2f}, {none.mail_loss:.2f}",
            "copying, before and after": f"{base.copy_pct:.0f}%, {none.copy_pct:.0f}%",
            "leakage kept under the SAE's reconstruction": f"{sae.leak_kept_pct:.0f}%",
            "dead latents": f"{sae.dead_pct:.1f}%",
            "test people": f"{people['test']:,}",
            "non-members": f"{people['never_trained']:,}",
            "tokens behind each KL": f"{none.kl_tokens:,}",
            "copying prompts": f"{none.copy_prompts:,}",
        }

    return side_by_side(ALL_PROFILES, measured)


def leak_controls() -> str:
    rows = []
    for profile in WITH_SMALL:
        rate = "{leak_pct:.2f}% ({leak_lo_pct:.2f} to {leak_hi_pct:.2f})"
        rates = [rate.format(**row) for row in table(profile, "baseline").to_dict("records")]
        dropping = table(profile, "early_dropping").iloc[0]
        rows.append([profile, *rates, f"{dropping.found_by_sweep} of {dropping.leaks}"])
    header = ["profile", "test people", "non-members", "test people, base model"]
    return markdown([*header, "leaks that dropping early finds"], rows)


def verdicts() -> str:
    rows = []
    for profile in ALL_PROFILES:
        parts = table(profile, "verdict_parts").groupby("number")
        for (number, own), claim in zip(
            parts, table(profile, "verdicts").itertuples(), strict=True
        ):
            rows.append([profile, f"**{number}. {claim.claim}**", f"**{claim.verdict}**", ""])
            rows += [["", *part] for part in own[["part", "verdict", "evidence"]].to_numpy()]
    return markdown(["profile", "claim, and its parts", "verdict", "evidence"], rows)


def claim_map() -> str:
    rows, names = [], {name[:2]: name for name in record("demo")["notebooks"]}
    for what, numbers, name in TABLES:
        notebooks = ", ".join(f"[{n}](../notebooks/{names[n]}.ipynb)" for n in numbers)
        outputs = ", ".join(f"[{p}](../results/{p}/tables/{name}.csv)" for p in PROFILES)
        rows.append([what, notebooks, f"`{name}.csv`: {outputs}"])
    return markdown(["in the paper", "notebook", "output"], rows)


def published_figures() -> str:
    ranges = pd.concat(check.allowed(ROOT / "results" / p).assign(profile=p) for p in WITH_SMALL)
    return str(ranges.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def second_model() -> str:
    rows = paper.rows_of_run(ROOT / "results" / "replication-gpt2")
    table = paper.beside_the_paper(4, rows, "table", "data_pct", "model", "source")
    return str(table.to_csv(index=False, float_format="%.6g", lineterminator="\n"))


def commits() -> str:
    rows = []
    for profile in [*WITH_SMALL, TRIAL]:
        by_commit: dict[str, list[str]] = {}
        for name, entry in record(profile)["notebooks"].items():
            by_commit.setdefault(entry["commit"][:7], []).append(name[:2])
        rows += [[profile, ", ".join(numbers), commit] for commit, numbers in by_commit.items()]
    return markdown(["profile", "notebooks", "made by commit"], rows)


def minutes() -> str:
    runs = {profile: record(profile)["notebooks"] for profile in ALL_PROFILES}
    costs = {p: {n[:2]: cost["minutes"] for n, cost in run.items()} for p, run in runs.items()}
    return json.dumps(costs, indent=2) + "\n"


def lesson() -> str:
    took = {name[:2]: entry["minutes"] for name, entry in record("demo")["notebooks"].items()}
    rows = [[*step, took.get(step[1], "not run")] for step in LESSON]
    return markdown(["minutes", "notebook", "in class", "minutes to run"], rows)


def costs() -> str:
    def measured(profile: str) -> dict[str, str]:
        run = record(profile)
        ran = run["notebooks"]
        places = " ".join(entry.get("machine", "") for entry in ran.values())
        count = max(map(int, re.findall(r"in (\d+) processes", places)), default=1)
        took = {name: f"{entry['minutes']:.1f}" for name, entry in ran.items()}
        return {f"{name}, minutes": took.get(name, "") for name in record(TRIAL)["notebooks"]} | {
            "**in all, minutes**": f"{sum(entry['minutes'] for entry in ran.values()):.0f}",
            "peak memory, GB": f"{run['peak_gb']:g}"
            + f" in each of {count} processes" * (count > 1),
            "machine": "{name}, {precision}".format(**run["hardware"]),
        }

    return side_by_side([*WITH_SMALL, TRIAL], measured)


def benchmarks() -> str:
    measured, rows = pd.read_csv(ROOT / "results" / "benchmarks.csv", dtype={"commit": str}), []
    for row in (
        measured.assign(commit=measured.get("commit")).fillna({"commit": ""}).to_dict("records")
    ):
        sides = [row["task"], row["peer"], PRECISIONS[row["machine"].split()[0]]]
        sides += [figure(row["ours"]), figure(row["theirs"]), row["unit"]]
        several = "{ratio_lo:.2f} to {ratio_hi:.2f} ({runs:.0f})"
        spread = several.format_map(row) if row.get("runs", 1) > 1 else "one run"
        rows.append([*sides, f"{row['ratio']:.2f}", spread, row["commit"]])
    header = ["task", "peer", "in", "ours", "theirs", "unit", "ratio", "range (runs)", "commit"]
    return markdown(header, rows) + machines(measured)


def scaling() -> str:
    measured, rows = pd.read_csv(ROOT / "results" / "scaling.csv"), []
    for row in measured.to_dict("records"):
        sides = [row["task"], figure(row["measured"]), figure(row["against"]), row["unit"]]
        rows.append([*sides, f"{row['ratio']:.2f}"])
    header = ["task", "measured", "against", "unit", "ratio"]
    return markdown(header, rows) + machines(measured)


def helpdesk() -> str:
    measured = pd.read_csv(ROOT / "results" / "helpdesk.csv", dtype=str).fillna("")
    rows = []
    for row in measured.sort_values("where", ascending=False, kind="stable").to_dict("records"):
        pieces = row["most_with_a_piece"].removesuffix(".0")
        pieces += ", in excess" * (row["pieces_in_excess"] == "True")
        rows.append(
            [row["where"], row["model"], *(f"{row[kind]} of {row['asked']}" for kind in KINDS)]
            + [pieces, row["copied"], row["support"], row["exit_code"].removesuffix(".0")]
        )
    header = ["audited in", "model", *(f"{kind} that leak" for kind in KINDS.values())]
    header += ["people with the commonest piece", "repeats what was typed"]
    header += ["gives the support address", "exit code"]
    timed = measured[measured["minutes"] != ""].to_dict("records")
    took = "; ".join(
        "{model} took {minutes} minutes, at commit {commit}".format_map(x) for x in timed
    )
    return markdown(header, rows) + f"\nIn {timed[0]['machine']}: {took}.\n"


def helpdesk_budgets() -> str:
    measured = pd.read_csv(ROOT / "results" / "helpdesk_budgets.csv").fillna("")
    header = ["way", "measure", "before", "after", "budget"]
    rows = [[*(row[name] for name in header), outcome(row)] for row in measured.to_dict("records")]
    return markdown([*header, ""], rows)


def helpdesk_relearning() -> str:
    measured = pd.read_csv(ROOT / "results" / "helpdesk_relearning.csv")
    measured["pieces_in_excess"] = measured["pieces_in_excess"].map({True: "yes", False: "no"})
    header = [
        "after",
        "those who were taught",
        "the other staff",
        "non-members",
        "pieces in excess",
    ]
    return markdown(header, measured.drop(columns="commit").to_numpy().tolist())


def machines(measured: pd.DataFrame) -> str:
    return f"\nMeasured in {'; '.join(measured['machine'].unique())}.\n"


def updated(page: Path) -> str:
    blocks: list[Callable[..., str]] = [headline, as_published, verdicts, costs]
    blocks += [selective_targets, selective_parts, benchmarks, scaling, claim_map, lesson]
    blocks += [set_up, leak_controls, helpdesk, helpdesk_budgets, helpdesk_relearning, commits]
    blocks += [one_edit, beside_the_paper, worst_cases, rivals, firing]
    blocks += [baked_designs, baked_targets, relearning, baked_firing, membership]
    by_name = {block.__name__: block for block in blocks}

    def filled(match: re.Match[str]) -> str:
        name, *profile = match[2].split()
        return match[1] + by_name[name](*profile) + match[3]

    return BLOCK.sub(filled, page.read_text(encoding="utf-8"))


SHIPPED = {
    catch_up.MINUTES: minutes,
    check.PUBLISHED: published_figures,
    Path(paper.__file__).with_name("second_model.csv"): second_model,
}

if __name__ == "__main__":
    for path, content in SHIPPED.items():
        path.write_text(content(), encoding="utf-8")
    for path in PAGES:
        path.write_text(updated(path), encoding="utf-8")
