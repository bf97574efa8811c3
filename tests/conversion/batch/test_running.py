import hashlib
import json
import os
import subprocess
import sys
from itertools import count
from unittest.mock import Mock

import pytest

import q7x2
from q7x2.calibration.collection import Collector
from q7x2.conversion.batch import ledger
from q7x2.inference.load import open_streamed
from q7x2.io.text import json_bytes
from tests.support.calibration import interrupt_imatrix
from tests.support.containers import change_in_place, reference_gguf
from tests.support.conversion import formats_of, keys_of
from tests.support.tokenizer import CORPUS

JOBS = "output_dir = 'gguf'\n[[models]]\nsource = 'model'\nquants = ['F16', 'BF16']\n"
CALIBRATED = JOBS.replace("'F16', 'BF16'", "'Q4_0', 'Q4_1'") + "text = 'a.txt'\nctx = 32\n"


def manifest(folder):
    content = json.loads((folder / "jobs.manifest.json").read_text())
    assert content["format_version"] == 1
    return content["jobs"]


def test_a_failure_stops_no_other_job(run, tmp_path):
    absent = "[[models]]\nsource = 'absent.gguf'\nquants = 'F16'\n"
    assert run(JOBS.replace("[[models]]", absent + "[[models]]"), status=1) == "failed done done"
    failed, done, _ = manifest(tmp_path)
    assert (failed["status"], done["status"]) == ("failed", "complete")
    assert "absent.gguf does not exist" in failed["error"] in run.notes
    data = (path := tmp_path / "gguf/model-F16.gguf").read_bytes()
    sha256 = hashlib.sha256(data).hexdigest()
    assert done["files"] == [{"path": "gguf/model-F16.gguf", "size": len(data), "sha256": sha256}]
    assert done["formats"] == formats_of(path)


def test_a_rerun_redoes_only_what_changed(run, folder, tmp_path):
    first, second = tmp_path / "gguf/model-F16.gguf", tmp_path / "gguf/model-BF16.gguf"
    assert run(JOBS) == "done done"
    os.utime(first, (0, 0))
    assert run(JOBS) == "skipped skipped"
    first.unlink()
    assert run(JOBS) == "done skipped"
    second.write_bytes(data := bytes(second.stat().st_size))
    assert run(JOBS) == "skipped done"
    assert second.read_bytes() != data
    (folder / "chat_template.jinja").write_text("new")
    assert run(JOBS) == "done done"
    split = JOBS.replace("'F16'", "{ quant = 'F16', split_max_tensors = 11 }")
    assert (run(split), run(split)) == ("done skipped", "skipped skipped")
    assert len(list(first.parent.glob("model-F16*"))) == len(manifest(tmp_path)[0]["files"]) == 2


def test_a_file_of_someone_elses_needs_the_flag(run, tmp_path):
    (tmp_path / "gguf").mkdir()
    (path := tmp_path / "gguf/model-F16.gguf").write_bytes(b"theirs")
    assert (run(JOBS, status=1), run(JOBS, status=1)) == ("failed done", "failed skipped")
    assert path.read_bytes() == b"theirs"
    assert run(JOBS, "--overwrite") == "done skipped"
    assert [job["status"] for job in manifest(tmp_path)] == ["complete"] * 2


def stopping(monkeypatch, module, name, when=lambda *arguments: True):
    """Lets the first suitable call of a function run, and then interrupts."""
    function = getattr(module, name)

    def stop(*arguments):
        function(*arguments)
        if when(*arguments):
            monkeypatch.setattr(module, name, function)
            raise KeyboardInterrupt

    monkeypatch.setattr(module, name, stop)


@pytest.mark.parametrize("step", ["identify", "_write_record", "move_files"])
def test_after_a_stop_only_a_batchs_own_file_is_replaced(step, run, tmp_path, monkeypatch):
    path = tmp_path / "gguf/model-F16.gguf"
    stopping(monkeypatch, ledger, step)
    run(JOBS, status=130)
    left = path.read_bytes() if path.exists() else None
    path.write_bytes(b"theirs")
    assert run(JOBS, status=1) == "failed done"
    assert "is not what a batch wrote" in run.notes
    assert path.read_bytes() == b"theirs"
    path.write_bytes(left) if left else path.unlink()
    assert run(JOBS) == ("skipped skipped" if left else "done skipped")
    assert sorted(file.name for file in tmp_path.glob("gguf/**/*.gguf")) == [
        "model-BF16.gguf",
        "model-F16.gguf",
    ]


