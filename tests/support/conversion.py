"""Outside views of a written GGUF: the gguf package's, and llama.cpp's."""

import shutil
import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest

import q7x2

TOKENS = np.array([[5, 80, 271, 33, 140, 9, 300, 64]])


def run_tool(name, *arguments):
    if (program := shutil.which(name)) is None:
        pytest.skip(f"{name} is not on the PATH")
    command = [sys.executable, program] if name.endswith(".py") else [program]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def tensors_of(path):
    """Each tensor's format, shape and bytes, in the file's order."""
    return {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes())
        for tensor in gguf.GGUFReader(path).tensors
    }


def formats_of(path):
    return {name: format for name, (format, _, _) in tensors_of(path).items()}


def keys_of(path):
    """Each key's types and value."""
    fields = gguf.GGUFReader(path).fields
    return {key: (f.types, f.contents()) for key, f in fields.items() if key[:5] != "GGUF."}


def open_in_llama_cpp(path, n_ctx=64, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    return closing(llama_cpp.Llama(str(path), n_ctx=n_ctx, n_threads=1, verbose=False, **options))


def random_imatrix(path, *, without=()):
    """An imatrix with an entry for each matrix in the layers of the GGUF at `path`."""
    rng = np.random.default_rng(0)
    imatrix = q7x2.Imatrix("notes.txt", chunk_count=3, chunk_size=16)
    for name, (_, (columns, *outer), _) in tensors_of(path).items():
        if name.startswith("blk.") and outer and name not in without:
            rows = rng.normal(size=(16, columns)) * rng.lognormal(size=columns)
            if len(outer) == 2:
                imatrix.add_experts(name, rows, np.arange(16) % outer[1], outer[1])
            else:
                imatrix.add(name, rows)
    return imatrix
