"""Calibration gives the same bytes on any number of threads, and as good a file on a mesh."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.calibration import PROSE
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.slow
PROGRAM = """
import os, sys, q7x2.cli
source, out, cores = sys.argv[1:]
os.sched_getaffinity = lambda _: range(int(cores))  # the quantizers' own threads
own = ["self", "--chunks", "2"]
import q7x2.calibration.correction
q7x2.calibration.correction.MOST_BITS = 32  # so that this file is corrected too
convert = ["convert", source, "--quant", "Q4_0", "--calibrate", *own, "-o", f"{out}/model.gguf"]
assert not q7x2.cli.main(convert)
assert not q7x2.cli.main(["imatrix", source, "-f", *own, "-o", f"{out}/imatrix.gguf"])
"""
ON_A_MESH = """
import json, sys, jax, q7x2
from q7x2.calibration import hessians, rounding
source, text, out = sys.argv[1:]
seen = {"summing": set(), "rounding": set()}

def add(total, x, *others, original=hessians.HessianSum.add):
    seen["summing"] |= x.devices()
    original(total, x, *others)

def round(target, index, factor, original=rounding.Target.round):
    seen["rounding"] |= factor.order.devices()
    original(target, index, factor)

options = {"calibrate": text, "text_only": True, "chunks": 17, "overwrite": True}
tokens, exact = jax.random.randint(jax.random.key(0), (32, 128), 0, 320), q7x2.load(source)

def divergence(mesh):
    q7x2.convert(source, out, "Q4_0", mesh=mesh, **options)
    return q7x2.evaluate(q7x2.load(out), tokens, exact).kl_divergence

alone = divergence(None)
hessians.HessianSum.add, rounding.Target.round = add, round
spread = divergence(jax.make_mesh((2, 2), ("data", "model")))
print(json.dumps([alone, spread, *map(len, seen.values())]))
"""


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


def test_four_devices_share_the_work_and_give_as_good_a_file(tiny_routed, tmp_path):
    (text := tmp_path / "prose.txt").write_text(PROSE * 20, encoding="utf-8")
    command = [sys.executable, "-c", ON_A_MESH, tiny_routed, text, tmp_path / "out.gguf"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE)
    alone, spread, summing, rounding = json.loads(done.stdout)
    assert spread == pytest.approx(alone, rel=0.05)
    assert (summing, rounding) == (4, 4)
