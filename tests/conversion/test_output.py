"""Sizes, shards, memory, and what is left when writing stops."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.conversion.contents import read_contents
from q7x2.conversion.write import exact_size, plan_files, write_files
from q7x2.io.tensor import Tensor
from q7x2.source import open_source
from tests.support.containers import reference_gguf
from tests.support.conversion import TOKENS, keys_of, run_tool, tensors_of
from tests.support.ggml import llama_cpp_logits

# Runs the command line, and sends itself a signal when it comes to the second layer.
SIGNALLED = """
import signal, sys
from q7x2.cli import main
from q7x2.io.tensor import Tensor

def blocks(tensor, read=Tensor.blocks):
    if tensor.sources[0].startswith("blk.1."):
        signal.raise_signal(int(sys.argv[1]))
    return read(tensor)

Tensor.blocks = blocks
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main(sys.argv[2:]))
"""


def test_a_dry_run_lists_the_formats_and_the_exact_size(tiny_llama, out, capsys):
    command = ["convert", str(tiny_llama), "-o", str(out), "--quant", "q6_k"]
    assert main([*command, "--dry-run"]) == 0
    listing, notes = capsys.readouterr()
    assert not out.exists()
    assert "fall back" in notes
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["files"], report["size"]) == ([str(out)], out.stat().st_size)
    assert f"{out.stat().st_size} bytes" in listing
    rows = {line.split()[0]: line for line in listing.splitlines()}
    assert all(format in rows[name] for name, (format, _, _) in tensors_of(out).items())
    assert rows["blk.0.ffn_up.weight"].endswith("6,528  Q8_0 (fallback from Q6_K)")


def test_the_steps_work_apart(tiny_llama, out):
    name = "blk.1.ffn_up.weight"
    source = open_source(tiny_llama)
    contents = read_contents(source)
    metadata = contents.metadata | {"q7x2.note": "made by hand"}
    size = exact_size(metadata, contents.tensors, {name: "Q8_0"})
    packed = q7x2.quantize(contents.tensors[name].floats(), "Q8_0")
    tensors = contents.tensors | {name: Tensor.held(packed, name)}
    write_files(plan_files(out, metadata, tensors), tensors)
    assert out.stat().st_size == size
    assert tensors_of(out)[name][2] == packed.to_bytes().tobytes()
    assert keys_of(out)["q7x2.note"][1] == "made by hand"


@pytest.mark.parametrize("limit", ["--split-max-tensors 8", "--split-max-size 1M"])
def test_shards_are_llama_gguf_splits(limit, wide_gguf, out, tmp_path):
    run_tool("llama-gguf-split", "--split", *limit.split(), wide_gguf, tmp_path / "model")
    assert main(["convert", str(wide_gguf), "-o", str(out), "--quant", "COPY", *limit.split()]) == 0
    ours, theirs = sorted(out.parent.iterdir()), sorted(tmp_path.glob("*.gguf"))
    assert [path.name for path in ours] == [path.name for path in theirs]
    assert len(ours) > 2
    for shard, expected in zip(ours, theirs, strict=True):
        assert (tensors_of(shard), keys_of(shard)) == (tensors_of(expected), keys_of(expected))
    np.testing.assert_array_equal(*(llama_cpp_logits(p, TOKENS) for p in (ours[0], wide_gguf)))
    assert q7x2.convert(ours[1], out, "COPY").files[0].read_bytes() == wide_gguf.read_bytes()


def test_nothing_is_overwritten_without_a_flag_and_no_input_ever(folder, out):
    out.write_bytes(b"old")
    with pytest.raises(q7x2.OutputError, match="--overwrite"):
        q7x2.convert(folder, out, "F32")
    assert out.read_bytes() == b"old"
    q7x2.convert(folder, out, "F32", overwrite=True)
    q7x2.Imatrix().save(imatrix := out.with_name("imatrix.gguf"))
    pairs = [(out, out), (out, imatrix), (folder, folder / "config.json")]
    for source, target in [*pairs, (folder, folder / "model.safetensors")]:
        before = target.read_bytes()
        with pytest.raises(q7x2.OutputError, match="is an input"):
            q7x2.convert(source, target, "F16", imatrix, overwrite=True)
        assert target.read_bytes() == before


def test_an_output_beside_its_source_can_be_replaced(folder):
    for recipe in ("F32", "F16"):
        result = q7x2.convert(folder, folder / "model.gguf", recipe, overwrite=True)
    assert (folder / "model.gguf").stat().st_size == result.size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"quant": "Q4KM"}, "Did you mean Q4_K_M"),
        ({"tensor_types": ["attn_v"]}, "attn_v=Q8_0"),
        ({"tensor_types": {"(": "Q8_0"}}, "not a valid regex"),
        ({"imatrix": {}}, "Imatrix or a path"),
        ({"split_max_size": "big"}, "not a size"),
        ({"split_max_tensors": 0}, "split_max_tensors"),
    ],
)
def test_wrong_arguments(arguments, cause, wide_gguf, out):
    with pytest.raises(q7x2.Error, match=cause):
        q7x2.convert(wide_gguf, out, **arguments)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_kill_or_ctrl_c_keeps_the_old_file(sent, status, wide_gguf, out):
    out.write_bytes(b"old")
    command = ["convert", wide_gguf, "-o", out, "--quant", "F16", "--overwrite"]
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(sent)), *command],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
    assert [path.read_bytes() for path in out.parent.glob("*.gguf")] == [b"old"]


@pytest.mark.parametrize("split", [None, 15])
def test_a_full_disk_leaves_no_file(split, wide_gguf, out):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # the kernel refuses the rest
    try:
        with pytest.raises(q7x2.OutputError, match="Cannot write"):
            q7x2.convert(wide_gguf, out, "F16", split_max_tensors=split)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.parent.iterdir())


def test_memory_does_not_grow_with_depth(tmp_path, out):
    weights = np.ones((512, 512), np.float32)

    def peak(layers):
        tensors = {f"blk.{i}.ffn_up.weight": weights for i in range(layers)}
        source = reference_gguf(tmp_path / f"{layers}.gguf", tensors)
        tracemalloc.start()
        try:
            q7x2.convert(source, out, "BF16", overwrite=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(2) + weights.nbytes / 2
