#!/usr/bin/env bash
# ./run_all.sh [PROFILE] [options]   set up if needed, then `scalpel run` (see --help)
# ./run_all.sh --tour [options]      set up if needed, then `scalpel tour`
# ./run_all.sh --test [options]      set up if needed, then pytest
# ./run_all.sh --setup               set up, and print the path of the Python that was set up
set -euo pipefail

# No `cd`: relative paths in the options belong to the caller's folder.
root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"
say() { echo "run_all.sh: $*" >&2; }
recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

pins=(-r "$root/requirements.txt")
if [[ -n "${VIRTUAL_ENV:-}" ]]; then
  python="$VIRTUAL_ENV/bin/python"
elif [[ -n "${CONDA_PREFIX:-}" && "${CONDA_DEFAULT_ENV:-}" != base ]]; then
  python="$CONDA_PREFIX/bin/python"
elif [[ -n "${COLAB_RELEASE_TAG:-}" ]]; then
  python="$(command -v python3)"
  pins=()  # keep Colab's torch, which matches its GPU driver
else
  python="$root/.venv/bin/python"
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    for candidate in python3 python3.11 python3.12 python3.13 python ""; do
      if [[ -n "$candidate" ]] && recent "$candidate"; then break; fi
    done
    [[ -n "$candidate" ]] || { say "Python 3.11 or later is needed, and none is on PATH."; exit 2; }
    say "making .venv"
    "$candidate" -m venv "$root/.venv" >&2 ||
      { say "could not make .venv. On Debian or Ubuntu, install python3-venv."; exit 2; }
  fi
fi
recent "$python" || { say "the active environment needs Python 3.11 or later."; exit 2; }

# The stamp changes when the pins change or the checkout moves.
stamp="$("$python" -c 'import sys; print(sys.prefix)')/.scalpel-installed"
wanted="$root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"
if [[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]]; then
  say "installing dependencies for $python (a few minutes, once)"
  (cd "$root" && "$python" -m pip install --quiet ${pins[@]+"${pins[@]}"} --editable '.[dev]' >&2) ||
    { say "the installation failed. Run this again to retry."; exit 2; }
  echo "$wanted" >"$stamp"
fi

case "${1:-}" in
  --setup) echo "$python" ;;
  --tour) shift; exec "$python" -P -m scalpel_utils tour "$@" ;;
  --test)
    shift
    # Tiny models gain nothing from a second thread, so two workers get a core each.
    export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
    exec "$python" -P -m pytest "$root/tests" -n 2 --dist loadgroup "$@" ;;
  *) exec "$python" -P -m scalpel_utils run "$@" ;;
esac
