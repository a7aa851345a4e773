"""Caches are keyed on all that matters, and survive damage."""

import errno
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from conftest import tiny
from scalpel_utils.defences import ablation, reconstruction, steering
from scalpel_utils.sae import RawCoordinates, TopKSAE

from scalpel_utils import InputError, artifacts
from scalpel_utils import cache as store
from scalpel_utils.cache import Store
from scalpel_utils.fingerprint import fingerprint
from scalpel_utils.tracing import no_edit


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["f"]


def noise(size):
    return {"values": torch.rand(size), "size": size}


def noise_for_each(items):
    return [torch.rand(1).item() for _ in items]


def test_different_edits_get_different_keys():
    def edits():
        sae, first, vector = TopKSAE(4, 8, 2), torch.tensor([0]), torch.arange(8.0)
        return [
            no_edit,
            reconstruction(sae),
            reconstruction(TopKSAE(4, 8, 3)),
            reconstruction(TopKSAE(4, 8, 2, seed=1)),
            ablation(sae, first),
            ablation(sae, first + 1),
            ablation(sae, first, keep_error=False),
            ablation(RawCoordinates(4), first),
            steering(sae, vector, -1),
            steering(sae, vector, -2),
            steering(sae, vector.flip(0), -1),
        ]

    keys = list(map(fingerprint, edits()))
    assert len(set(keys)) == len(keys)
    assert keys == list(map(fingerprint, edits()))


@pytest.mark.parametrize(
    "changed",
    [
        "N = 3\ndef g(x): return x + N\ndef f(x, y=1): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x - N\ndef f(x, y=1): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x + N\ndef f(x, y=2): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x + N\ndef f(x, y=1): return [g(y) for _ in range(y)]",
    ],
)
def test_a_readers_change_to_code_or_globals_changes_the_key(changed):
    source = "N = 2\ndef g(x): return x + N\ndef f(x, y=1): return [g(x) for _ in range(y)]"
    commented = source.replace("y=1): ", 'y=1):\n  "Doc."\n  # note\n  ')
    assert fingerprint(defined(source)) == fingerprint(defined(commented))
    assert fingerprint(defined(source)) != fingerprint(defined(changed))


def test_the_name_of_a_keyword_argument_counts():
    low, high = (defined(f"def f(x): return x.clamp({side}=0)") for side in ("min", "max"))
    assert fingerprint(low) != fingerprint(high)


def test_a_readers_class_is_keyed_by_its_methods():
    source = (
        "import torch\nclass Shrink(torch.nn.Module):\n"
        "  def __init__(self): super().__init__()\n"
        "  def forward(self, a): return a * {}\nf = Shrink()"
    )
    first, same, changed = (fingerprint(defined(source.format(n))) for n in (0.5, 0.5, 0.6))
    assert first == same != changed


def test_one_changed_weight_changes_a_models_key(model):
    other = tiny("llama")
    assert fingerprint(other) == fingerprint(model)
    next(other.hf.parameters())[0, 0] += 1e-3
    assert fingerprint(type(model)(other.hf, other.tokenizer)) != fingerprint(model)


def test_an_sae_is_hashed_again_only_after_a_change(monkeypatch):
    sae, hashed = TopKSAE(8, 16, 2), []
    first = fingerprint(sae)
    monkeypatch.setattr(
        "scalpel_utils._internal.base.fingerprint.fingerprint",
        lambda *things: hashed.append(things[0]) or fingerprint(*things),
    )
    assert fingerprint(sae) == first
    assert not any(isinstance(x, dict) and torch.is_tensor(x.get("W_enc")) for x in hashed)
    sae.W_dec.data[[0, 1]] = sae.W_dec.data[[1, 0]]  # which torch's version counter does not see
    swapped = fingerprint(sae)
    sae.W_enc.data[3, 3] += 1e-3
    assert len({first, swapped, fingerprint(sae)}) == 3


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_file_that_was_read_is_not_mapped_so_windows_can_replace_it(tmp_path):
    Store(tmp_path).cached("noise", noise, 10_000)
    (path,) = tmp_path.rglob("*.safetensors")
    kept = artifacts.read_artifact(path)
    assert kept and str(path) not in Path("/proc/self/maps").read_text()


def test_what_cannot_be_hashed_is_refused():
    with pytest.raises(TypeError, match="Cannot tell when"):
        fingerprint(object())


def test_work_is_reused_unless_forced(tmp_path, monkeypatch):
    first = Store(tmp_path).cached("noise", noise, 3)
    assert first["size"] == 3
    assert Store(tmp_path).cached("noise", noise, 3)["values"].equal(first["values"])
    monkeypatch.setenv(store.FORCE, "1")
    forced = Store(tmp_path)
    second = forced.cached("noise", noise, 3)
    assert not second["values"].equal(first["values"])
    assert forced.cached("noise", noise, 3)["values"].equal(second["values"])


def test_only_new_items_of_a_sweep_are_computed(tmp_path):
    (old,) = Store(tmp_path).cached_each("noise", noise_for_each, ["a"])
    new, reused, twin = Store(tmp_path).cached_each("noise", noise_for_each, ["b", "a", "b"])
    assert reused == old != new == twin


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_artifact_is_made_again(tmp_path, kept, capsys):
    Store(tmp_path).cached("noise", noise, 3)
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    assert Store(tmp_path).cached("noise", noise, 3)["values"].shape == (3,)
    assert "damaged" in capsys.readouterr().out


def test_a_truncated_handover_is_written_again(tmp_path):
    Store(tmp_path).hand_over("layer", "key", 0)
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    assert Store(tmp_path).receive("layer", "key") is None
    Store(tmp_path).hand_over("layer", "key", 0)
    assert Store(tmp_path).receive("layer", "key") == 0


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Store(tmp_path).hand_over("layer", "key", 9)
    monkeypatch.setattr(artifacts, "save_file", half_written)
    with pytest.raises(InputError, match="No space left"):
        Store(tmp_path).hand_over("layer", "key", 10)
    assert Store(tmp_path).receive("layer", "key") == 9
    assert not list(tmp_path.rglob("*.part"))


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(artifacts, "FORMAT", artifacts.FORMAT + 1)
        Store(tmp_path).hand_over("layer", "key", 9)
    with pytest.raises(InputError, match="newer version"):
        Store(tmp_path).receive("layer", "key")


def test_processes_with_other_items_do_not_wait_for_each_other(tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(store, "_one_at_a_time", lambda path: nullcontext(held.append(path)))
    for items in ([1, 2], [3], [1, 2]):
        Store(tmp_path).cached_each("same", list, items)
    assert held[0] == held[2] != held[1]
