"""The cache of finished steps, and the named files that notebooks hand on. Both survive damage."""

import errno
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from scalpel_utils import InputError, artifacts, cache
from scalpel_utils.artifacts import Artifacts
from scalpel_utils.cache import Cache

SMALL, LARGE = {"seed": 0, "sae.k": 16}, {"seed": 0, "sae.k": 32}


def noise(size):
    return {"values": torch.rand(size), "size": size}


def noise_for_each(items):
    return [torch.rand(1).item() for _ in items]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_file_that_was_read_is_not_mapped_so_windows_can_replace_it(tmp_path):
    Cache(tmp_path).cached("noise", noise, 10_000)
    (path,) = tmp_path.rglob("*.safetensors")
    kept = artifacts.read_file(path)
    assert kept and str(path) not in Path("/proc/self/maps").read_text()


def test_work_is_reused_unless_forced(tmp_path, monkeypatch):
    first = Cache(tmp_path).cached("noise", noise, 3)
    assert first["size"] == 3
    assert Cache(tmp_path).cached("noise", noise, 3)["values"].equal(first["values"])
    monkeypatch.setenv(cache.FORCE, "1")
    forced = Cache(tmp_path)
    second = forced.cached("noise", noise, 3)
    assert not second["values"].equal(first["values"])
    assert forced.cached("noise", noise, 3)["values"].equal(second["values"])


def test_only_new_items_of_a_sweep_are_computed(tmp_path):
    (old,) = Cache(tmp_path).cached_each("noise", noise_for_each, ["a"])
    new, reused, repeat = Cache(tmp_path).cached_each("noise", noise_for_each, ["b", "a", "b"])
    assert reused == old != new == repeat


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_artifact_is_made_again(tmp_path, kept, capsys):
    Cache(tmp_path).cached("noise", noise, 3)
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    assert Cache(tmp_path).cached("noise", noise, 3)["values"].shape == (3,)
    assert "damaged" in capsys.readouterr().out


def test_processes_with_other_items_do_not_wait_for_each_other(tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(cache, "_one_at_a_time", lambda path: nullcontext(held.append(path)))
    for items in ([1, 2], [3], [1, 2]):
        Cache(tmp_path).cached_each("same", list, items)
    assert held[0] == held[2] != held[1]


def test_tensors_may_be_anywhere_in_a_value_and_may_share_their_memory(tmp_path):
    whole = torch.arange(6.0).view(2, 3)
    value = [{"tied": [whole, whole], "part": whole[1]}, whole.T, whole.bfloat16(), torch.ones(0)]
    artifacts.write_file(tmp_path / "file", value, {})
    torch.testing.assert_close(artifacts.read_file(tmp_path / "file")["value"], value)


def test_other_settings_are_kept_side_by_side(tmp_path):
    files = Artifacts(tmp_path)
    files.save("sae_layer_1", "small", SMALL)
    files.save("sae_layer_1", "large", LARGE)
    files.save("sae_layer_10", "another layer", SMALL)
    files.save("sae_layer_1", "large again", LARGE)
    assert [files.load("sae_layer_1", each) for each in (SMALL, LARGE)] == ["small", "large again"]
    names = sorted(path.stem for path in tmp_path.iterdir())
    assert names == ["sae_layer_1", "sae_layer_1.2", "sae_layer_10"]


def test_a_new_value_replaces_the_old_one_after_another_version_was_deleted(tmp_path):
    files = Artifacts(tmp_path)
    files.save("sae", "small", SMALL)
    files.save("sae", "old", LARGE)
    (tmp_path / "sae.safetensors").unlink()
    files.save("sae", "new", LARGE)
    assert files.load("sae", LARGE) == "new"


def test_a_mismatch_names_the_key_of_the_nearest_version(tmp_path):
    files = Artifacts(tmp_path)
    assert files.nearest_mismatch("sae", LARGE) == ""
    files.save("sae", "far", {"seed": 1, "sae.k": 8})
    files.save("sae", "near", SMALL)
    assert files.load("sae", LARGE) is None
    assert files.nearest_mismatch("sae", LARGE) == " The stored one has sae.k = 16, not 32."


def test_an_unchanged_value_is_not_written_again(tmp_path):
    Artifacts(tmp_path).save("layer", 9, SMALL)
    before = (tmp_path / "layer.safetensors").stat().st_ino
    Artifacts(tmp_path).save("layer", 9, SMALL)
    assert (tmp_path / "layer.safetensors").stat().st_ino == before


def test_a_truncated_named_file_is_written_again(tmp_path):
    files, path = Artifacts(tmp_path), tmp_path / "layer.safetensors"
    files.save("layer", 0, SMALL)
    path.write_bytes(path.read_bytes()[:-1])
    assert files.load("layer", SMALL) is None
    files.save("layer", 0, SMALL)
    assert files.load("layer", SMALL) == 0
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Artifacts(tmp_path).save("layer", 9, SMALL)
    monkeypatch.setattr(artifacts, "save_file", half_written)
    with pytest.raises(InputError, match="No space left"):
        Artifacts(tmp_path).save("layer", 10, SMALL)
    assert Artifacts(tmp_path).load("layer", SMALL) == 9
    assert not list(tmp_path.rglob("*.part"))


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(artifacts, "FORMAT", artifacts.FORMAT + 1)
        Artifacts(tmp_path).save("layer", 9, SMALL)
    with pytest.raises(InputError, match="newer version"):
        Artifacts(tmp_path).load("layer", SMALL)