def test_a_stop_while_replacing_leaves_a_file_that_is_known(run, folder, monkeypatch):
    run(JOBS)
    (folder / "chat_template.jinja").write_text("new")
    stopping(monkeypatch, ledger, "_write_record")
    run(JOBS, status=130)
    assert run(JOBS) == "done done"
    assert "warning" not in run.notes


def test_a_file_that_arrives_during_the_work_is_kept(run, tmp_path, monkeypatch):
    path, identify = tmp_path / "gguf/model-F16.gguf", ledger.identify
    monkeypatch.setattr(ledger, "identify", lambda *a: path.write_text("theirs") and identify(*a))
    assert run(JOBS, status=1) == "failed done"
    assert path.read_text() == "theirs"


def test_a_damaged_output_is_set_aside_and_another_model_stays(run, tmp_path):
    run(JOBS)
    whole = (path := tmp_path / "gguf/model-F16.gguf").read_bytes()
    path.write_bytes(whole[:-100])
    assert run(JOBS) == "done skipped"
    (kept,) = path.parent.glob("*.changed")
    assert (path.read_bytes(), kept.read_bytes()) == (whole, whole[:-100])
    assert kept.name in run.notes
    other = reference_gguf(path).read_bytes()
    assert run(JOBS, status=1) == "failed skipped"
    assert path.read_bytes() == other


def test_a_source_counts_by_its_content(run, folder):
    run(JOBS)
    os.utime(folder / "model.safetensors", (0, 0))
    assert run(JOBS) == "skipped skipped"
    change_in_place(folder / "model.safetensors")
    assert run(JOBS) == "done done"


@pytest.mark.parametrize(
    "reader",
    [
        "source = 'gguf/model-F16.gguf'",
        "source = 'link.gguf'",
        "source = 'gguf'",
        "source = 'model'\nimatrix = 'gguf/model-F16.gguf'",
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_an_output_that_is_an_input_stops_all_work(reader, is_first, run, tmp_path):
    (tmp_path / "gguf").mkdir()
    data = reference_gguf(path := tmp_path / "gguf/model-F16.gguf").read_bytes()
    (tmp_path / "link.gguf").symlink_to(path)
    other = f"[[models]]\nname = 'other'\nquants = 'Q8_0'\n{reader}\n"
    text = JOBS.replace("[[models]]", other + "[[models]]") if is_first else JOBS + other
    assert run(text, "--overwrite", status=1) == ""
    assert "model-F16 would replace" in run.notes
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], data)


def test_a_job_may_read_what_an_earlier_one_wrote(run):
    chain = JOBS + "[[models]]\nsource = 'gguf/model-F16.gguf'\nquants = 'COPY'\n"
    assert (run(chain), run(chain, "--overwrite")) == ("done done done", "skipped skipped skipped")


def test_a_strangers_file_is_not_taken_for_the_manifest(run, tmp_path):
    (path := tmp_path / "jobs.manifest.json").write_text('{"mine": 1}')
    assert run(JOBS, status=1) == ""
    assert path.read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("text", "said"), [(CORPUS, "after 1 chunk"), (CORPUS[5:], "anew")], ids=[0, 1]
)
def test_a_stopped_imatrix_continues_on_the_same_text(
    text, said, run, folder, tmp_path, monkeypatch
):
    (sample := tmp_path / "a.txt").write_text(CORPUS)
    monkeypatch.setattr(
        "q7x2.calibration.imatrix_job.time", Mock(monotonic=count(step=100).__next__)
    )
    interrupt_imatrix(monkeypatch, after_chunks=1)
    monkeypatch.setattr("q7x2.calibration.imatrix_job.MOST_ROUND_CHUNKS", 1)
    run(CALIBRATED, status=130)
    sample.write_text(text)
    assert run(CALIBRATED) == "done done"
    assert said in run.notes
    chunks = q7x2.text_chunks(q7x2.load_tokenizer(folder), sample, 32)
    found = q7x2.Imatrix.load(tmp_path / "gguf/model.imatrix.gguf")
    model = open_streamed(folder)
    unstopped = Collector(model, chunks).run(round_size=len(chunks))
    for name, expected in unstopped.entries.items():
        assert found.entries[name].sums == pytest.approx(expected.sums, rel=1e-6)


