"""The parts of scripts/check_gpu.py, with the CPU's bf16 in the place of a GPU."""

import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT

from scalpel_utils.settings import load_settings


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "check_gpu.py")))


def test_without_cuda_it_says_that_nothing_was_checked(script, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py"])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "nothing was checked" in capsys.readouterr().err


def test_rounding_passes_as_bf16_and_not_as_fp32_and_a_lost_edit_never_does(script):
    stored = ROOT / "tests" / "release" / "5abd0e3"
    files = stored, stored / "defences" / "ablation"
    rounding = script.Place("cpu", "bf16")
    exact, rounded = (script.answers(place, *files) for place in (script.CPU, rounding))

    def verdicts(place, found):
        return [line.passed for line in script.compared(place, found, exact)]

    assert verdicts(rounding, rounded) == [True, True]
    assert verdicts(script.CPU, rounded) == [False, False]
    assert verdicts(rounding, [part[[0, 0]] for part in exact]) == [True, False]


def test_a_run_that_fails_is_a_failed_check(script, tmp_path):
    assert script.run_smoke(script.Place("cpu", "fp8"), tmp_path)[1:] == ("exit code 2", False)


def test_sae_steps_are_timed(script, tmp_path):
    ours, *_ = script.sae_speeds(script.CPU, load_settings("smoke").sae, 32, tmp_path)
    assert "32 x 256, k = 16" in ours.check
    assert int(ours.found.split()[0].replace(",", "")) > 0
