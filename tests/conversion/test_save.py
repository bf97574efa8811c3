"""`save`, as the gguf package and llama.cpp see its files."""

import os
import pickle
import shutil

import gguf
import jax
import numpy as np
import pytest

import q7x2
from tests.support.conversion import formats_of, keys_of, tensors_of
from tests.support.ggml import llama_cpp_logits
from tests.support.hooks import twins_of
from tests.support.numeric import random_tokens, relative_error
from tests.support.packed import gptq, write_model
from tests.support.tiny import reference_logits

TOKENS = random_tokens(1, 12)
NAME = "blk.1.attn_v.weight"


@pytest.fixture
def source(tiny_llama, tmp_path):
    return shutil.copy(twins_of(tiny_llama).path, tmp_path / "source.gguf")


@pytest.mark.parametrize("options", [{}, {"precision": "fast", "dense": "blk.0.attn_k"}])
def test_an_unedited_model_is_its_source_byte_for_byte(source, options, tmp_path):
    result = q7x2.save(q7x2.load(source, **options), path := tmp_path / "saved.gguf")
    assert path.read_bytes() == source.read_bytes()
    assert (result.files, result.size) == ((path,), path.stat().st_size)


def test_keys_and_tensors_that_the_model_does_not_hold_as_stored_are_kept(source, tmp_path):
    """A key of any name, a norm in F16, an unused tensor, and a format that loading expands."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(odd := tmp_path / "odd.gguf", "llama")
    for key, (types, value) in keys_of(source).items():
        if key != "general.architecture":
            writer.add_key_value(key, value, types[0], types[-1] if types[1:] else None)
    writer.add_bool("q7x2.note", True)
    writer.add_tensor("blk.0.ffn_up.input_scale", np.ones(1, np.float32))
    for tensor in reversed(reader.tensors):
        data, kind = tensor.data, tensor.tensor_type
        if tensor.name == "output_norm.weight":
            data, kind = data.astype(np.float16), None
        elif tensor.name == "output.weight":
            values, kind = gguf.dequantize(data, kind), gguf.GGMLQuantizationType.MXFP4
            data = gguf.quantize(values, kind)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    q7x2.save(q7x2.load(odd, precision="fast"), path := tmp_path / "saved.gguf")
    assert (tensors_of(path), keys_of(path)) == (tensors_of(odd), keys_of(odd))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["tiny_llama", "tiny_routed"])
def test_an_edited_model_from_a_folder_gives_our_logits_in_llama_cpp(folder, request, tmp_path):
    """The adapter has the embedding, which the routed model's head is tied to."""
    folder, random = request.getfixturevalue(folder), np.random.default_rng(0)
    model = q7x2.load(folder)
    factors = q7x2.Lora.init(model, 2, "blk.0.ffn_down*").factors
    factors["token_embd.weight"] = np.empty((2, 64)), np.empty((320, 2))
    factors = jax.tree.map(lambda leaf: 0.2 * random.standard_normal(leaf.shape, "f4"), factors)
    adapter = q7x2.Lora(factors, 2.0, model.spec.architecture)
    edits = {name: -np.asarray(old) for name, old in model.tensors(NAME, "blk.0.attn_norm").items()}
    model = model.replace(edits)

    expected = q7x2.forward(adapter.apply(model), TOKENS)
    assert relative_error(expected, reference_logits(folder, TOKENS)) > 0.1
    q7x2.save(adapter.merge(model), merged := tmp_path / "merged.gguf")
    assert relative_error(llama_cpp_logits(merged, TOKENS), expected) < 1e-3
    q7x2.save(adapter.apply(model), applied := tmp_path / "applied.gguf")
    assert applied.read_bytes() == merged.read_bytes()


def test_a_folder_that_was_quantized_on_loading_saves_as_it_converts(tiny_llama, source, tmp_path):
    q7x2.save(q7x2.load(tiny_llama, "Q4_0"), path := tmp_path / "saved.gguf")
    assert (tensors_of(path), keys_of(path)) == (tensors_of(source), keys_of(source))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This is no repack")
def test_quantized_safetensors_keep_their_values(tiny_llama, tmp_path):
    folder, twin = write_model(tiny_llama, tmp_path, gptq(shuffled=True))
    model = q7x2.load(folder)
    swapped = model.replace({NAME: model.tensor("blk.0.attn_v.weight")})
    q7x2.save(swapped, path := tmp_path / "saved.gguf")
    written, expected = q7x2.open_checkpoint(path), q7x2.load(twin).tensors()
    for name, original in ((NAME, "blk.0.attn_v.weight"), ("blk.1.attn_k.weight",) * 2):
        np.testing.assert_array_equal(written[name], expected[original])


def test_a_replaced_tensor_is_written_as_it_is_held(source, tmp_path):
    values = np.random.default_rng(0).standard_normal((32, 64), np.float32)
    other, packed = "blk.0.attn_k.weight", q7x2.quantize(values, "Q8_0")
    model = q7x2.load(source).replace({NAME: values, other: packed})
    q7x2.save(pickle.loads(pickle.dumps(model)), path := tmp_path / "saved.gguf")
    assert tensors_of(path) == tensors_of(source) | {
        NAME: ("F32", [64, 32], values.tobytes()),
        other: ("Q8_0", [64, 32], packed.to_bytes().tobytes()),
    }


def test_like_models_share_programs_but_never_their_sources(source, tmp_path):
    first, second = q7x2.load(source), q7x2.load(shutil.copy(source, tmp_path / "copy.gguf"))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    q7x2.save(jax.tree.map(np.asarray, second), tmp_path / "mapped.gguf")
    returned = jax.jit(lambda model: model)(second)
    with pytest.raises(q7x2.ArgumentError, match=r"does not know its source.*source="):
        q7x2.save(returned, tmp_path / "returned.gguf")
    q7x2.save(returned, path := tmp_path / "returned.gguf", source=source)
    assert formats_of(path) == formats_of(source)


def test_refusals_leave_no_file(source, tiny_routed, tmp_path):
    model, path = q7x2.load(source), tmp_path / "saved.gguf"
    with pytest.raises(q7x2.OutputError, match="is an input"):
        q7x2.save(model, source, overwrite=True)
    with pytest.raises(q7x2.ArgumentError, match=r"'blk\.1\.attn_v\.weight'.*NaN"):
        q7x2.save(model.replace({NAME: np.full((32, 64), np.nan)}), path)
    with pytest.raises(q7x2.ArgumentError, match="is not this model's source"):
        q7x2.save(model, path, source=tiny_routed)
    os.utime(source, (0, 0))
    with pytest.raises(q7x2.SourceError, match="has changed since"):
        q7x2.save(model, path)
    source.unlink()
    with pytest.raises(q7x2.SourceError, match="is gone"):
        q7x2.save(model, path)
    assert not list(tmp_path.iterdir())