def test_one_imatrix_serves_a_models_recipes(run, tmp_path, monkeypatch):
    calls, collect = [], Collector.run
    monkeypatch.setattr(Collector, "run", lambda *a, **k: calls.append(1) or collect(*a, **k))
    (tmp_path / "a.txt").write_text("short")
    assert run(CALIBRATED, status=1) == "failed failed"
    assert "one chunk needs 32" in run.notes
    (tmp_path / "a.txt").write_text(CORPUS)
    assert (run(CALIBRATED), run(CALIBRATED), len(calls)) == ("done done", "skipped skipped", 1)
    keys = keys_of(tmp_path / "gguf/model-Q4_1.gguf")
    assert [keys[f"quantize.imatrix.{key}"][1] for key in ("dataset", "entries_count")] == [
        "a.txt",
        14,
    ]
    (tmp_path / "a.txt").write_text(CORPUS[5:])
    assert (run(CALIBRATED), len(calls)) == ("done done", 2)

    given = CALIBRATED.replace("text = 'a.txt'", "imatrix = 'gguf/model.imatrix.gguf'")
    assert (run(given), run(given), len(calls)) == ("done done", "skipped skipped", 2)


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1, 2)])
def test_shards_cover_each_job_once(numbers, run, tmp_path):
    assert " ".join(run(JOBS, "--shard", f"{i}/3") for i in numbers).split() == ["done"] * 2
    assert [job["status"] for job in manifest(tmp_path)] == ["complete"] * 2
    with pytest.raises(SystemExit, match="2"):
        run(JOBS, "--shard", "4/3")


def test_shards_at_once_share_an_imatrix_and_a_manifest(run, tmp_path):
    (tmp_path / "a.txt").write_text(CORPUS)
    run(CALIBRATED, "--dry-run")
    assert not (tmp_path / "gguf").exists()
    script = (
        "import sys, q7x2.cli; from q7x2.calibration.collection import Collector\n"
        "collect = Collector.run\n"
        "Collector.run = lambda *a, **k: print('collecting') or collect(*a, **k)\n"
        "sys.exit(q7x2.cli.main())"
    )
    command = [sys.executable, "-c", script, "batch", tmp_path / "jobs.toml", "--shard"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    shards = [
        subprocess.Popen([*command, f"{i}/2"], stdout=subprocess.PIPE, env=environment, text=True)
        for i in (1, 2)
    ]
    assert sum(shard.communicate()[0].count("collecting") for shard in shards) == 1
    assert [shard.returncode for shard in shards] == [0, 0]
    assert [job["status"] for job in manifest(tmp_path)] == ["complete"] * 2
    assert run(CALIBRATED) == "skipped skipped"


def test_a_reruns_work_is_linear_in_its_jobs(run, tmp_path, monkeypatch):
    reference_gguf(tmp_path / "tiny.gguf")
    models = [f"[[models]]\nsource = 'tiny.gguf'\nname = 'm{i}'\n" for i in range(12)]

    def jobs(count):
        return "output_dir = 'gguf'\nquants = 'COPY'\n" + "".join(models[:count])

    run(jobs(12))
    spies = {"read_json": ledger, "listdir": os, "scandir": os}
    for name, module in spies.items():
        monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))
    counts = []
    for number in (4, 8, 12):
        assert run(jobs(number)).split() == ["skipped"] * number
        counts.append([getattr(module, name).call_count for name, module in spies.items()])
        for name, module in spies.items():
            getattr(module, name).reset_mock()
    (reads, *listings), (more, *_), (most, *same) = counts
    assert (most - more, same) == (more - reads, listings)


def test_a_manifest_that_is_slow_to_write_is_not_written_after_every_job(run, monkeypatch):
    monkeypatch.setattr("q7x2.conversion.batch.run.time", Mock(monotonic=count().__next__))
    monkeypatch.setattr("q7x2.conversion.batch.run.json_bytes", spy := Mock(wraps=json_bytes))
    jobs = "".join(f"[[models]]\nsource = 'absent{i}.gguf'\nquants = 'F16'\n" for i in range(20))
    assert run(jobs, status=1).split() == ["failed"] * 20
    assert spy.call_count == 4  # first, last, and after each ninth tick of the clock
    assert {job["status"] for job in spy.call_args[0][0]["jobs"]} == {"failed"}


def test_a_job_file_has_limits(run, monkeypatch):
    monkeypatch.setattr("q7x2.conversion.batch.jobs.MAX_JOBS", 1)
    assert (run(JOBS, status=1), "over 1 jobs" in run.notes) == ("", True)
    assert (run("#" * 5_000_000, status=1), "4,194,304 characters" in run.notes) == ("", True)
