"""No command destroys an input, mixes two versions of one, or publishes a local path."""

import json
import shutil
from pathlib import Path

import pytest

import q7x2
from q7x2.cli import main
from q7x2.conversion.write import plan_files, write_files
from q7x2.io.container import StoredTensor
from tests.support.adapters import write_adapter
from tests.support.containers import change_in_place
from tests.support.conversion import keys_of
from tests.support.tokenizer import CORPUS

JOBS = "output_dir = '{}'\ncard = true\n[[models]]\nsource = 'm'\nlora = 'a'\nquants = 'F16'\n"


@pytest.fixture
def project(tiny_llama, tmp_path, monkeypatch):
    """The working folder, with a model `m`, its adapter `a`, and a text."""
    (project := tmp_path / "alice smith").mkdir()
    monkeypatch.chdir(project)
    write_adapter(shutil.copytree(tiny_llama, project / "m"), project / "a")
    Path("m/original").mkdir()
    for name in ("m/README.md", "a/README.md", "m/LICENSE", "a/optimizer.bin", "m/original/x.bin"):
        Path(name).write_text("Mine")
    Path("t.txt").write_text(CORPUS)
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dequantize m -o m/config.json", "is an input"),
        ("dequantize m/model.safetensors -o m/LICENSE", "is an input"),
        ("dequantize m --hf -o m/original", "holds an input"),
        ("convert m --quant F16 -o m/original/x.bin", "is an input"),
        ("convert m --quant F16 --lora a -o a/optimizer.bin", "is an input"),
        ("convert m --quant F16 --dry-run --save-plan m/LICENSE", "is an input"),
        ("convert a -o m/LICENSE", "is an input"),
        ("imatrix m --lora a -f t.txt -o a/optimizer.bin", "is an input"),
        ("batch m.toml", "README.md is an input"),
        ("batch a.toml", "README.md is an input"),
        ("convert m --quant F16 -o x.gguf --save-plan X.gguf", "two outputs"),
        (
            "convert m --quant F16 -o x.gguf --split-max-tensors 11 "
            "--save-plan x-00002-of-00002.gguf",
            "two outputs",
        ),
        ("convert m --quant F16 -o x.safetensors", "q7x2 dequantize"),
        ("convert m --quant F16 -o x.safetensors --split-max-tensors 11", "q7x2 dequantize"),
        ("convert m --quant F16 -o new/", "names a folder"),
        ("dequantize m -o x.gguf", "q7x2 convert"),
        ("imatrix m -f t.txt -o x.npz", "End the name in .gguf"),
    ],
)
def test_an_output_is_kept_off_inputs_and_other_outputs(command, message, project, capsys):
    for name in "ma":
        Path(f"{name}.toml").write_text(JOBS.format(name))
    before = contents(project)
    assert main([*command.split(), "--overwrite"]) == 1
    assert message in capsys.readouterr().err
    assert contents(project) == before


def test_a_batch_may_replace_its_own_card_in_the_sources_folder(project):
    Path("m/README.md").unlink()
    for more in ("", "override_kv = { general.name = 'New' }"):
        Path("jobs.toml").write_text(JOBS.format("m") + more)
        assert main(["batch", "jobs.toml"]) == 0
    assert "These files hold New" in Path("m/README.md").read_text(encoding="utf-8")


def after_reading(monkeypatch, name, action):
    read = StoredTensor.read

    def reading(tensor):
        values = read(tensor)
        if tensor.name == name:
            action()
        return values

    monkeypatch.setattr(StoredTensor, "read", reading)


@pytest.mark.parametrize("job", ["convert", "dequantize", "folder", "imatrix", "save"])
def test_a_source_that_is_rewritten_in_place_gives_no_output(job, project, monkeypatch, capsys):
    model, read, names = q7x2.load("m") if job == "save" else None, StoredTensor.read, []
    command = {
        "convert": "convert m --quant F16",
        "dequantize": "dequantize m",
        "folder": "dequantize m --hf",
        "imatrix": "imatrix m -f t.txt --ctx 32 --chunks 1",
    }.get(job)

    def run(path):
        if command is not None:
            return main([*command.split(), "-o", path]) and capsys.readouterr().err
        try:
            return q7x2.save(model, path, source="m") and 0
        except q7x2.SourceError as error:
            return str(error)

    def reading(tensor):
        values = read(tensor)
        names.append(tensor.name)
        if len(names) == moment:
            change_in_place(tensor.path)
        return values

    monkeypatch.setattr(StoredTensor, "read", reading)
    moment = None
    assert run("whole") == 0
    for moment in (1, len(names)):  # noqa: B007 (at the first read, and at the last)
        names.clear()
        assert "model.safetensors changed after it was opened" in run("mixed")
        assert not Path("mixed").exists()
        change_in_place(Path("m/model.safetensors"))  # back


