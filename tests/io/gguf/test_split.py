import shutil
import subprocess

import numpy as np
import pytest

from q7x2.errors import ArgumentError, OutputError, SourceError
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.gguf.writer import plan_shards, save_gguf
from tests.support.containers import WEIGHTS, assert_holds, reference_gguf

METADATA = {"general.architecture": "llama"}
INFOS = [TensorInfo(name, "F32", array.shape) for name, array in WEIGHTS.items()]


@pytest.fixture
def shards(tmp_path):
    reference_gguf(tmp_path / "m.gguf", split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_any_shard_opens_the_whole_model(shards):
    assert len(shards) == 3
    for shard in shards:
        container = open_gguf(shard)
        assert_holds(container)
        assert (container.files, container.metadata) == (tuple(shards), METADATA)


def test_a_first_shard_without_tensors(tmp_path):
    reference_gguf(tmp_path / "m.gguf", split_max_tensors=5, small_first_shard=True)
    assert_holds(open_gguf(tmp_path / "m-00002-of-00002.gguf"))


def test_links_to_shards(shards, tmp_path):
    (tmp_path / "shortcut").symlink_to(shards[1])
    assert_holds(open_gguf(tmp_path / "shortcut"))
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{number}"))
    assert_holds(open_gguf(shards[1]))


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(SourceError, match=r"missing: .*m-00002-of-00003\.gguf"):
        open_gguf(shards[2])


def test_a_renamed_shard(shards, tmp_path):
    with pytest.raises(SourceError, match="Rename it to NAME-00001-of-00003"):
        open_gguf(shards[0].rename(tmp_path / "model.gguf"))


def test_a_shard_in_the_wrong_place(shards):
    shutil.copy(shards[2], shards[1])
    with pytest.raises(SourceError, match="not shard 2 of 3"):
        open_gguf(shards[0])


def test_a_shard_of_another_model(shards, tmp_path):
    reference_gguf(tmp_path / "x.gguf", {**WEIGHTS, "more": np.ones(8, "f4")}, split_max_tensors=2)
    (tmp_path / "x-00003-of-00003.gguf").replace(shards[2])
    with pytest.raises(SourceError, match="model of 5 tensors, but the shards hold 6"):
        open_gguf(shards[0])


@pytest.mark.skipif(not shutil.which("llama-gguf-split"), reason="needs llama-gguf-split on PATH")
@pytest.mark.parametrize(
    ("option", "limit"),
    [
        (["--split-max-tensors", "2"], {"max_tensors": 2}),
        (["--split-max-tensors", "9"], {"max_tensors": 9}),
        (["--split-max-size", "1M"], {"max_bytes": 10**6}),
    ],
)
def test_shards_equal_llama_cpps(tmp_path, option, limit):
    sizes = (125_000, 125_000, 9, 200_001, 70_000)
    tensors = {f"t{i}": np.arange(size, dtype="f4") for i, size in enumerate(sizes)}
    whole = reference_gguf(tmp_path / "whole.gguf", tensors)
    command = ["llama-gguf-split", *option, whole, tmp_path / "theirs"]
    subprocess.run(command, check=True, capture_output=True)
    infos = [TensorInfo(name, "F32", array.shape) for name, array in tensors.items()]
    plan = plan_shards(tmp_path / "ours.gguf", METADATA, infos, **limit)
    save_gguf(plan, tensors.values())
    for ours, theirs in zip(plan, sorted(tmp_path.glob("theirs*")), strict=True):
        assert ours.path.name == theirs.name.replace("theirs", "ours")
        assert ours.path.read_bytes() == theirs.read_bytes()
        assert ours.size == theirs.stat().st_size
    assert_holds(open_gguf(theirs), tensors)


def test_no_limit_gives_one_file_without_split_keys(tmp_path):
    (shard,) = plan_shards(tmp_path / "m.gguf", {**METADATA, "split.count": 3}, INFOS)
    save_gguf([shard], WEIGHTS.values())
    assert (tmp_path / "m.gguf").read_bytes() == reference_gguf(tmp_path / "r").read_bytes()


def test_oversized_tensors_get_their_own_shards(tmp_path):
    plan = plan_shards(tmp_path / "m", {"general.alignment": 256}, INFOS, max_bytes=1)
    save_gguf(plan, WEIGHTS.values())
    assert [shard.path.stat().st_size for shard in plan] == [shard.size for shard in plan]
    assert [len(shard.infos) for shard in plan] == [1] * 5
    assert_holds(open_gguf(plan[3].path))


def test_limits_are_positive():
    with pytest.raises(ArgumentError, match="max_tensors"):
        plan_shards("m.gguf", {}, INFOS, max_tensors=0)


@pytest.mark.parametrize("count", [4, 6])
def test_no_shard_appears_when_the_data_is_wrong(tmp_path, count):
    plan = plan_shards(tmp_path / "m.gguf", METADATA, INFOS, max_tensors=2)
    with pytest.raises(ArgumentError):
        save_gguf(plan, [WEIGHTS["blk.0.weight"]] * count)
    assert not list(tmp_path.iterdir())


def test_an_input_shard_is_never_overwritten(shards, tmp_path):
    plan = plan_shards(tmp_path / "m.gguf", METADATA, INFOS, max_tensors=2)
    with pytest.raises(OutputError, match="input"):
        save_gguf(plan, WEIGHTS.values(), overwrite=True, inputs=iter(shards[2:]))
