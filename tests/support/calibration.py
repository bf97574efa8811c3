"""Sample text, and llama.cpp's programs as oracles for importance matrices and perplexity."""

import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from q7x2.calibration.collection import Collector

CTX = 64
PROSE = """\
The harbour froze early that winter, and the ferry stayed at its mooring until March.
Nobody in the village minded much. They walked across the ice to the café on the far shore,
pulling their shopping home on sledges, and argued about whether 1987 had been colder.

A surveyor who came in January measured 42 centimetres of ice beside the lighthouse. She wrote
that it would carry a small lorry, but that she wouldn't care to be the one who drove it.
By April the gulls were back, the ropes had thawed, and the timetable was pinned to the door again.
The first crossing took twenty minutes longer than usual, because the pilot kept stopping to look.
"""
EXACT_ATTENTION = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")  # rounding could reroute a token


def write_prose(folder):
    path = folder / "prose.txt"
    path.write_text(PROSE, encoding="utf-8")
    return path


def run_llama(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"llama.cpp's {program} is not on PATH")
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def run_on_text(program, model, text, *arguments, chunks=2):
    sizes = ("-c", CTX, "-b", CTX, "--chunks", chunks, "-t", 1)
    return run_llama(program, "-m", model, "-f", text, *sizes, *arguments)


def llama_perplexity(model, text, *arguments):
    """The perplexity and its standard error."""
    for _ in range(5):  # it can exit before its logging thread has written the result
        log = run_on_text("llama-perplexity", model, text, *arguments)
        if found := re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", log):
            return tuple(map(float, found.groups()))
    raise AssertionError(log[-2000:])


def read_with_gguf(path):
    """Keys as (name, types, value), and tensors by name, both in file order."""
    reader = gguf.GGUFReader(path)
    keys = [(field.name, field.types, field.contents()) for field in reader.fields.values()]
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def interrupt_imatrix(monkeypatch, after_chunks):
    """Ctrl-C, once, as the round after so many chunks begins."""
    add = Collector._add

    def add_or_stop(self, imatrix, *arguments):
        if imatrix.chunk_count == after_chunks:
            monkeypatch.setattr(Collector, "_add", add)
            raise KeyboardInterrupt
        add(self, imatrix, *arguments)

    monkeypatch.setattr(Collector, "_add", add_or_stop)
