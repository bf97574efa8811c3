"""Job files that merge, relabel, check, score and write a card."""

import json
import shutil
import sys
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import q7x2
from q7x2.cli import main
from tests.support.adapters import write_adapter
from tests.support.calibration import PROSE
from tests.support.conversion import formats_of, keys_of, tensors_of
from tests.support.vision import write_vision_model

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
JOBS = "output_dir = 'gguf'\n[[models]]\nsource = 'model'\nquants = ['F16', 'BF16']\n"
RELEASE = """
output_dir = "gguf"
check = true
eval = "prose.txt"
eval_chunks = 2
card = true
[[models]]
source = "model"
lora = "adapter"
chat_template = "chat.jinja"
text = "prose.txt"
chunks = 2
ctx = 64
process_output = true
quants = ["F16", "Q4_0", { quant = "Q8_0", calibrate = "prose.txt" }]
"""
HOSTILE = "<img src=x> [a](http://b.c) | *d* `e` $f$ www.g.com\n# h"


def jobs_in(folder):
    return json.loads((folder / "jobs.manifest.json").read_text())["jobs"]


def forbid_work(monkeypatch):
    for name in ("convert.run", "batch.run.write_imatrix_of", "batch.release.score"):
        monkeypatch.setattr(f"q7x2.conversion.{name}", None)


@pytest.mark.slow
def test_a_release_and_its_rerun_after_a_template_edit(run, folder, tmp_path, monkeypatch, capsys):
    write_adapter(folder, tmp_path / "adapter")
    (text := tmp_path / "prose.txt").write_text(PROSE * 3, encoding="utf-8")
    (tmp_path / "chat.jinja").write_text(TURNS)
    assert run(RELEASE) == "done done done"
    files = [tmp_path / job["files"][0]["path"] for job in jobs_in(tmp_path)]
    imatrix = q7x2.Imatrix.load(tmp_path / "gguf/model.imatrix.gguf")

    (merged,) = q7x2.convert(
        folder, tmp_path / "merged.gguf", "F32", lora=tmp_path / "adapter"
    ).files
    chunks, reference = (
        q7x2.text_chunks(q7x2.load_tokenizer(folder), text, 64, 2),
        q7x2.load(merged),
    )
    for name, entry in q7x2.collect_imatrix(reference, chunks, process_output=True).entries.items():
        assert imatrix.entries[name].sums == pytest.approx(entry.sums, rel=1e-3)
    card = (tmp_path / "gguf/README.md").read_text(encoding="utf-8")
    for job, file in zip(jobs_in(tmp_path), files, strict=True):
        expected = q7x2.evaluate(q7x2.load(file), chunks, reference).kl_divergence
        assert job["evaluation"]["kl_divergence"] == pytest.approx(expected, rel=1e-2, abs=1e-6)
        (row,) = (line for line in card.splitlines() if f"({file.name})" in line and "|" in line)
        assert (f"| {expected:.4f} ±" in row, job["checked"]) == (True, True)
    assert "| calibrated |" in row
    assert (tmp_path / "gguf/README-kl.png").read_bytes().startswith(b"\x89PNG")

    before = list(map(tensors_of, files))
    (tmp_path / "chat.jinja").write_text(f"Edited {TURNS}")
    forbid_work(monkeypatch)
    assert run(RELEASE, "--dry-run") == "relabel relabel relabel"
    assert (run(RELEASE), run(RELEASE)) == ("done done done", "skipped skipped skipped")
    assert list(map(tensors_of, files)) == before
    assert keys_of(files[2])["tokenizer.chat_template"][1] == f"Edited {TURNS}"
    assert keys_of(files[2])["q7x2.quantize.texts"][1] == ["prose.txt"]
    write_adapter(folder, tmp_path / "adapter", lora_alpha=1)
    assert run(RELEASE, "--dry-run") == "run run run"


@pytest.mark.parametrize("kind", ["plain", "split", "with a tower"])
def test_new_metadata_gives_the_bytes_of_a_new_conversion(kind, run, folder, tmp_path, monkeypatch):
    jobs = JOBS.replace(", 'BF16'", "") + {"split": "split_max_tensors = 11\n"}.get(kind, "")
    if kind == "with a tower":
        shutil.rmtree(folder)
        write_vision_model(folder, "smolvlm")
        jobs += "mmproj = true\n"
    assert run(jobs + "override_kv = ['my.old=int:1']") == "done"
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"chat_template": TURNS}))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    jobs += "override_kv = { general.name = 'New', 'llama.context_length' = 99 }"
    with monkeypatch.context() as patch:
        forbid_work(patch)
        assert run(jobs) == "done"
    assert "new metadata only" in run.notes
    relabelled = jobs_in(tmp_path)[0]
    shutil.rmtree(tmp_path / "gguf")
    assert run(jobs) == "done"
    assert jobs_in(tmp_path)[0] | {"seconds": 0} == relabelled | {"seconds": 0}


