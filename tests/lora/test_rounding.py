"""A change of under half a step survives a merge, as ggml decodes the result."""

import gguf
import jax
import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.io.tensor import Tensor
from q7x2.lora import rounding
from q7x2.quants.quantizers.catalog import QUANTIZERS
from tests.support import ggml
from tests.support.conversion import formats_of, random_imatrix, tensors_of
from tests.support.marks import slow_but_for
from tests.support.numeric import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*fall back")


def share(found, old, change):
    return np.vdot(found - old, change) / np.vdot(change, change)


def rounded(before, new):
    own = rounding.Rounding()
    blocks = own.rounded("w", before, Tensor.held(new, "w"), before).blocks()
    assert ggml.is_valid(blocks, before.format)
    return ggml.dequantize(blocks, before.format), own.share


def stored(format, *shape):
    """A tensor, its values, and noise as large as their error."""
    floats, noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    blocks = q7x2.quants.quantizers.encode(floats, format)
    old = ggml.dequantize(blocks, format)
    return Tensor.from_blocks(format, shape, lambda: blocks), old, noise * (old - floats).std()


@pytest.mark.parametrize("format", slow_but_for(["Q8_0", "BF16"], ["BF16", "F16", *QUANTIZERS]))
def test_every_format_keeps_a_small_change_for_less_noise_than_its_own(format):
    before, old, error = stored(format, 64, 256)
    found, reported = rounded(before, old + (change := error / 8))
    assert share(found, old, change) == pytest.approx(1, abs=0.2)  # from as few as four blocks
    assert reported == pytest.approx(share(found, old, change), abs=1e-3)
    assert np.square(found - old - change).mean() < 0.7 * np.square(error).mean()


def test_each_expert_keeps_its_own_change_whatever_its_size():
    before, old, error = stored("Q8_0", 4, 128, 256)
    change = error * np.float32([0, 0.4, 0.1, 30])[:, None, None]
    found, _ = rounded(before, old + change)
    np.testing.assert_array_equal(found[0], old[0])
    shares = list(map(share, found[1:], old[1:], change[1:]))
    assert shares == pytest.approx([1, 1, 1], abs=0.05)


def test_new_tokens_are_added_to_rows_that_keep_their_change():
    before, old, error = stored("Q8_0", 64, 256)
    found, _ = rounded(before, np.vstack([old + error / 4, old[:3] / 3]))
    assert share(found[:64], old, error / 4) == pytest.approx(1, abs=0.05)
    assert relative_error(found[64:], old[:3] / 3) < 1e-2


def test_a_format_that_cannot_keep_the_change_is_refused():
    before, old, error = stored("Q1_0", 64, 256)
    with pytest.raises(q7x2.UnsupportedError, match=r"In Q1_0, tensor 'w' would keep only \d\d%"):
        rounded(before, old + error)


def floats_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def small_adapter(model, path, size):
    """Returns it and its changes, whose RMS is `size` times that of each matrix."""
    adapter, random = q7x2.Lora.init(model, 8, ["attn_*", "ffn_*"]), np.random.default_rng(0)
    factors = {}
    for name, (a, b) in adapter.factors.items():
        a, b = np.asarray(a), random.standard_normal(b.shape, np.float32)
        factors[name] = a, b * size * np.asarray(model.tensor(name)).std() / (b @ a).std()
    (adapter := q7x2.Lora(factors, 8.0, "llama")).save(path)
    return adapter, {name: b @ a for name, (a, b) in factors.items()}


def share_in(path, base, changes):
    found, old = floats_of(path), floats_of(base)
    joined = (np.concatenate([x[name].ravel() for name in changes]) for x in (found, old, changes))
    return share(*joined)


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    (base,) = q7x2.convert(tiny_llama, folder / "base.gguf", "Q4_0", pure=True).files
    return base, folder / "a.gguf", *small_adapter(q7x2.load(base), folder / "a.gguf", 0.02)


def test_convert_and_merge_keep_the_tuning_alike(tuned, tmp_path, capsys):
    (base, path, adapter, changes), out = tuned, tmp_path / "merged.gguf"
    flags = ["--quant", "COPY", "--allow-requantize", "--lora", path, "-o", out]
    assert main(["convert", *map(str, [base, *flags])]) == 0
    assert (kept := share_in(out, base, changes)) == pytest.approx(1, abs=0.05)
    assert f"change that survived: {kept:.1%}" in capsys.readouterr().out
    assert formats_of(out) == formats_of(base)
    model = q7x2.load(base)
    q7x2.save(adapter.merge(model, requantize=True), saved := tmp_path / "saved.gguf")
    assert tensors_of(saved) == tensors_of(out)
    with pytest.raises(q7x2.ArgumentError, match=r"inside jax\.jit"):
        jax.jit(lambda own: own.merge(model, requantize=True))(adapter)


@pytest.mark.slow
def test_merge_keeps_an_earlier_adapter_too(tuned):
    base, _, adapter, changes = tuned
    model, name = q7x2.load(base), "blk.1.ffn_up.weight"
    found = adapter.merge(adapter.apply(model), requantize=True).tensor(name)
    old = np.asarray(model.tensor(name))
    assert share(np.asarray(found), old, changes[name]) == pytest.approx(2, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["recipe", "finer grid", "imatrix", "calibrated"])
def test_other_conversions_keep_the_tuning(way, tuned, tmp_path):
    """Q5_0's grid holds Q4_0's, so there the nearest code can be the old value too."""
    base, path, _, changes = tuned
    options = {
        "finer grid": {"quant": "Q5_0"},
        "imatrix": {"imatrix": random_imatrix(base)},
        "calibrated": {"calibrate": "self", "chunks": 2},
    }.get(way, {})
    options = {"quant": "Q4_0", "pure": True, "allow_requantize": True} | options
    result = q7x2.convert(base, tmp_path / "merged.gguf", lora=path, **options)
    assert share_in(result.files[0], base, changes) == pytest.approx(1, abs=0.1)
    assert result.change_kept == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lie on a Q4_0 grid")
def test_a_trained_grid_keeps_the_tuning(tuned, tmp_path):
    base, *_ = tuned
    (floats,) = q7x2.convert(base, tmp_path / "floats.gguf", "F32").files
    _, changes = small_adapter(q7x2.load(base), path := tmp_path / "a.gguf", 0.004)
    result = q7x2.convert(floats, tmp_path / "merged.gguf", "Q4_0", pure=True, lora=path)
    assert share_in(result.files[0], base, changes) == pytest.approx(1, abs=0.15)
