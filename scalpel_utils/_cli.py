"""The `scalpel` command. Exit codes: 0 done, 1 a notebook failed, 2 bad input, 130 interrupted."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ._errors import InputError, NotebookError
from ._folders import PROFILES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scalpel", description="PrivacyScalpel's notebooks")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="execute the notebooks", allow_abbrev=False)
    shipped = ", ".join(sorted(path.stem for path in PROFILES.glob("*.toml")))
    run.add_argument(
        "profile", nargs="?", default="demo", help=f"{shipped} or a .toml file (default: demo)"
    )
    for flag, text in {
        "--data": "read the real data sets from this folder",
        "--out": "write results here, in place of results/PROFILE",
        "--artifacts": "keep weights and caches here, in place of artifacts/",
    }.items():
        run.add_argument(flag, type=Path, metavar="DIR", help=text)
    for flag, metavar, text in [
        ("--only", "NN", "run just this notebook"),
        ("--force", "NN", "redo this notebook's finished work"),
        ("--set", "KEY=VALUE", "change a profile key, such as sae.k=64"),
    ]:
        run.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{text} (may be repeated)"
        )
    run.add_argument(
        "--processes", type=int, default=1, metavar="N", help="share the work between N GPUs"
    )
    run.add_argument(
        "--anyway", action="store_true", help="run even if the estimate says that it will not fit"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        from ._runner import run_profile  # slow, so after the arguments are checked

        options = {name: value for name, value in vars(args).items() if name != "command"}
        run_profile(overrides=options.pop("set"), **options)
    except (InputError, NotebookError) as error:
        print(f"scalpel: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nscalpel: interrupted. The same command resumes from here.", file=sys.stderr)
        return 130
    return 0
