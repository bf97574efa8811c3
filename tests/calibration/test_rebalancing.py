"""`convert(rebalance=True)`. tests/models/families checks the logits of every family."""

import re

import numpy as np
import pytest

import q7x2
from q7x2.calibration.rebalancing import Rebalancing, rotate
from q7x2.conversion.batch.jobs import read_jobs
from q7x2.io.gguf.rebalanced import KEY
from tests.support.adapters import write_adapter
from tests.support.calibration import PROSE
from tests.support.conversion import TOKENS, keys_of
from tests.support.encoders import write_encoder
from tests.support.families import bound, rewritten
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.rebalancing import randomly_rebalanced
from tests.support.tiny import reference_logits
from tests.support.vision import noise
from tests.support.vision import vision_folder as vision_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*fall back")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE * 4, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def rebalanced(tiny_llama, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("rebalanced") / "model.gguf"
    planned = q7x2.convert(tiny_llama, path, "F32", calibrate=text, rebalance=True, dry_run=True)
    q7x2.convert(tiny_llama, path, "F32", calibrate=text, chunks=2, rebalance=True)
    assert path.stat().st_size == planned.size
    return path


def unbalanced(tensors):
    """The same function, with a few strong channels whose weights are too small to round well."""
    for name, values in tensors.items():
        if name.endswith("layernorm.weight"):
            values[::16] *= 16
        elif re.search(r"[qkv]_proj|input_linear|router", name):
            values[..., ::16] /= 16
    return tensors


def test_the_file_has_other_weights_and_the_same_logits(rebalanced, tiny_llama):
    expected, model = reference_logits(tiny_llama, TOKENS), q7x2.load(rebalanced)
    assert relative_error(q7x2.forward(model, TOKENS), expected) < 1e-4
    assert relative_error(llama_cpp_logits(rebalanced, TOKENS), expected) < 1e-2
    assert len(model.spec.rebalancing) == 16
    old, new = bound(tiny_llama).tensors, bound(rebalanced).tensors
    assert not any(np.allclose(old[name].floats(), new[name].floats(), 0.01) for name in old)


@pytest.mark.parametrize("size", [48, 576])
def test_a_rotation_is_orthogonal_and_spreads_every_channel(size):
    matrix = rotate(np.eye(size, dtype=np.float32), size=size)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
    assert np.square(matrix).max() < 2.001 / size


@pytest.mark.parametrize(
    ("name", "others", "is_rotated"),
    [
        ("llama3", [], True),
        ("qwen3_moe", [], True),
        ("nemotron_moe", [], True),
        ("gemma3", [], False),
        ("llama3", ["blk.9.nextn.eh_proj.weight"], False),
        ("llama3", ["v.blk.0.attn_q.weight"], False),
    ],
)
def test_the_stream_is_rotated_only_where_nothing_else_uses_it(name, others, is_rotated, folder_of):
    bindings = bound(folder_of(name))
    assert Rebalancing(bindings.spec, [*bindings.tensors, *others]).rotates_stream == is_rotated


def test_an_encoder_keeps_its_states(tmp_path):
    q7x2.convert(write_encoder(tmp_path / "bert", "bert"), old := tmp_path / "old.gguf", "F32")
    new, tokens = (
        randomly_rebalanced(old, tmp_path / "new.gguf"),
        random_tokens(1, 9, vocab_size=50),
    )
    found, expected = (q7x2.forward(q7x2.load(path), tokens) for path in (new, old))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.slow
def test_it_halves_the_error_of_a_routed_model_with_strong_channels(tiny_routed, text, tmp_path):
    source = rewritten(tiny_routed, tmp_path / "source", tensors=unbalanced)
    expected = reference_logits(tiny_routed, TOKENS)
    assert relative_error(reference_logits(source, TOKENS), expected) < 1e-5
    settings = {"calibrate": text, "chunks": 4, "pure": True, "overwrite": True}
    # In Q4_0 this tied embedding, which rebalancing leaves alone, would be most of the error.
    settings["embedding_type"] = "F32"
    plain, better = (
        q7x2.convert(source, tmp_path / "out.gguf", "Q4_0", rebalance=choice, **settings)
        for choice in (False, True)
    )
    assert better.formats == plain.formats
    assert better.kl_divergence < plain.kl_divergence / 2


