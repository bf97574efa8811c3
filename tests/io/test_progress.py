import re
import sys
from itertools import count
from unittest.mock import Mock

import pytest

from q7x2.cli import main
from q7x2.io.progress import progress_bar, whole_job

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


@pytest.fixture(autouse=True)
def _ten_seconds_a_step(monkeypatch):
    monkeypatch.setattr("q7x2.io.progress.time", Mock(monotonic=count(step=10).__next__))


def test_a_log_gets_a_timestamped_line_now_and_then(capsys):
    with progress_bar("Reading", 8, "chunks", True) as bar:
        for _ in range(8):
            bar.update()
    assert re.sub(f"(?m)^{STAMP}", "TIME ", capsys.readouterr().err).split("\n") == [
        "TIME Reading: 12%, 1 of 8 chunks, 0:01:10 left",
        "TIME Reading: 50%, 4 of 8 chunks, 0:00:40 left",
        "TIME Reading: 88%, 7 of 8 chunks, 0:00:10 left",
        "TIME Reading: done in 0:01:30",
        "",
    ]


def test_a_job_shows_its_time_left_at_its_own_pace_without_skipped_stages(capsys):
    stages = {"Saved": 900, "Reading": 30, "Writing": 100}
    with whole_job(stages), progress_bar("Reading", 2, "chunks", True) as bar:
        bar.update()
    # An estimated 15 s took 20, and 115 are left: 115 * (20 + 60) / (15 + 60).
    assert "left, 0:02:03 for the whole job\n" in capsys.readouterr().err


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("Reading", 8, "chunks", True) as bar:
        assert type(bar).__name__ == "tqdm"


def test_quiet_silences_progress_but_not_warnings(tiny_llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "0")  # so that the test leaves it as it was
    command = ["convert", str(tiny_llama), "-o", str(tmp_path / "m.gguf"), "--quant", "Q6_K"]
    assert main([*command, "--quiet"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("q7x2: warning:")
    assert main([*command, "--overwrite"]) == 0
    assert re.search(f"{STAMP}Converting: ", capsys.readouterr().err)
