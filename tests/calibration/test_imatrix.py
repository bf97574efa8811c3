import io
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2
from q7x2 import Imatrix
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import write_gguf
from tests.support.calibration import read_with_gguf

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(2, 5, 2, 8)).astype(np.float32)
EXPERTS = RANDOM.integers(3, size=(2, 5, 2))  # of four; some tokens choose one twice
MASK = np.arange(5) < np.array([[5], [3]])


def filled(dataset="a.txt"):
    imatrix = Imatrix(dataset, chunk_count=2, chunk_size=5)
    imatrix.add_experts("up", ROWS, EXPERTS, 4, MASK)
    imatrix.add("dense", ROWS[:, :, 0], MASK)
    return imatrix


def write_raw(path, tensors, **metadata):
    infos = [TensorInfo(name, "F32", np.shape(values)) for name, values in tensors.items()]
    with path.open("wb") as stream:
        data = (np.array(values, np.float32) for values in tensors.values())
        write_gguf(stream, {"general.type": "imatrix", **metadata}, infos, data)
    return path


def legacy(calls=2, values=(2, 4, 6, 8), size=None):
    head = struct.pack("<ii1sii", 1, 1, b"w", calls, len(values) if size is None else size)
    return head + np.array(values, "<f4").tobytes()


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_dense_rows_skip_masked_positions(convert):
    imatrix = Imatrix()
    imatrix.add("w", convert(np.where(MASK[..., None], ROWS[:, :, 0], np.nan)), convert(MASK))
    expected = (ROWS[:, :, 0][MASK] ** 2).mean(0)
    np.testing.assert_allclose(imatrix.importance("w", (3, 8)), expected, 1e-6, strict=True)
    assert imatrix.importance("other", (3, 8)) is None
    assert (len(imatrix), "w" in imatrix, "other" in imatrix) == (1, True, False)


@pytest.mark.parametrize("layout", ["own", "shared", "flat", "masked choices"])
def test_expert_rows(layout):
    rows, real = ROWS, np.stack([MASK, MASK], -1)
    imatrix = Imatrix()
    if layout == "own":
        imatrix.add_experts("w", jnp.asarray(rows), np.where(real, EXPERTS, -1), 4, MASK)
    elif layout == "flat":
        imatrix.add_experts("w", rows[real], EXPERTS[real], 4)
    else:
        rows = ROWS[:, :, [0, 0]]
        real[0, :, 1] = layout == "shared"
        imatrix.add_experts("w", rows[:, :, 0], EXPERTS, 4, MASK if layout == "shared" else real)
    expected = [(rows[real & (expert == EXPERTS)] ** 2).mean(0) for expert in range(3)]
    np.testing.assert_allclose(imatrix.importance("w", (4, 6, 8)), [*expected, [1] * 8], 1e-6)


def test_totals_outgrow_float32():
    imatrix = Imatrix()
    for value in [4096.0] + [1.0] * 64:
        imatrix.add("w", np.array([[value]]))
    assert imatrix.statistics()[0].mean == (2**24 + 64) / 65


def test_unreached_experts_keep_a_zero_count(tmp_path):
    imatrix = filled()
    imatrix.add("unused", ROWS[:, :, 0], np.zeros_like(MASK))
    imatrix.save(tmp_path / "m.gguf")
    tensors = read_with_gguf(tmp_path / "m.gguf")[1]
    assert list(tensors) == ["dense.in_sum2", "dense.counts", "up.in_sum2", "up.counts"]
    assert tensors["up.counts"].tolist() == [[(EXPERTS[MASK] == e).sum()] for e in range(4)]
    row = Imatrix.load(tmp_path / "m.gguf").statistics()[1]
    assert (row.experts, row.experts_reached, row.inputs, row.fewest_inputs) == (4, 3, 16, 0)


def test_saving(tmp_path):
    path, stream = tmp_path / "m.gguf", io.BytesIO()
    Imatrix().save(path)
    assert read_with_gguf(path)[1] == {}
    assert len(Imatrix.load(path)) == 0
    with pytest.raises(q7x2.OutputError, match="exists"):
        filled().save(path, overwrite=False)
    filled().save(path)
    filled().save(stream)
    assert stream.getvalue() == path.read_bytes()
    with pytest.raises(q7x2.ArgumentError, match="binary stream"):
        filled().save(io.StringIO())