def test_the_sources_adapters_are_refused_and_its_own_fit(rebalanced, tiny_llama, tmp_path):
    model, source = q7x2.load(rebalanced), q7x2.load(tiny_llama)
    q7x2.Lora.init(source).save(old := tmp_path / "old.gguf")
    q7x2.Lora.init(model).save(own := tmp_path / "own.gguf")
    write_adapter(tiny_llama, peft := tmp_path / "peft")
    for adapter in (old, peft):
        with pytest.raises(q7x2.ArgumentError, match="converted with --rebalance"):
            q7x2.Lora.load(adapter, base=tiny_llama).apply(model)
        with pytest.raises(q7x2.ArgumentError, match="converted with --rebalance"):
            q7x2.convert(rebalanced, tmp_path / "merged.gguf", "F32", lora=adapter)
    with pytest.raises(q7x2.ArgumentError, match="made for a rebalanced model"):
        q7x2.Lora.load(own).apply(source)
    q7x2.save(q7x2.Lora.load(own).merge(model), saved := tmp_path / "saved.gguf")
    assert q7x2.load(saved).spec.rebalancing == model.spec.rebalancing


def test_the_sources_imatrix_is_refused_and_its_own_fits(rebalanced, tiny_llama, tmp_path):
    old, own = (q7x2.collect_imatrix(q7x2.load(each), TOKENS) for each in (tiny_llama, rebalanced))
    own.merge(own).save(path := tmp_path / "imatrix.gguf")
    with pytest.raises(q7x2.ArgumentError, match="converted with --rebalance"):
        q7x2.convert(rebalanced, tmp_path / "out.gguf", "Q8_0", old)
    with pytest.raises(q7x2.ArgumentError, match="made for a rebalanced model"):
        q7x2.convert(tiny_llama, tmp_path / "out.gguf", "Q8_0", path)
    with pytest.raises(q7x2.ArgumentError, match="cannot be merged"):
        old.merge(own)
    q7x2.convert(rebalanced, out := tmp_path / "out.gguf", "Q8_0", path)
    assert keys_of(out)[KEY] == keys_of(rebalanced)[KEY]


def test_wrong_requests_are_named_and_leave_nothing(rebalanced, tiny_llama, tmp_path):
    q7x2.convert(tiny_llama, packed := tmp_path / "packed.gguf", "Q8_0")
    for source, options, cause in [
        (rebalanced, {}, "rebalanced already"),
        (packed, {}, "Q8_0 already"),
        (tiny_llama, {"imatrix": q7x2.Imatrix()}, "Leave out the imatrix"),
    ]:
        with pytest.raises(q7x2.ArgumentError, match=cause):
            q7x2.convert(source, tmp_path / "out.gguf", "Q8_0", rebalance=True, **options)
    assert list(tmp_path.iterdir()) == [packed]


@pytest.mark.slow
def test_a_tower_is_written_to_fit_and_the_sources_is_refused(vision_folder, text, tmp_path):
    folder, path, mmproj = vision_folder("qwen35"), tmp_path / "model.gguf", tmp_path / "mm.gguf"
    q7x2.convert(folder, path, "F32", mmproj=mmproj, calibrate=text, chunks=2, rebalance=True)
    bindings, tokenizer = bound(folder), q7x2.load_tokenizer(folder)
    assert Rebalancing(bindings.spec, bindings.tensors).rotates_stream

    def logits(source, tower):
        model, tower = q7x2.load(source), q7x2.load_tower(tower)
        prompt = q7x2.image_prompt(model, tower, tokenizer, "What is it?", [noise(75, 50)])
        return q7x2.forward(model, **prompt.arguments())

    assert relative_error(logits(path, mmproj), logits(folder, folder)) < 1e-4
    with pytest.raises(q7x2.ArgumentError, match="vision tower does not fit"):
        logits(path, folder)


def test_a_job_file_asks_for_it(tmp_path):
    (path := tmp_path / "jobs.toml").write_text(
        'rebalance = true\n[[models]]\nsource = "m.gguf"\ntext = "a.txt"\nquants = ["Q4_0", "BF16"]'
    )
    quantized, floats = read_jobs(path)
    assert (quantized.options, quantized.imatrix) == (
        {"rebalance": True, "calibrate": ["self"]},
        None,
    )
    assert not floats.options
