import io
import struct
import weakref

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from q7x2.errors import ArgumentError
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.gguf.writer import gguf_size, write_gguf
from tests.support.containers import (
    WEIGHTS,
    assert_holds,
    random_blocks,
    raw_gguf,
    raw_string,
    reference_gguf,
    seeded,
)

INFOS = [TensorInfo(name, "F32", array.shape) for name, array in WEIGHTS.items()]


def written(metadata, infos=(), data=()):
    stream = io.BytesIO()
    write_gguf(stream, metadata, infos, data)
    assert stream.tell() == gguf_size(metadata, infos)
    return stream.getvalue()


def rewritten(path):
    container = open_gguf(path)
    tensors = container.tensors.values()
    infos = [TensorInfo(tensor.name, tensor.format, tensor.shape) for tensor in tensors]
    return written(container.typed_metadata, infos, (tensor.read() for tensor in tensors))


@pytest.mark.parametrize("alignment", [8, 32, 256])
def test_bytes_equal_the_reference_writers(tmp_path, alignment):
    def setup(writer):
        writer.add_custom_alignment(alignment)
        writer.add_array("tokens", ["a", "é"])

    blocks = random_blocks("Q4_0")
    path = reference_gguf(tmp_path / "m", {"q": (blocks, "Q4_0"), **WEIGHTS}, setup=setup)
    keys = {"general.architecture": "llama", "general.alignment": alignment, "tokens": ["a", "é"]}
    infos = [TensorInfo("q", "q4_0", (3, 64)), *INFOS]
    assert written(keys, infos, [blocks, *WEIGHTS.values()]) == path.read_bytes()
    assert rewritten(path) == path.read_bytes()


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (7, "UINT32"),
        (-7, "INT32"),
        (1 << 40, "UINT64"),
        (-1 << 40, "INT64"),
        (0.5, "FLOAT32"),
        (True, "BOOL"),
        ("é", "STRING"),
        (np.float64(0.1), "FLOAT64"),
        (np.array(7, np.int8), "INT8"),
        (np.array([1, 2], ">u2"), "ARRAY UINT16"),
        ([1, 2], "ARRAY INT32"),
        ([1, 0.5], "ARRAY FLOAT32"),
        ([True, False], "ARRAY BOOL"),
        (["a", ""], "ARRAY STRING"),
    ],
)
def test_value_types(tmp_path, value, types):
    (tmp_path / "m").write_bytes(written({"key": value}))
    field = gguf.GGUFReader(tmp_path / "m").fields["key"]
    assert " ".join(kind.name for kind in field.types) == types
    assert field.contents() == np.asarray(value).tolist()


def test_odd_metadata_survives_a_rewrite(tmp_path):
    nested = struct.pack("<IQIQBIQ", 9, 2, 0, 1, 5, 8, 1) + raw_string(b"\xc3")
    keys = [(b"empty.%d" % kind, 9, struct.pack("<IQ", kind, 0)) for kind in range(13)]
    keys += [(b"\xff", 8, raw_string(b"caf\xe9")), (b"nested", 9, nested)]
    keys += [(b"nan", 6, b"\x01\x00\x80\x7f")]
    path = tmp_path / "m"
    path.write_bytes(raw_gguf(keys))
    metadata = open_gguf(path).metadata
    assert all(metadata[f"empty.{kind}"] == [] for kind in range(13))
    assert (metadata["\udcff"], metadata["nested"]) == ("caf\udce9", [[5], ["\udcc3"]])
    assert rewritten(path) == path.read_bytes()


strings = st.binary(max_size=6).map(lambda data: data.decode("utf-8", "surrogateescape"))
dtypes = st.sampled_from(["u1", "i2", "u4", "i8", "f4", "f8", "?"])
lists = st.recursive(
    st.lists(strings, max_size=3) | arrays.arrays(dtypes, st.integers(0, 3)),
    lambda inner: st.lists(inner, min_size=1, max_size=2),
    max_leaves=3,
)
tensors = arrays.arrays(np.int16, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if isinstance(value, str) else value.tolist()


@seeded
@given(
    metadata=st.dictionaries(strings, strings | arrays.arrays(dtypes, ()) | lists, max_size=3),
    data=st.dictionaries(strings, tensors, max_size=3),
    alignment=st.integers(1, 70),
)
def test_round_trip(tmp_path, metadata, data, alignment):
    metadata["general.alignment"] = np.uint32(alignment)
    infos = [TensorInfo(name, "I16", array.shape) for name, array in data.items()]
    path = tmp_path / "m"
    path.write_bytes(written(metadata, infos, data.values()))
    container = open_gguf(path)
    np.testing.assert_equal(container.metadata, {k: plain(v) for k, v in metadata.items()})
    assert_holds(container, data)
    assert rewritten(path) == path.read_bytes()


def test_a_pipe_that_takes_a_few_bytes_at_a_time():
    received = bytearray()

    class Pipe(io.RawIOBase):
        def write(self, data):
            received.extend(data[:7])
            return len(data[:7])

    write_gguf(Pipe(), {}, INFOS, WEIGHTS.values())
    assert received == written({}, INFOS, WEIGHTS.values())


def test_one_tensor_is_alive_at_a_time():
    references = []

    def compute(array):
        assert all(reference() is None for reference in references)
        references.append(weakref.ref(result := array + 1))
        return result

    written({}, INFOS, map(compute, WEIGHTS.values()))


def test_memory_layout_and_byte_order_do_not_matter():
    odd = [np.asfortranarray(array).astype(">f4") for array in WEIGHTS.values()]
    assert written({}, INFOS, odd) == written({}, INFOS, WEIGHTS.values())


@pytest.mark.parametrize(
    "value",
    [None, {}, b"x", [1, "a"], [True, 2], 1 << 64, 1e300, np.float16(1), "\ud800"],
    ids=repr,
)
def test_unwritable_values_name_their_key(value):
    with pytest.raises(ArgumentError, match="'the key'"):
        written({"the key": value})


@pytest.mark.parametrize(
    ("infos", "data", "message"),
    [
        ([("t", "F32", (2,))], [np.zeros(3, "f4")], "8 bytes.*12 bytes"),
        ([("t", "BF16", (2,))], [np.zeros(2, "f2")], "BF16.*float16"),
        ([("t", "F32", (2,))], [], "ended before tensor 't'"),
        ([], [np.zeros(2)], "more arrays"),
        ([("t", "F32", (2,))] * 2, [], "declared 2 times"),
        ([("t", "U8", (2,))], [], "GGUF cannot hold"),
        ([("t", "Q4_K", (32,))], [], "multiple of 256"),
    ],
)
def test_data_must_match_its_declaration(infos, data, message):
    with pytest.raises(ArgumentError, match=message):
        written({}, [TensorInfo(*info) for info in infos], data)
