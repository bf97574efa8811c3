"""The manual's links and samples, and the notebooks."""

import json
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import nbclient
import nbformat
import numpy as np
import pytest
from safetensors.numpy import save_file

import q7x2
from q7x2.cli import _parser, main
from q7x2.models.mixers import MIXERS
from tests.support.calibration import PROSE
from tests.support.tiny import write_tiny_model
from tests.support.vision import noise, write_vision_model

ROOT = Path(__file__).parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def samples(page, language="python"):
    return "".join(re.findall(f"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8")))


def run_samples(page, monkeypatch):
    """Run a page's Python as one module, which is registered because dataclasses look it up."""
    module = ModuleType("samples")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(samples(page), page.name, "exec"), vars(module))
    return module


def commands(page):
    """The arguments of each `q7x2` command on a page."""
    for line in samples(page, "sh").replace("\\\n", " ").splitlines():
        if command := re.match(r"(?:\.venv/bin/)?q7x2 (.*)", line):
            yield shlex.split(re.sub(r"\$[A-Z_]+", "1", command[1]), comments=True)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


WITH_SAMPLES = list(filter(samples, PAGES))


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
    assert set(PAGES[1:]) <= {link.resolve() for link in links}


def test_the_tests_and_examples_that_pages_name_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    paths = re.findall(r"[` ]((?:tests|examples)/[\w./-]+)", text)
    assert sorted({path for path in paths if not (ROOT / path).exists()}) == []


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("page", WITH_SAMPLES, ids=name_of)
def test_a_pages_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("wiki.train.txt", "wiki.test.txt"):
        Path(name).write_text(PROSE * 8, encoding="utf-8")
    if "path/to/gptq-model" in samples(page):
        write_gptq_module(Path("path/to/gptq-model"), "model.layers.0.mlp.up_proj")
    if SMOLVLM in samples(page):  # a folder of that name is taken before the Hub
        write_vision_model(Path(SMOLVLM), "smolvlm")
        noise(75, 50).save("cat.jpg")
    run_samples(page, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_commands_parse(page):
    for arguments in commands(page):
        assert _parser().parse_args(arguments).run


def test_the_reference_lists_every_public_name_once():
    pages = ROOT.glob("docs/reference/python/*.md")
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    public = {*q7x2.__all__, "quants.decode"} - {"quants"}
    assert sorted(re.findall(r"(?m)^::: q7x2\.(\S+)", text)) == sorted(public)


@pytest.mark.slow
def test_the_tutorials_commands_run_on_a_tiny_model(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("sample.txt").write_text(PROSE * 8, encoding="utf-8")
    for arguments in commands(ROOT / "docs/tutorial.md"):
        tiny = [
            str(tiny_llama) if each.startswith("HuggingFaceTB/") else each for each in arguments
        ]
        assert main(tiny) == 0
    assert "same top token" in capsys.readouterr().out


def test_the_example_of_a_mixer_continues_from_its_cache(monkeypatch):
    example = run_samples(ROOT / "docs/internals/adding-a-mixer.md", monkeypatch)
    monkeypatch.setitem(MIXERS, example.RunningSum, example.RunningSumMixer)
    random = np.random.default_rng(0)
    names = ["sum_in", "sum_out", "ffn_gate", "ffn_up", "ffn_down"]
    arrays = {f"{name}.weight": random.standard_normal((32, 32), np.float32) / 8 for name in names}
    arrays |= dict.fromkeys(["attn_norm.weight", "ffn_norm.weight"], np.ones(32, np.float32))
    spec = q7x2.LayerSpec(32, example.RunningSum(32), q7x2.Dense(32))
    layer, x = q7x2.Layer.from_arrays(spec, arrays), random.standard_normal((1, 6, 32), np.float32)

    whole, _ = q7x2.run_layer(layer, x)
    _, cache = q7x2.run_layer(layer, x, q7x2.init_cache(layer), lengths=np.array([4]))
    rest, _ = q7x2.run_layer(layer, x[:, 4:], cache)
    np.testing.assert_allclose(rest, whole[:, 4:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    source = write_tiny_model(tmp_path, "llama", intermediate_size=256)
    if SMOLVLM in path.read_text(encoding="utf-8"):
        source = write_vision_model(tmp_path / "vision", "smolvlm")
    monkeypatch.setenv("SOURCE", str(source))
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path)
    assert any("image/png" in output.get("data", ()) for output in notebook.cells[-1].outputs)


def write_gptq_module(folder, name):
    folder.mkdir(parents=True)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    parts = {
        "qweight": np.ones((4, 8), np.int32),
        "qzeros": np.ones((1, 1), np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    save_file({f"{name}.{key}": part for key, part in parts.items()}, folder / "model.safetensors")