def test_a_dry_run_shows_sizes_and_which_jobs_would_run(run, tmp_path):
    absent = "[[models]]\nsource = 'absent.gguf'\nquants = 'F16'\n"
    assert run(JOBS + absent, "--dry-run") == "run run unknown"
    assert ("Needs 0.4" in run.table, (tmp_path / "gguf").exists()) == (True, False)
    forecast = [row.split()[2:4] for row in run.table.splitlines()[1:3]]
    run(JOBS)
    assert [row.split()[2:4] for row in run.table.splitlines()[1:3]] == forecast
    (tmp_path / "gguf/model-BF16.gguf").unlink()
    assert run(JOBS, "--dry-run") == "skip run"
    assert run(JOBS + "override_kv = 'general.name=int:1'", "--dry-run", status=1) == "fail fail"
    assert "general.name has the type str" in run.notes


def test_too_little_disk_for_all_jobs_stops_the_first(run, folder, tmp_path, monkeypatch):
    size = q7x2.convert(folder, quant="F16", dry_run=True).size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Mock(free=size * 3 // 2))
    assert run(JOBS, status=1) == ""
    assert ("disk space" in run.notes, (tmp_path / "gguf").exists()) == (True, False)


def test_an_unsupported_model_on_the_hub_is_not_fetched(run, folder, hub):
    shutil.copytree(folder, hub.remote, dirs_exist_ok=True)
    (hub.remote / "config.json").write_text('{"model_type": "novel"}')
    assert run(JOBS.replace("'model'", "'owner/name'"), status=1) == "failed failed"
    assert ("'novel'" in run.notes, "model.safetensors" in hub.fetched) == (True, False)


def test_a_hub_job_from_before_cards_were_fetched_is_still_done(run, folder, hub):
    shutil.copytree(folder, hub.remote, dirs_exist_ok=True)
    assert run(jobs := JOBS.replace("'model'", "'owner/name'")) == "done done"
    (hub.remote / "README.md").write_text("---\nlicense: mit\n---\n")
    assert (run(jobs, "--dry-run"), run(jobs)) == ("skip skip", "skipped skipped")


def test_a_file_that_fails_its_check_stays_and_can_be_mended(run, folder, tmp_path, monkeypatch):
    (folder / "chat_template.jinja").write_text("{% if %}")
    jobs = f"check = true\ncard = true\n{JOBS}"
    assert run(jobs, status=1) == run(jobs, status=1) == "failed failed"
    assert "fails its check" in jobs_in(tmp_path)[0]["error"]
    assert not (tmp_path / "gguf/README.md").exists()
    (folder / "chat_template.jinja").write_text(TURNS)
    forbid_work(monkeypatch)
    assert run(jobs) == "done done"
    assert "Every file passed" in (tmp_path / "gguf/README.md").read_text(encoding="utf-8")
    (folder / "chat_template.jinja").write_text("{% if %}")
    monkeypatch.setattr("q7x2.reports.describe.scan", None)  # the values have passed
    assert run(jobs, status=1) == "failed failed"
    assert "not valid Jinja" in run.notes


def test_a_plan_is_a_recipe(run, folder, tmp_path):
    jobs = JOBS.replace("'F16', 'BF16'", "{ plan = 'mine.json' }")
    for recipe in ("F16", "BF16"):
        q7x2.convert(
            folder, quant=recipe, save_plan=tmp_path / "mine.json", dry_run=True, overwrite=True
        )
        assert (run(jobs), run(jobs)) == ("done", "skipped")
        assert formats_of(tmp_path / "gguf/model-mine.gguf")["output.weight"] == recipe


def test_a_card_has_the_hubs_front_matter_and_keeps_names_as_text(run, folder, hub, tmp_path):
    shutil.copytree(folder, hub.remote, dirs_exist_ok=True)
    front = {"license": "mit", "tags": ["tiny", "onnx", HOSTILE], "language": ["no"]}
    front["pipeline_tag"] = "summarization"
    (hub.remote / "README.md").write_text(f"---\n{json.dumps(front)}\n---\n")
    assert run("card = true\n" + JOBS.replace("'model'", "'owner/name'")) == "done done"
    assert ModelCard.load(tmp_path / "gguf/README.md").data.to_dict() == {
        "license": "mit",
        "language": ["no"],
        "base_model": "owner/name",
        "base_model_relation": "quantized",
        "library_name": "gguf",
        "pipeline_tag": "summarization",
        "tags": ["gguf", "tiny"],
    }

    (folder / "README.md").write_text("---\npipeline_tag: conversational\n---\n")  # now invalid
    named = f"name = '[a](b)_c_'\noverride_kv = {{ general.name = {json.dumps(HOSTILE)} }}"
    assert run(f"card = 'local.md'\n{JOBS}{named}") == "done done"
    links, tags, words, page = [], set(), [], HTMLParser()
    page.handle_starttag = lambda tag, fields: (tags.add(tag), links.extend(fields * (tag == "a")))
    page.handle_data = words.append
    card = ModelCard.load(tmp_path / "gguf/local.md")
    assert card.data.pipeline_tag == "text-generation"
    page.feed(MarkdownIt("commonmark").enable("table").render(card.text))
    assert tags - {"table", "thead", "tbody", "tr", "th", "td"} == {
        "h1",
        "h2",
        "p",
        "a",
        "pre",
        "code",
    }
    assert {"[a](b)_c_ in GGUF", "[a](b)_c_-F16.gguf"} <= set(words)
    assert HOSTILE.replace("\n", r"\n") in "".join(words)
    assert [link.rpartition("-")[0] for _, link in links] == ["%5Ba%5D%28b%29_c_"] * 3


def test_what_a_release_lacks_shows_before_any_work(run, tmp_path, monkeypatch):
    jobs = f"card = true\neval = 'prose.txt'\n{JOBS}"
    assert (run(jobs, status=1), "prose.txt does not exist" in run.notes) == ("", True)
    (tmp_path / "prose.txt").touch()
    for module in ("q7x2.conversion.batch.plotting", "q7x2.io.figures"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert (run(jobs, status=1), "q7x2[plot]" in run.notes) == ("", True)


def test_a_card_that_was_edited_is_never_replaced_unasked(run, tmp_path):
    jobs, card = f"card = true\n{JOBS}", tmp_path / "gguf/README.md"
    assert run(jobs, "--shard", "1/2") == "done"
    assert not card.exists()
    assert run(jobs, "--shard", "2/2") == "done"
    card.write_text(edited := card.read_text(encoding="utf-8") + "My notes", encoding="utf-8")
    assert run(jobs, status=1) == ""
    assert ("--overwrite" in run.notes, card.read_text(encoding="utf-8")) == (True, edited)
    assert run(jobs, "--overwrite") == "skipped skipped"
    assert "My notes" not in card.read_text(encoding="utf-8")


def test_eval_takes_several_files_and_runs_the_reference_once(folder, tmp_path, capsys):
    (text := tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    files = [
        q7x2.convert(folder, tmp_path / f"{name}.gguf", name).files[0] for name in ("F16", "BF16")
    ]
    flags = ["-f", str(text), "--ctx", "64", "--chunks", "2", "--reference", str(folder)]

    def evaluated(*sources):
        assert main(["eval", *map(str, sources), *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    both = evaluated(*files)
    for each, alone in zip(both, map(evaluated, files), strict=True):
        assert {key: each[key] for key in alone} == pytest.approx(alone)
    assert [(each["source"], each["size"]) for each in both] == [
        (str(f), f.stat().st_size) for f in files
    ]
    assert both[0]["kl_divergence"] < both[1]["kl_divergence"]
    assert main(["eval", *map(str, files), *flags]) == 0
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()[-2:]] == list(
        map(str, files)
    )


def test_a_card_that_was_edited_to_the_same_length_stays(run, tmp_path):
    run(jobs := f"card = true\n{JOBS}")
    edited = (card := tmp_path / "gguf/README.md").read_bytes().replace(b"Files", b"Fyles")
    card.write_bytes(edited)
    assert (run(jobs, status=1), card.read_bytes()) == ("", edited)
    assert "--overwrite" in run.notes


def test_an_mmproj_may_be_turned_off_and_on(run, folder, tmp_path):
    shutil.rmtree(folder)
    write_vision_model(folder, "smolvlm")
    jobs, tower = JOBS.replace(", 'BF16'", ""), tmp_path / "gguf/mmproj-model-F16.gguf"
    for more in ("mmproj = true", "", "seed = 1", "mmproj = true", ""):
        assert run(jobs + more) == "done"
    tower.write_text("theirs")
    assert (run(jobs + "mmproj = true", status=1), tower.read_text()) == ("failed", "theirs")


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
def test_a_renamed_project_skips_its_jobs(is_older, folder, tmp_path, monkeypatch, capsys):
    folder = folder.rename((project := tmp_path / "old").mkdir() or project / "model")
    write_adapter(folder, project / "adapter")
    (project / "prose.txt").write_text(PROSE * 3, encoding="utf-8")
    (project / "chat.jinja").write_text(TURNS)
    q7x2.convert(folder, quant="F16", save_plan=project / "mine.json", dry_run=True)
    (project / "jobs.toml").write_text(RELEASE.replace('"F16"', '{ plan = "mine.json" }'))

    def statuses(*flags):
        assert main(["batch", str(project / "jobs.toml"), *flags]) == 0
        rows = capsys.readouterr().out.splitlines()[1:4]
        return {row.split()[1] for row in rows}

    with monkeypatch.context() as patch:
        if is_older:  # the first two releases kept whole paths in their fingerprints
            patch.setattr("q7x2.conversion.batch.inputs._name", str)
        assert statuses() == {"done"}
    forbid_work(monkeypatch)
    (project / "chat.jinja").write_text(f"Edited {TURNS}")
    assert statuses("--dry-run") == {"relabel"}
    (project / "chat.jinja").write_text(TURNS)
    assert (statuses("--dry-run"), statuses()) == ({"skip"}, {"skipped"})
    before, project = jobs_in(project), project.rename(tmp_path / "new")
    assert (statuses("--dry-run"), statuses()) == ({"skip"}, {"skipped"})
    assert jobs_in(project) == before