@pytest.mark.parametrize("change", ["replace", "chmod"])
def test_a_source_that_is_replaced_or_protected_meanwhile_converts(change, project, monkeypatch):
    expected = q7x2.convert("m", "expected.gguf", "F16").files[0].read_bytes()
    change_in_place(shutil.copy(weights := Path("m/model.safetensors"), new := Path("new")))
    action = {"replace": lambda: new.replace(weights), "chmod": lambda: weights.chmod(0o400)}
    after_reading(monkeypatch, "model.embed_tokens.weight", action[change])
    assert q7x2.convert("m", "found.gguf", "F16").files[0].read_bytes() == expected


@pytest.mark.parametrize(
    "base", ["/home/alice/base", "C:\\Users\\alice\\base", "~/alice", "./alice", "alice/runs/base"]
)
def test_a_cards_local_paths_stay_out_of_gguf_keys(base, project):
    tags = [f"base_model:adapter:{base}", "lora", "dataset:/alice/a", "base_model:adapter:o/n"]
    front = {"base_model": base, "tags": tags, "license_link": "https://a.org/b"}
    for name in "ma":
        Path(name, "README.md").write_text(f"---\n{json.dumps(front)}\n---\n")
        keys = keys_of(path := q7x2.convert(name, f"{name}.gguf", "F16").files[0])
        assert keys["general.tags"][1] == ["lora", "base_model:adapter:o/n"]
        assert keys["general.license.link"][1] == "https://a.org/b"
        assert b"alice" not in path.read_bytes()


@pytest.mark.slow
def test_no_local_path_is_in_anything_that_is_published(project, tmp_path):
    (elsewhere := tmp_path / "alice's data").mkdir()
    text = shutil.copy("t.txt", elsewhere)
    config = json.loads((path := Path("m/tokenizer_config.json")).read_text())
    path.write_text(json.dumps(config | {"name_or_path": str(project / "m")}))
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    (out := project / "out").mkdir()
    model, tokenizer = q7x2.load(project / "m"), q7x2.load_tokenizer("m")
    imatrix = q7x2.collect_imatrix(model, q7x2.text_chunks(tokenizer, text, 32, 1), datasets=text)
    imatrix.save(shutil.copy(text, elsewhere / "i.gguf"))
    imatrix.save(out / "i.gguf")
    q7x2.convert(project / "m", out / "x.gguf", "F16", imatrix, save_plan=out / "plan.json")
    q7x2.dump(model, [1, 2], out / "dump", steps=0, quiet=True)
    assert main(["dequantize", str(project / "m"), "--hf", "-o", str(out / "hf")]) == 0
    # Other tools leave paths in a GGUF. Only a copy keeps them, and its card does not.
    paths = {"general.name": str(project / "m"), "quantize.imatrix.dataset": text}
    paths["general.tags"] = ["base_model:adapter:/alice/m", "lora"]
    with q7x2.open_checkpoint(out / "x.gguf") as file:
        keys = file.container.typed_metadata | paths
        write_files(plan_files("tagged.gguf", keys, file.tensors), file.tensors)
    q7x2.save(model, out / "saved.gguf", source="tagged.gguf")
    jobs = f"""
        output_dir = 'out'
        [[models]]
        source = '{project}/m'
        lora = 'a'
        chat_template = 'chat.jinja'
        imatrix = "{elsewhere}/i.gguf"
        quants = ['F16', {{ plan = 'out/plan.json' }}, {{ plan = "{elsewhere}/absent.json" }}]
        [[models]]
        source = 'tagged.gguf'
        card = true
        quants = ['COPY', 'F16']
    """
    Path("jobs.toml").write_text(jobs)
    assert main(["batch", "jobs.toml"]) == 1
    files = contents(out) | {"manifest": (manifest := Path("jobs.manifest.json").read_bytes())}
    assert out / "README.md" in files
    leaks = [path for path, data in files.items() if b"alice" in data or b"pytest" in data]
    assert leaks == [out / "tagged-COPY.gguf"]
    _, planned, failed, *_ = json.loads(manifest)["jobs"]
    assert (planned["source"], planned["imatrix"]) == ("m", "i.gguf")
    assert planned["options"] == {
        "lora": "a",
        "chat_template": "chat.jinja",
        "plan": "out/plan.json",
    }
    assert keys_of(out / "tagged-F16.gguf")["general.tags"][1] == ["lora"]
    assert failed["error"].startswith("absent.json does not exist")
