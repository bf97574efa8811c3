import io
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import load, save, save_file

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io.container import TensorInfo
from q7x2.io.safetensors import open_safetensors, write_safetensors
from tests.support.containers import (
    WEIGHTS,
    assert_holds,
    mutations,
    raw_safetensors,
    read_or_refuse,
    seeded,
)

INDEX = "model.safetensors.index.json"
DTYPES = {"F16": "f2", "F64": "f8", "I8": "i1", "I64": "i8", "U8": "u1", "U32": "u4", "BOOL": "?"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    """A model in five shards, with an index."""
    index = {name: f"model-{i:05}-of-00005.safetensors" for i, name in enumerate(WEIGHTS, 1)}
    for name, file in index.items():
        save_file({name: WEIGHTS[name]}, tmp_path / file)
    write_index(tmp_path, index)
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "llama"}')
    return tmp_path


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_types_from_the_library(path):
    tensors = {name: np.arange(6).astype(dtype).reshape(2, 3) for name, dtype in DTYPES.items()}
    tensors["BF16"] = np.arange(3).astype(ml_dtypes.bfloat16)
    save_file(tensors, path, metadata={"format": "mlx"})
    container = open_safetensors(path)
    assert_holds(container, tensors)
    assert all(tensor.format == name for name, tensor in container.tensors.items())
    assert (container.metadata, container.file_metadata) == ({}, {"format": "mlx"})


def test_float8_and_an_unknown_type(path):
    header = {"a": entry("F8_E4M3", [2], [0, 2]), "b": entry("F4", [4], [2, 4])}
    path.write_bytes(raw_safetensors(header, b"\x38\x7e\0\0"))
    known, unknown = open_safetensors(path).tensors.values()
    assert known.read().tolist() == [1, 448]
    with pytest.raises(UnsupportedError, match=r"'b'.*F4"):
        unknown.read()


@pytest.mark.parametrize("padding", range(4))
def test_odd_data_offsets(path, padding):
    path.write_bytes(raw_safetensors({"a": entry()}, np.float32(1.5).tobytes(), padding))
    array = open_safetensors(path).tensors["a"].read()
    assert (array.tolist(), array.flags.aligned, array.flags.writeable) == ([1.5], True, False)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_sharded_folder_with_strays(folder, indexed):
    save_file({"layers.0.w": np.ones(1)}, folder / "consolidated.safetensors")
    (folder / "._model-00001-of-00005.safetensors").write_bytes(b"\0\5\x16\7")
    if not indexed:
        (folder / INDEX).unlink()
    container = open_safetensors(folder)
    assert_holds(container)
    assert (container.has_index, container.folder, len(container.files)) == (indexed, folder, 5)
    assert container.metadata == {"model_type": "llama"}


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(folder, indexed):
    (folder / "model-00005-of-00005.safetensors").unlink()
    if not indexed:
        (folder / INDEX).unlink()
    with pytest.raises(SourceError, match="lacks model-00005-of-00005"):
        open_safetensors(folder)


