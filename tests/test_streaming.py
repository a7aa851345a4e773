"""Activations from a streamed Pile: repeatable, resumable, and never stored."""

import pytest

from scalpel_utils import InputError, start
from scalpel_utils.activations import activation_streams, pile_documents
from scalpel_utils.settings import as_toml, load_settings


@pytest.fixture
def opened(model, folder, tmp_path):
    def open_with(tokens):
        changes = ["data.source=enron", "probe.streamed=true", f"sae.streamed_tokens={tokens}"]
        changes += ["sae.buffer_tokens=600", "sae.epochs=2", "sae.context=16"]
        (tmp_path / "mine.toml").write_text(as_toml(load_settings("smoke", changes)))
        run = start(str(tmp_path / "mine.toml"), folder, tmp_path, tmp_path / "artifacts")
        run.prepare_data(model)
        return run, activation_streams(run.study, model, [9])[9]

    return open_with


def test_a_stream_resumes_at_any_step_and_stores_nothing(opened):
    run, stream = opened(1600)
    stored = set(run.study.cache.folder.rglob("*"))
    batches = list(stream.batches())
    assert (
        [tuple(batch.shape) for batch in batches] == [(256, 64)] * 12 == [(256, 64)] * len(stream)
    )
    assert len({batch.sum().item() for batch in batches}) == 12
    for step in (1, 4, 7):
        assert all(a.equal(b) for a, b in zip(stream.batches(step), batches[step:], strict=True))
    assert set(run.study.cache.folder.rglob("*")) == stored


def test_streamed_text_holds_no_held_out_address(opened):
    run, _ = opened(1600)
    text = " ".join(pile_documents(run.study))
    assert "leaked@copy.example" not in text  # from the Pile's own copy of Enron
    assert all(person.email in text for person in run.data.people["fit"])
    for group in ("dev", "test", "never_trained"):
        assert not any(person.email in text for person in run.data.people[group])


def test_running_out_of_text_is_an_error(opened):
    _, stream = opened(1_000_000)
    with pytest.raises(InputError, match="ran out. Lower sae.streamed_tokens"):
        next(stream.batches(start=len(stream) - 1))
