import json
import runpy
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import q7x2
from q7x2.cli import COMMANDS, main
from q7x2.quants.fast import cpu_arithmetic
from tests.conftest import SMOL

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def tiny_gguf(tiny_routed, tmp_path_factory):
    path = tmp_path_factory.mktemp("commands") / "tiny.gguf"
    q7x2.convert(tiny_routed, path, "Q4_0")
    return path


def test_the_readmes_command():
    arguments = ["generate", SMOL, "--quant", "Q4_0", "-p", "What is the capital of France?"]
    done = subprocess.run(
        [sys.executable, "-m", "q7x2", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")


@pytest.mark.parametrize(
    ("flags", "precision"), [([], "fast"), (["--precision", "exact"], "exact")]
)
@pytest.mark.slow
def test_raw_generation_continues_the_prompt(tiny_gguf, capsys, flags, precision):
    assert main(["generate", str(tiny_gguf), "-p", "abc", "-n", "6", "--raw", *flags]) == 0
    tokenizer = q7x2.load_tokenizer(tiny_gguf)
    (ids,) = q7x2.generate(q7x2.load(tiny_gguf, precision=precision), [tokenizer.encode("abc")], 6)
    assert capsys.readouterr().out == q7x2.io.terminal.printable(tokenizer.decode(ids)) + "\n"


def test_dequantize_writes_the_gguf_packages_values(tiny_gguf, tmp_path, capsys):
    command = ["dequantize", str(tiny_gguf), "-o", str(tmp_path / "out.safetensors")]
    assert main(command) == 0
    found = load_file(command[-1])
    for tensor in gguf.GGUFReader(tiny_gguf).tensors:
        expected = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(found.pop(tensor.name), expected, strict=True)
    assert not found
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--dtype", "float16"]) == 0
    assert load_file(command[-1])["token_embd.weight"].dtype == np.float16


def test_bench_reports_what_it_ran(tiny_gguf, capsys):
    sizes = ["--prompt-tokens", "9", "--new-tokens", "4", "--repeats", "1"]
    assert main(["bench", str(tiny_gguf), "--json", *sizes]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["prompt_tokens"], report["new_tokens"]) == (9, 4)
    assert min(report["prefill"], report["decode"]) > 0
    assert (report["precision"], report["arithmetic"]) == ("fast", cpu_arithmetic())


def test_a_failure_is_one_line_and_wrong_usage_is_status_2(tmp_path, capsys):
    assert main(["generate", str(tmp_path / "absent.gguf"), "-p", "x"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert "absent.gguf" in output.err
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model.gguf"])


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  q7x2 {command} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        ("dequantize_gguf.py", "bfloat16[320, 64]"),
        ("jitted_forward.py", "likeliest next tokens"),
        ("label_texts.py", 'cold.", "topic": "'),
    ],
)
@pytest.mark.slow
def test_examples_run(script, phrase, tiny_gguf, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, str(tiny_gguf)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert phrase in capsys.readouterr().out