def test_links_as_in_the_hub_cache(folder, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("snapshot")
    for number, file in enumerate(list(folder.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(folder / f"blob{number}"))
    assert_holds(open_safetensors(snapshot))
    lone = open_safetensors(snapshot / "model-00001-of-00005.safetensors")
    assert (list(lone.tensors), lone.metadata) == (["blk.0.weight"], {"model_type": "llama"})


def test_an_index_left_over_from_before_a_merge(path):
    save_file(WEIGHTS, path)
    write_index(path.parent, {"blk.0.weight": "model-00001-of-00002.safetensors"})
    container = open_safetensors(path.parent)
    assert_holds(container)
    assert not container.has_index


@pytest.mark.parametrize("name", ["../m.safetensors", "a/../../m", "..\\m", "/m", "C:m", "m\0", ""])
def test_an_index_cannot_leave_its_folder(folder, name):
    write_index(folder, {"t": name})
    with pytest.raises(SourceError, match="outside its folder"):
        open_safetensors(folder)


def test_an_index_that_promises_too_much(folder):
    write_index(folder, {"ghost": "model-00001-of-00005.safetensors"})
    with pytest.raises(SourceError, match="'ghost'"):
        open_safetensors(folder)


def test_two_models_in_one_folder(tmp_path):
    for name in ("a", "b"):
        save_file(WEIGHTS, tmp_path / f"{name}.safetensors")
    with pytest.raises(SourceError, match=r"in both .*a\.safetensors and .*b\.safetensors"):
        open_safetensors(tmp_path)


DAMAGED = {
    "cut off: it has 20 bytes": save(WEIGHTS)[:20],
    "cut off: it has 1,000 bytes": save(WEIGHTS)[:1000],
    "header size .* limit": (1 << 40).to_bytes(8, "little") + b"{}",
    "not UTF-8": b"\3" + bytes(7) + b"{\xff}",
    "__metadata__": raw_safetensors({"__metadata__": {"a": 1}}),
    "'a' has no valid": raw_safetensors({"a": entry(shape=[-1])}, bytes(4)),
    "'b' has no valid": raw_safetensors({"b": entry("Q4_0", [32], [0, 18])}, bytes(18)),
    "4 bytes for F32": raw_safetensors({"a": entry(shape=[2])}, bytes(4)),
    "overlaps": raw_safetensors({"a": entry(), "b": entry()}, bytes(4)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(path, message):
    path.write_bytes(DAMAGED[message])
    with pytest.raises(SourceError, match=message):
        open_safetensors(path)


@seeded
@given(data=mutations(save({"a": np.ones((2, 1), "f4"), "b": np.ones(0, "u1")})))
def test_any_mutation_gives_a_result_or_an_error(path, data):
    path.write_bytes(data)
    read_or_refuse(open_safetensors, path)


tensors = arrays.arrays(
    st.sampled_from(list(DTYPES.values())), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)


@seeded
@given(data=st.dictionaries(st.text(max_size=4), tensors, max_size=4))
def test_the_library_reads_what_is_written(path, data):
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    infos = [TensorInfo(name, names[array.dtype], array.shape) for name, array in data.items()]
    with path.open("wb") as stream:
        write_safetensors(stream, infos, data.values())
    assert_holds(open_safetensors(path), data)
    assert_holds(open_safetensors(path), load(path.read_bytes()))


def test_bfloat16_and_metadata_equal_the_librarys(path):
    array = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
    with path.open("wb") as stream:
        write_safetensors(stream, [TensorInfo("w", "BF16", (2, 3))], [array], {"format": "pt"})
    assert path.read_bytes() == save({"w": array}, {"format": "pt"})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("info", "metadata", "message"),
    [
        (TensorInfo("t", "Q4_0", (32,)), None, "Dequantize"),
        (TensorInfo("__metadata__", "F32", ()), None, "reserves"),
        (TensorInfo("\udcff", "F32", ()), None, "UTF-8"),
        (TensorInfo("t", "F32", ()), {"a": 1}, "only strings"),
    ],
)
def test_what_safetensors_cannot_hold(info, metadata, message):
    with pytest.raises(ArgumentError, match=message):
        write_safetensors(io.BytesIO(), [info], [], metadata)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's page accounting")
def test_a_tensors_pages_are_resident_only_while_it_is_in_use(path):
    def resident_megabytes():
        maps = Path("/proc/self/smaps").read_text()
        return int(re.search(r"Rss:\s*(\d+)", maps[maps.index(str(path)) :])[1]) >> 10

    save_file({"w": np.ones((8, 1 << 20), np.uint8)}, path)
    tensor = open_safetensors(path).tensors["w"]
    view = tensor.read()[::-1]
    assert view.sum() == 8 << 20
    assert resident_megabytes() == 8
    del view
    assert resident_megabytes() == 0
    assert tensor.read().all()
