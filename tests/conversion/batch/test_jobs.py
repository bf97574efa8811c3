import os
import subprocess
import sys
from pathlib import Path

import pytest

import q7x2
from q7x2.conversion.batch.jobs import ImatrixJob, Job, read_jobs
from q7x2.conversion.batch.kept import kept_folder
from q7x2.errors import SourceError
from q7x2.io.hub import HubId

MODEL = '[[models]]\nsource = "a-BF16.gguf"\n'
ONE = MODEL + 'quants = ["Q4_K_M"]\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "jobs.toml").write_bytes(text.encode(encoding))
        return read_jobs(tmp_path / "jobs.toml")

    return read


def test_settings_are_inherited_and_paths_follow_the_file(read, tmp_path):
    (tmp_path / "models").mkdir()
    jobs = read("""
        output_dir = "out"
        quants = "Q8_0"
        text = "notes.txt"
        pure = true
        [[models]]
        source = "models/tiny"
        quants = ["BF16", { quant = "Q4_K", label = "mixed", pure = false }]
        [[models]]
        source = "owner/repo:F16"
        imatrix = "given.dat"
        split_max_size = "4G"
    """)
    out, tiny = tmp_path / "out", str(tmp_path / "models/tiny")
    collected = ImatrixJob(out / "tiny.imatrix.gguf", (tmp_path / "notes.txt",), None, 512)
    split = {"pure": True, "split_max_size": 4 * 10**9}
    assert jobs == [
        Job(tiny, out / "tiny-BF16.gguf", "BF16", None, {"pure": True}),
        Job(tiny, out / "tiny-mixed.gguf", "Q4_K_M", collected, {"pure": False}),
        Job("hf://owner/repo:F16", out / "repo-Q8_0.gguf", "Q8_0", tmp_path / "given.dat", split),
    ]


def test_sizes_and_calibration_replace_the_imatrix(read, tmp_path):
    jobs = read(f"""{MODEL}
        text = "notes.txt"
        chunks = 8
        calibrate = "self"
        quants = ["F16", {{ size = "4.5 bpw" }}, {{ quant = "Q4_0", calibrate = "mine.txt" }}]
    """)
    assert [(job.name, job.quant, job.imatrix) for job in jobs] == [
        ("a-F16", "F16", None),
        ("a-4.5bpw", None, None),
        ("a-Q4_0", "Q4_0", None),
    ]
    assert [job.options for job in jobs] == [
        {},
        {"size": "4.5bpw", "calibrate": ["self"], "chunks": 8},
        {"calibrate": [str(tmp_path / "mine.txt")], "chunks": 8},
    ]


