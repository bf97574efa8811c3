"""Calibration gives the same bytes on any number of threads."""

import os
import subprocess
import sys

import pytest

from tests.support.tiny import write_tiny_model

PROGRAM = """
import os, sys, q7x2.cli
source, out, cores = sys.argv[1:]
os.sched_getaffinity = lambda _: range(int(cores))  # the quantizers' own threads
own = ["self", "--chunks", "2"]
convert = ["convert", source, "--quant", "Q4_0", "--calibrate", *own, "-o", f"{out}/model.gguf"]
assert not q7x2.cli.main(convert)
assert not q7x2.cli.main(["imatrix", source, "-f", *own, "-o", f"{out}/imatrix.gguf"])
"""


@pytest.mark.slow
def test_files_do_not_depend_on_the_threads_of_xla_or_blas(tmp_path):
    """The model is just wide enough for libraries to split its sums among threads."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 1536}
    source, files = write_tiny_model(tmp_path / "source", "llama", **sizes), []
    for threads in ("1", "8"):
        (out := tmp_path / threads).mkdir()
        counts = dict.fromkeys(("PJRT_NPROC", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), threads)
        command = [sys.executable, "-c", PROGRAM, source, out, threads]
        subprocess.run(command, env=os.environ | counts, check=True)
        files.append({path.name: path.read_bytes() for path in out.iterdir()})
    assert len(files[0]) == 2
    assert [name for name in files[0] if files[0][name] != files[1][name]] == []
