import ast
import json
import linecache
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest
import torch
from stand_in import invent_rows, write_folder

from scalpel_utils import start
from scalpel_utils.cells import NO_EXPORT
from scalpel_utils.tiny import tiny_model
from scalpel_utils.tracing import TracedModel

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT / "tests" / "release" / "049ca32"
ARCHITECTURES = ("gpt2", "llama", "gemma2", "gpt_neox")
os.environ[NO_EXPORT] = "1"


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="real benchmarks, and harness_reference.json")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # With several workers, what shares a costly fixture stays in one of them.
        shares_a_run = "smoke" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("smoke" if shares_a_run else item.path.stem))
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="whole extra runs; needs --slow"))


@pytest.fixture(autouse=True)
def notebook_conditions():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def tiny(architecture):
    """Random weights, large enough that an edit or a wrong position changes the output."""
    hf, tokenizer = tiny_model(f"tiny:{architecture}")
    generator = torch.Generator().manual_seed(0)
    for parameter in hf.parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, 0.15, generator=generator)
    return TracedModel(hf, tokenizer)


@pytest.fixture(scope="session", params=ARCHITECTURES)
def each_model(request):
    return tiny(request.param)


@pytest.fixture(scope="session")
def model():
    return tiny("llama")


@pytest.fixture(scope="session")
def rows():
    return invent_rows()


@pytest.fixture
def folder(tmp_path, rows):
    return write_folder(tmp_path / "my [data]", rows)


def cells_of(number):
    """A notebook's imports, constants, functions and classes. Nothing else in it is run."""
    (path,) = ROOT.glob(f"notebooks/{number}_*.ipynb")
    module = ModuleType("__main__")  # as in a kernel
    for place, cell in enumerate(json.loads(path.read_bytes())["cells"]):
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "setup" not in tags:
            source, name = "".join(cell["source"]) + "\n", f"{path.stem}_cell_{place}.py"
            linecache.cache[name] = (
                len(source),
                None,
                source.splitlines(True),
                name,
            )  # for nnsight
            kept = [x for x in ast.parse(source).body if "export" in tags or _is_definition(x)]
            exec(compile(ast.Module(kept, []), name, "exec"), vars(module))
    return module


def _is_definition(node):
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]).isupper()
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


class Smoke:
    """The smoke profile, run as a user runs it, offline and in awkwardly named folders."""

    def __init__(self, folder, profile="smoke"):
        self.folder, self.profile = folder, profile
        self.out, self.artifacts = folder / "my {results}", folder / "my artifacts"

    def start(self, *options, out="my {results}"):
        command = [ROOT / "run_all.sh", self.profile, "--out", out, "--artifacts", "my artifacts"]
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "VIRTUAL_ENV": sys.prefix}
        return subprocess.Popen(
            [*command, *options],
            cwd=self.folder,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def run(self, *options, **where):
        process = self.start(*options, **where)
        output, _ = process.communicate(timeout=2400)
        return process.returncode, output

    def table(self, name):
        return pd.read_csv(self.out / "tables" / f"{name}.csv")

    def stored(self):
        return {path: path.stat().st_mtime_ns for path in self.artifacts.rglob("*.safetensors")}


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """One whole run for all tests. Its first attempt is killed on purpose."""
    smoke = Smoke(tmp_path_factory.mktemp("smoke"))
    # Another environment's `python3` kernel, which must not be picked up.
    decoy = smoke.folder / "jupyter" / "kernels" / "python3"
    decoy.mkdir(parents=True)
    (decoy / "kernel.json").write_text('{"argv": ["false"], "language": "python"}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_DATA_DIR", str(smoke.folder / "jupyter"))
        process = smoke.start()
        deadline = time.monotonic() + 600
        while not list(smoke.artifacts.glob("smoke/cache/text_scores/*.safetensors")):
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()  # returns once the orphaned kernel has gone too
        smoke.before_the_kill = smoke.stored()
        code, output = smoke.run()
    assert code == 0, output
    return smoke


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A run that is opened on a copy of what release 049ca32 stored."""
    folder = shutil.copytree(RELEASE, tmp_path_factory.mktemp("release") / "copy")
    return start(folder / "every-key.toml", None, folder / "results", folder / "artifacts")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