def test_merging_adds_sums_and_counts(tmp_path):
    first, second = filled(), Imatrix("b.txt", 1, 7)
    second.add("dense", np.full((2, 8), 3.0))
    first.merge(second).save(tmp_path / "m.gguf")
    merged = Imatrix.load(tmp_path / "m.gguf")
    assert (merged.datasets, merged.chunk_count, merged.chunk_size) == (("a.txt", "b.txt"), 3, 7)
    expected = ((ROWS[:, :, 0][MASK] ** 2).sum(0) + 18) / 10
    np.testing.assert_allclose(merged.importance("dense", (1, 8)), expected, 1e-6)
    assert first.statistics() == filled().statistics()


@pytest.mark.parametrize(("sums", "counts"), [([2, 4], [2]), ([[2, 4]], [[2]])])
def test_dense_entries_of_either_rank(sums, counts, tmp_path):
    path = write_raw(tmp_path / "m.dat", {"w.in_sum2": sums, "w.counts": counts})
    assert Imatrix.load(path).importance("w", (5, 2)).tolist() == [1, 2]


@pytest.mark.parametrize(("calls", "expected"), [(2, [[1, 2], [3, 4]]), (0, [[2, 4], [6, 8]])])
def test_legacy_without_a_trailer(calls, expected, tmp_path):
    (tmp_path / "m").write_bytes(legacy(calls))
    assert Imatrix.load(tmp_path / "m").importance("w", (2, 9, 2)).tolist() == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"Some calibration text.", "not an importance matrix"),
        (legacy(size=2**31 - 1), "cut off"),
        (legacy(size=-1), "not an importance matrix"),
        (legacy()[:-3], "cut off"),
        (legacy(values=[1, np.nan]), "'w' has NaN"),
        (legacy(values=[1, -1]), "'w' has negative"),
    ],
)
def test_damaged_legacy_files(data, message, tmp_path):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(q7x2.SourceError, match=message):
        Imatrix.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w.in_sum2": [1]}, {}, "'w' lacks"),
        ({"w.in_sum2": [1], "w.counts": [1, 1]}, {}, "1 rows but 2 counts"),
        ({"w.in_sum2": [np.inf], "w.counts": [1]}, {}, "'w' has NaN or infinite"),
        ({}, {"general.type": "model"}, "not an importance matrix"),
        ({}, {"imatrix.chunk_count": "many"}, "chunk_count"),
        ({}, {"imatrix.datasets": 3}, "datasets"),
    ],
)
def test_damaged_gguf_files(tensors, metadata, message, tmp_path):
    with pytest.raises(q7x2.SourceError, match=message):
        Imatrix.load(write_raw(tmp_path / "m", tensors, **metadata))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.importance("dense", (8, 4)), "'dense': it has 8 columns, not 4"),
        (lambda m: m.importance("up", (2, 3, 16)), "'up': it has 4 experts of 8"),
        (lambda m: m.importance("up", (3, 32)), "does not fit 'up'"),
        (lambda m: m.add("dense", np.ones((2, 4))), "does not fit 'dense'"),
        (lambda m: m.add("dense", np.full((2, 8), np.nan)), "'dense' have NaN"),
        (lambda m: m.add("dense", ROWS, MASK), "mask"),
        (lambda m: m.add("dense", "text"), "real numbers"),
        (lambda m: m.add_experts("up", ROWS, EXPERTS + 2, 4), "from 0 to 3"),
        (lambda m: m.add_experts("up", ROWS, EXPERTS[0], 4), "do not match"),
        (lambda m: jax.jit(lambda x: m.add("dense", x))(ROWS), "outside"),
    ],
)
def test_misuse_changes_nothing(misuse, message):
    imatrix = filled()
    with pytest.raises(q7x2.ArgumentError, match=message):
        misuse(imatrix)
    assert imatrix.statistics() == filled().statistics()
