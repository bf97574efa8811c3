import hashlib
from contextlib import suppress

import numpy as np
import pytest

import q7x2
from q7x2.io import resume as resuming
from q7x2.io.resume import SavedSteps
from tests.support.containers import change_in_place


def stopped_run(output, inputs):
    saved = SavedSteps(output, inputs)
    with suppress(KeyboardInterrupt), saved:
        saved.save_array("step", np.arange(3))
        raise KeyboardInterrupt
    return saved


def test_a_step_is_computed_once_for_equal_inputs(tmp_path):
    stopped_run(tmp_path / "out", ["a", 1])
    again = SavedSteps(tmp_path / "out", ["a", 1])
    with again:
        assert again.cached_array("step", lambda: pytest.fail("It ran.")).tolist() == [0, 1, 2]
        assert "Resuming from 1 steps" in again.progress()[0]


def test_a_run_with_other_inputs_neither_sees_nor_deletes_saved_steps(tmp_path):
    first, second = (
        stopped_run(tmp_path / "out", "a"),
        SavedSteps(tmp_path / "out", "b", is_dry=True),
    )
    with second:
        assert "other inputs" in second.progress()[0]
        assert second.cached_array("step", lambda: np.ones(1)).tolist() == [1]
    assert (first.has("step"), second.has("step")) == (True, False)


def test_finishing_deletes_only_steps(tmp_path):
    saved = stopped_run(tmp_path / "out", "a")
    (notes := saved.folder / "notes.txt").write_text("mine")
    with saved:
        assert saved.has("step")
    assert list(saved.folder.iterdir()) == [notes]


def test_a_second_run_is_refused_and_an_empty_folder_is_removed(tmp_path):
    first, second = SavedSteps(tmp_path / "out", "a"), SavedSteps(tmp_path / "out", "b")
    with first:
        for _ in range(2):  # a refusal must leave the lock in place
            with pytest.raises(q7x2.OutputError, match="Another run"), second:
                pass
    assert not list(tmp_path.iterdir())


def test_a_file_in_the_folders_place_is_kept(tmp_path):
    (path := tmp_path / "out.resume").write_text("mine")
    with pytest.raises(q7x2.OutputError, match="is a file"):
        stopped_run(tmp_path / "out", "a")
    assert path.read_text() == "mine"


def test_a_large_file_is_read_again_only_if_it_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "_ALWAYS_READ_BYTES", 0)
    (path := tmp_path / "weights").write_bytes(bytes(64))
    first = resuming.identify(path)
    assert first["sha256"] == hashlib.sha256(bytes(64)).hexdigest()
    assert resuming.identify(path, [first | {"sha256": "known"}])["sha256"] == "known"
    change_in_place(path)
    while path.stat().st_ctime_ns == first["changed"]:  # within one tick of the clock
        path.chmod(0o644)
    second = resuming.identify(path, [first])
    assert (second["size"], second["modified"]) == (first["size"], first["modified"])
    assert second["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
