"""Ctrl-C, a lack of memory, and standard output that takes nothing."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import jax.numpy as jnp
import pytest

import q7x2
from q7x2.cli import main
from q7x2.io.tensor import Tensor

MODEL = Path(__file__).parents[1] / "fixtures/release-1/model.gguf"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
# Reading a tensor never returns to Python, like a long call into XLA. Drafts have names, as they
# do on file systems without O_TMPFILE.
STUCK = """
import ctypes, signal, sys, q7x2.cli, q7x2.io.atomic, q7x2.io.container

def read(self):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    print("stuck", flush=True)
    ctypes.CDLL(None).sleep(3600)

q7x2.io.container.StoredTensor.read = read
q7x2.io.atomic._open_nameless = lambda folder: None
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(q7x2.cli.main())
"""


def files_in(folder):
    """But for a batch's own bookkeeping."""
    files = (path for path in folder.rglob("*") if not path.name.endswith((".lock", ".json")))
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "convert model.gguf -o old/model-COPY.gguf --quant COPY --overwrite",
        "dequantize model.gguf --hf -o old --overwrite",
        "batch jobs.toml --overwrite",
    ],
)
def test_ctrl_c_ends_a_long_call_and_leaves_the_old_output(command, tmp_path):
    shutil.copy(MODEL, tmp_path)
    jobs = "output_dir = 'old'\n[[models]]\nsource = 'model.gguf'\nquants = 'COPY'"
    (tmp_path / "jobs.toml").write_text(jobs)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/model-COPY.gguf").write_text("old")
    before = files_in(tmp_path)
    arguments, pipes = [sys.executable, "-c", STUCK, *command.split()], subprocess.PIPE
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=ENVIRONMENT, stdout=pipes, stderr=pipes, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            assert list(tmp_path.rglob("*.partial"))
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=600)
        finally:
            process.kill()
    assert (process.returncode, said.splitlines()[-1]) == (130, "q7x2: interrupted")
    assert files_in(tmp_path) == before
    assert not list(tmp_path.rglob("*.partial"))


def test_an_interrupt_that_lands_in_a_finalizer_still_stops_a_conversion(tmp_path, monkeypatch):
    def blocks(self):
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        gc.collect(0)
        for timer in [t for t in threading.enumerate() if isinstance(t, threading.Timer)]:
            timer.join()
        pytest.fail("The interrupt was dropped.")

    monkeypatch.setattr(Tensor, "blocks", blocks)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            q7x2.convert(MODEL, tmp_path / "out.gguf", "COPY")
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--json >/dev/full", "No space left on device"),
        (">/dev/full", "No space left on device"),
        (">&-", "it is closed"),
    ],
)
def test_standard_output_that_takes_nothing(words, cause):
    script = ["sh", "-c", f'"$0" -m q7x2 inspect "$1" {words}', sys.executable, MODEL]
    done = subprocess.run(script, env=ENVIRONMENT, capture_output=True, text=True)
    message = f"q7x2: error: Cannot write to standard output: {cause}.\n"
    assert (done.returncode, done.stderr) == (1, message)


def test_xla_out_of_memory_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr(q7x2, "load", lambda *_, **__: jnp.ones(1 << 47).block_until_ready())
    assert main(["generate", str(MODEL), "-p", "x"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("q7x2: error: Out of memory.")