def test_chunks_count_the_calibration_that_a_size_implies(read):
    jobs = MODEL + "chunks = 8\nquants = [{ size = '9MB' }, { size = '8MB', calibrate = 'self' }]\n"
    implied, stated = read(jobs)
    assert implied.options == {"size": "9MB", "chunks": 8}
    assert kept_folder(implied) == kept_folder(stated)
    for imatrix in ("text = 'notes.txt'", "imatrix = 'given.gguf'"):
        assert read(jobs + imatrix)[0].options == {"size": "9MB"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_people_save_it(read, encoding):
    typed = "[[Models]] \r\nSOURCE = ' sub\\a.gguf '\r\nQuants = 'q4_k_m '\r\noutput-dir = '.'\r\n"
    assert read(typed, encoding) == read(ONE.replace("a-BF16", "sub/a"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no jobs"),
        ("models = [1]", r"Expected a \[\[models\]\] table"),
        ("[[model]]", "Did you mean 'models'"),
        ('source = "a"', r"belongs under \[\[models\]\]"),
        (ONE + "imatrx = 'a'", "model 1: Unknown key 'imatrx'. Did you mean 'imatrix'"),
        (MODEL + "quants = [{ quant = 'Q8_0', lable = 'a' }]", "Did you mean 'label'"),
        (MODEL, "'quants' is missing"),
        (MODEL + "quants = ['Q4KM']", "Did you mean Q4_K_M"),
        (ONE + "output_type = 'Q80'", "Did you mean Q8_0"),
        (ONE + "tensor_types = { '(' = 'Q8_0' }", "not a valid regex"),
        (MODEL + "quants = [{ size = 'big' }]", "not a size"),
        (MODEL + "quants = [{ size = 9, quant = 'F16' }]", "not both"),
        (ONE + "pure = 'false'", "true or false"),
        (ONE + "chunks = 0", "at least 1"),
        (ONE + "name = '../a'", "part of a file's name"),
        (ONE + "QUANTS = 'Q8_0'", "given twice"),
        (ONE + "imatrix = 'a'\ntext = 'b'", "not both"),
        (ONE + ONE, r"Two jobs would write a-Q4_K_M\.gguf"),
        (ONE + "upload = true", "Unknown key 'upload'. The keys here"),
        (MODEL + "quants = ['smallest']", "'smallest'. Choose from"),
        (MODEL + "quants = [{ plan = 'a.json', quant = 'F16' }]", "a quant or a plan"),
        (ONE + "override_kv = 'general.name=Tiny'", "not KEY=TYPE:VALUE"),
        (ONE + "eval_chunks = 4", "eval, which is missing"),
        (ONE + "card = 'card.txt'", r"ends in \.md"),
        ("card = true\n" + ONE + ONE.replace("a-", "b-"), "Two models would write the card"),
        (ONE + 'output_dir = "C:\\Users"', "line 4.*single quotes"),
        (ONE + 'output_dir = "out\\tiny"', "single quotes"),
    ],
)
def test_mistakes_are_named(read, text, cause):
    with pytest.raises(q7x2.Error, match=rf"jobs\.toml.*{cause}"):
        read(text)


def test_pasted_spaces_quoted_numbers_and_any_script(read):
    (job,) = read(ONE + "name =\xa0'e\u0308\xa0模'\nsplit_max_tensors = '8'")
    assert (job.name, job.options) == ("e\u0308\xa0模-Q4_K_M", {"split_max_tensors": 8})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("comment", ["", "这是模型的用途" * 600, "😀x\n#" * 30_000], ids=range(3))
def test_utf16_needs_a_byte_order_mark(read, encoding, comment):
    assert read(f"\ufeff#{comment}\n{ONE}", encoding) == read(ONE)
    with pytest.raises(SourceError, match="byte order mark"):
        read(f"#{comment}\n{ONE}", encoding)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names do not follow the locale")
def test_a_name_that_the_locale_cannot_spell(tmp_path):
    (path := tmp_path / "jobs.toml").write_text(ONE + "name = 'é'", encoding="utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "q7x2", "batch", path]
    done = subprocess.run(command, env=os.environ | ascii_locale, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "PYTHONUTF8=1" in done.stderr


def test_the_example():
    jobs = read_jobs(Path(__file__).parents[3] / "examples" / "jobs.toml")
    assert [job.quant for job in jobs] == ["BF16", "Q4_K_M", "Q4_0", "Q8_0", "Q4_K_M"]
    assert all(path.is_file() for path in jobs[1].imatrix.text)


def test_the_example_of_a_release():
    jobs = read_jobs(Path(__file__).parents[3] / "examples/release/jobs.toml")
    assert ["calibrate" in job.options for job in jobs] == [False] * 4 + [True]
    files = [*jobs[0].imatrix.text, *jobs[0].release.texts, Path(jobs[0].options["chat_template"])]
    assert all(path.is_file() for path in files)


def test_overrides_add_up_and_flags_reach_the_imatrix(read):
    first, second = read(f"""
        override_kv = ["general.name=str:A", "a.b=int:1"]
        parse_special = true
        {MODEL}
        text = "notes.txt"
        override_kv = {{ general.name = "B" }}
        quants = ["Q8_0", {{ quant = "F16", override_kv = "a.b=float:2" }}]
    """)
    assert first.options["override_kv"] == {"general.name": "B", "a.b": 1}
    assert second.options["override_kv"] == {"general.name": "B", "a.b": 2.0}
    assert first.imatrix.flags == ("parse_special",)


@pytest.mark.parametrize("source", ["owner/repo@v2", "hf.co/owner/repo@refs/pr/1:F16"])
def test_a_revision_is_kept_but_is_no_part_of_the_name(read, source):
    (job,) = read(f"[[models]]\nsource = '{source}'\nquants = 'Q8_0'")
    assert (job.name, HubId.parse(job.source)) == ("repo-Q8_0", HubId.parse(source))
