"""Keep published results after a change of code that moves no number.

This runs `smoke` at a commit where each stale result was current, and on the code as it stands.
Where a notebook writes the same tables in both, it records that in the profile's run.json. The old
commit is not run if this machine gives the very tables that run.json already records for it.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from scalpel_utils._internal.base.files import write_text
from scalpel_utils._internal.base.fingerprint import digest
from scalpel_utils._internal.base.folders import ROOT
from scalpel_utils._internal.command import digests
from scalpel_utils._internal.command.record import published_records

Tables = dict[str, dict[str, str]]  # by notebook, then by file: the text as that notebook left it
CODE = ("scalpel_utils", "notebooks")


def tree_at(commit: str | None, folder: Path) -> Path:
    """The code at a commit, or as it stands, beside today's results, which notebook 06 reads."""
    for name in ("results", *CODE * (commit is None)):
        shutil.copytree(ROOT / name, folder / name)
    if commit:
        packed = subprocess.run(["git", "archive", commit, *CODE], cwd=ROOT, capture_output=True)
        if packed.returncode:
            sys.exit(f"This checkout lacks the commit {commit}.")
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(folder, filter="data")
    return folder


def run_smoke(tree: Path, *options: str, **environment: str) -> None:
    run_profile(tree, "smoke", *options, **environment)


def run_profile(tree: Path, profile: str, *options: str, **environment: str) -> None:
    """With that tree's package and notebooks. It writes to `out` and `artifacts` there."""
    command = [sys.executable, "-P", "-m", "scalpel_utils", "run", profile, *options]
    command += ["--out", "out", "--artifacts", "artifacts"]
    env = os.environ | {"PYTHONPATH": str(tree)} | environment
    done = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{profile} failed in {tree.name}:\n{done.stderr[-2000:]}")


def notebooks_in(tree: Path) -> list[str]:
    return sorted(path.stem for path in tree.glob("notebooks/[0-9][0-9]_*.ipynb"))


def code_in(tree: Path) -> str:
    return repr([digests.code_digests(notebook, tree) for notebook in notebooks_in(tree)])


def smoke_tables(tree: Path, last: str) -> Tables:
    found: Tables = {}
    seen: dict[Path, int] = {}
    for notebook in notebooks_in(tree):
        if notebook <= last:
            run_smoke(tree, "--only", notebook[:2], OMP_NUM_THREADS="1")  # for equal digits
            times = {path: path.stat().st_mtime_ns for path in tree.glob("out/tables/*.csv")}
            written = sorted(path for path in times if times[path] != seen.get(path))
            found[notebook], seen = {p.name: p.read_text(encoding="utf-8") for p in written}, times
            print(f"{tree.name}: {notebook}", flush=True)
    return found


def unseen_by_smoke(settings: dict[str, Any], notebook: str, before: Path, now: Path) -> bool:
    """smoke reads no real data and plants no phone numbers, so it cannot vouch for that code."""
    old, new = (
        {
            name: found
            for name, found in digests.module_digests(tree / "scalpel_utils").items()
            if name.startswith(("_internal/data/", "kinds.py"))
        }
        for tree in (before, now)
    )
    is_like_smoke = settings["data"]["source"] == "fictional" and settings["kind"] == "email"
    return notebook.startswith("00") and old != new and not is_like_smoke


def differing(before: dict[str, str], after: dict[str, str]) -> list[str]:
    if not before:
        return ["no table to compare"]
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def last_published() -> str:
    command = ["git", "log", "-1", "--format=%H", "--", "results/*/run.json"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def starting_point(record: dict[str, Any], notebook: str, tree_of: Callable[[str], Path]) -> Path:
    """The last publication, if the result was current there: one old run then serves them all."""
    entry, latest = record["notebooks"][notebook], tree_of(last_published())
    alone = {"notebooks": {notebook: entry}}
    was_current = notebook in notebooks_in(latest) and not digests.stale_notebooks(alone, latest)
    return latest if was_current else tree_of(entry["commit"])


def main() -> int:
    records = published_records()
    stale = [(path, name) for path in records for name in digests.stale_notebooks(records[path])]
    commits = [records[path]["notebooks"][name]["commit"] for path, name in stale]
    if not all(commit and "+" not in commit for commit in commits):
        sys.exit("Some published results did not come from a commit. Run those again.")
    failures, last = 0, max((name for _, name in stale), default="")
    with tempfile.TemporaryDirectory() as scratch:
        tree_of = cache(lambda commit: tree_at(commit, Path(scratch, (commit or "now")[:7])))
        starts = [starting_point(records[path], name, tree_of) for path, name in stale]
        now = tree_of(None)
        alike = {code_in(tree): tree for tree in {now, *starts}}  # one run for equal code
        tables = cache(lambda code: smoke_tables(alike[code], last))
        for (path, name), before in zip(stale, starts, strict=True):
            entry, label = records[path]["notebooks"][name], f"{path.parent.name} {name}"
            new = tables(code_in(now))[name]
            is_known = entry.get("same_on_smoke", {}).get("tables_digest") == digest(new.values())
            old = new if is_known else tables(code_in(before))[name]
            reasons = differing(old, new)
            if unseen_by_smoke(records[path]["settings"], name, before, now):
                reasons.append("the code that makes its data")
            if reasons:
                print(f"{label} has to be run again. What differs: {', '.join(reasons)}.")
                failures += 1
                continue
            entry.setdefault("digests", digests.code_digests(name, before))
            compared = {"tables": list(new), "tables_digest": digest(new.values())}
            entry["same_on_smoke"] = digests.code_digests(name, now) | compared
            write_text(path, json.dumps(records[path], indent=2) + "\n")
            print(f"{label} is carried over: {len(new)} tables of smoke are equal.")
    print(f"{len(stale) - failures} of {len(stale)} stale notebooks are carried over.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
