"""Models on a mesh, in processes of their own, because JAX fixes its devices at the start."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import q7x2
from tests.support.numeric import relative_error
from tests.support.on_mesh import results
from tests.support.tiny import write_tiny_model

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its two KV heads can be split over only one axis of two devices."""
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    folder = write_tiny_model(
        tmp_path_factory.mktemp("routed"), "granitemoe", num_key_value_heads=2, **settings
    )
    path = tmp_path_factory.mktemp("sharding") / "model.gguf"
    q7x2.convert(folder, path, "Q4_0")
    return path


@pytest.fixture(scope="module")
def alone(source):
    return results(q7x2.load(source))


def run_together(commands, devices):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, *map(str, c)], **options) for c in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(commands)
    return outputs


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("processes", "axes", "share"),
    [(1, {"expert": 2, "model": 2}, 1 / 4), (2, {"model": 2, "data": 2}, 1 / 2)],
)
def test_results_are_one_devices_and_each_holds_its_share(
    processes, axes, share, source, alone, tmp_path
):
    program, address = ["-m", "tests.support.on_mesh", source, json.dumps(axes)], free_address()
    run_together(
        [
            [*program, tmp_path / f"{rank}.npz", *[address, processes, rank] * (processes > 1)]
            for rank in range(processes)
        ],
        4 // processes,
    )
    packed = sum(x.nbytes for x in jax.tree.leaves(q7x2.load(source)) if x.dtype.kind == "u")
    for rank in range(processes):
        found = np.load(tmp_path / f"{rank}.npz")
        for name, expected in (alone | {"cache_shares": [1 / 2]}).items():
            assert relative_error(found[name], expected) < 1e-4, name
        np.testing.assert_allclose(found["held"] / packed, share, rtol=0.25)  # tiny rows are padded


def test_the_example(source):
    (output,) = run_together([["examples/sharded.py", source]], 4)
    assert "{'data': 2, 'model': 2}: a device holds 5" in output


def test_what_is_no_mesh_is_refused(source):
    with pytest.raises(q7x2.ArgumentError, match=r"jax\.make_mesh"):
        q7x2.load(source, mesh=jax.devices())
