"""A source is bound once for each job, and what the user should know is said once."""

import inspect
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest

import q7x2
from q7x2 import source as sources
from q7x2.cli import main
from q7x2.conversion.options import Options
from tests.support.adapters import write_adapter
from tests.support.encoders import add_pooling, write_encoder


@pytest.fixture
def noted(tiny_llama, tmp_path, monkeypatch):
    """A model, and in `adapter` an adapter. Binding the model draws a note, by a patch."""
    folder, bind = shutil.copytree(tiny_llama, tmp_path / "model"), sources.bind
    write_adapter(folder, folder / "adapter")
    monkeypatch.setattr(sources, "bind", lambda *given: replace(bind(*given), notes=["A note."]))
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "convert {} --quant Q8_0 --dry-run --rebalance --lora {}/adapter",
        "convert {} --size 12bpw --dry-run",
        "convert {} --quant F16 -o out.gguf --lora {}/adapter",
        "inspect {} --check",
        "dequantize {} --hf -o out",
        "generate {} -p a -n 1 --raw --lora {}/adapter",
    ],
)
def test_a_command_binds_its_source_once(flags, noted, tmp_path, monkeypatch, capsys):
    calls, bind = [], sources.bind
    monkeypatch.setattr(sources, "bind", lambda *given: calls.append(given) or bind(*given))
    monkeypatch.chdir(tmp_path)
    assert main([word.format(noted) for word in flags.split()]) == 0
    assert len(calls) == 1
    assert capsys.readouterr().err.count("A note.") == 1


def test_jobs_in_threads_each_warn_and_leave_the_filters_alone(noted):
    def dry_run(_):
        return q7x2.convert(noted, quant="Q8_0", dry_run=True, rebalance=True)

    dry_run(None)  # imports may add filters
    with pytest.warns(UserWarning, match="A note") as said, ThreadPoolExecutor(4) as pool:
        before, _, after = (
            list(warnings.filters),
            list(pool.map(dry_run, range(8))),
            warnings.filters,
        )
    assert after == before
    assert sum("A note" in str(each.message) for each in said) == 8


def test_an_adapters_tokenizer_and_stop_tokens_apply(tiny_llama, tmp_path):
    write_adapter(tiny_llama, peft := tmp_path / "peft")
    for file in tiny_llama.glob("tokenizer*"):
        shutil.copy(file, peft)
    (peft / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (peft / "generation_config.json").write_text(json.dumps({"eos_token_id": [77]}))
    (path,) = q7x2.convert(tiny_llama, tmp_path / "base.gguf", "F32").files
    as_gguf, tuned = sources.open_source(path), sources.open_source(tiny_llama, peft)
    ids = tuned.tokenizer.encode_chat([{"role": "user", "content": "a"}])
    assert tuned.tokenizer.decode(ids) == "Q: a"
    assert set(q7x2.load(tuned).stop_tokens) == {*as_gguf.stop_tokens, 77}
    assert 77 not in as_gguf.stop_tokens


def test_a_batch_and_the_command_give_an_embedder_the_same_imatrix(tmp_path, monkeypatch):
    add_pooling(write_encoder(tmp_path / "model", "bert"), "mean_tokens")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog. " * 4)
    jobs = "[[models]]\nsource = 'model'\nquants = ['Q8_0']\ntext = 'a.txt'\nctx = 32\n"
    (tmp_path / "jobs.toml").write_text(jobs)
    assert main(["batch", "jobs.toml"]) == 0
    assert main(["imatrix", "model", "-f", "a.txt", "--ctx", "32", "-o", "own.gguf"]) == 0
    assert (tmp_path / "model.imatrix.gguf").read_bytes() == (tmp_path / "own.gguf").read_bytes()


def test_converts_signature_has_the_defaults_of_its_options():
    parameters = inspect.signature(q7x2.convert).parameters
    assert parameters.keys() == {each.name for each in fields(Options)}
    assert all(parameters[each.name].default == each.default for each in fields(Options)[1:])
