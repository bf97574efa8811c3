import shutil

import pytest

from q7x2.cli import main


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def run(folder, tmp_path, capsys):
    """Runs a job file, and gives the statuses in the summary table."""

    def run(text, *flags, status=0):
        (tmp_path / "jobs.toml").write_text(text, encoding="utf-8")
        assert main(["batch", str(tmp_path / "jobs.toml"), *flags]) == status
        run.table, run.notes = capsys.readouterr()
        rows = run.table.partition("\nNeeds")[0].splitlines()[1:]
        return " ".join(row.split()[1] for row in rows)

    return run
