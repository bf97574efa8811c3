import json
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import q7x2
from q7x2.cli import main
from q7x2.models.spec import ModelSpec
from q7x2.quants.formats import GGUF_FORMATS
from q7x2.quants.formats.table import BLOCKS
from q7x2.reports.describe import _ACTIVATION_FORMATS
from q7x2.reports.facts import spec_facts
from tests.support.containers import raw_gguf, reference_gguf
from tests.support.tiny import write_tiny_model

Q8_0 = gguf.GGMLQuantizationType.Q8_0
HOSTILE = "<script>alert(1)</script>\x1b[2J\x9b\u202e\nReady to run  yes"


def edited(source, target, change=lambda tensors: None, **settings):
    shutil.copytree(source, target)
    tensors = load_file(target / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | settings))
    return target


def write_llama_gguf(path, **replaced):
    """One layer of width 32 with a tied head, written by the gguf package."""

    def setup(writer):
        writer.add_block_count(1)
        writer.add_context_length(64)
        writer.add_embedding_length(32)
        writer.add_feed_forward_length(32)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_token_list([f"t{number}" for number in range(32)])

    packed = gguf.quantize(np.ones((32, 32), np.float32), Q8_0), "Q8_0"
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors = {f"blk.0.{name}.weight": packed for name in matrices}
    tensors["token_embd.weight"] = np.ones((32, 32), np.float16)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(32, np.float32)
    return reference_gguf(path, tensors | replaced, setup=setup)


def inspect_json(capsys, *arguments):
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_folder(tiny_llama, capsys):
    stored = load_file(tiny_llama / "model.safetensors")
    weights = sum(array.size for array in stored.values())
    expected = {
        "architecture": "llama",
        "vocab_size": 320,
        "context_length": 1024,
        "width": 64,
        "layer_count": 2,
        "expert_count": 0,
        "attention": ["grouped-query, 2 heads of 32 over 1 KV head, RoPE (base 10,000)"],
        "feed_forward": ["dense SwiGLU of width 96"],
        "biased_projections": 0,
        "embedding": "model.embed_tokens.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
        "output_tied": False,
        "cache_bytes_per_token": {"float32": 512, "bfloat16": 256, "Q8_0": 136, "Q4_0": 72},
        "tensor_count": 21,
        "file_count": 1,
        "file_bytes": (tiny_llama / "model.safetensors").stat().st_size,
        "formats": {
            "F32": {"tensors": 21, "weights": weights, "bytes": 4 * weights, "bits_per_weight": 32}
        },
        "has_tokenizer": True,
        "has_index": False,
        "ready": True,
        "missing": [],
        "check": None,
    }
    report = inspect_json(capsys, tiny_llama)
    assert {key: report[key] for key in expected} == expected
    with q7x2.open_checkpoint(tiny_llama) as checkpoint:
        assert q7x2.describe(checkpoint).to_dict() == report
        assert checkpoint["model.norm.weight"].shape == (64,)  # it is left open


def test_a_gguf_as_text(tmp_path, capsys):
    assert main(["inspect", str(write_llama_gguf(tmp_path / "model.gguf"))]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "Head token_embd.weight (tied to the embedding)",
        "Attention multi-head, 1 head of 32, RoPE (base 10,000)",
        "Files 11 tensors in 1 gguf file",
        "Tokenizer present",
        "Q8_0 7 7,168 7,616 8.50",
        "F16 1 1,024 2,048 16.00",
        "Total 11 8,288 10,048 9.70",
        "Ready to run yes",
    } <= set(lines)


def test_a_loaded_model_agrees_with_its_source_and_its_cache(tiny_routed):
    model = q7x2.load(tiny_routed)
    loaded, stored = q7x2.describe(model, check=True), q7x2.describe(tiny_routed)
    for report in (loaded, stored):
        assert (report.expert_count, report.output_tied, report.ready) == (4, True, True)
        assert report.feed_forward == ["4 routed SwiGLU experts of width 96, 2 per token"]
    assert loaded.head == "token_embd.weight"
    assert loaded.tensor_bytes == model.nbytes
    assert loaded.weight_count == loaded.check.values_read == stored.weight_count
    for storage, size in stored.cache_bytes_per_token.items():
        cache = jax.eval_shape(lambda s=storage: q7x2.init_cache(model, 1, 32, dtype=s)._stores)
        assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) == 32 * size


def test_biases_and_shards(tmp_path):
    folder = write_tiny_model(tmp_path, "llama", attention_bias=True)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "tokenizer.json").unlink()
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    report = q7x2.describe(folder)
    assert (report.biased_projections, report.file_count) == (8, 2)
    assert (report.has_index, report.has_tokenizer) == (True, False)


def test_layouts_follow_the_spec():
    rope = q7x2.Rope(16, 1e6, factor=32, yarn=q7x2.Yarn(4096))
    local = q7x2.Attention(4, 2, 32, rope, window=128, sinks=True)
    mixers = [local, local, q7x2.DeltaRule(2, 4, 8), q7x2.Attention(4, 4, 64, gated=True), local]
    mixers.append(replace(local, borrows=4))
    routed = q7x2.Routed(8, 2, 16, "gelu", shared=q7x2.Dense(24), shared_gate=True)
    layers = tuple(q7x2.LayerSpec(64, mixer, q7x2.Dense(96, "gelu"), routed) for mixer in mixers)
    facts = spec_facts(ModelSpec("any", 10, 10, layers))
    windowed = (
        "grouped-query, 4 heads of 32 over 2 KV heads, sliding window of 128, "
        "RoPE (base 1,000,000, on 16 of 32, YaRN x32), learned sinks"
    )
    assert facts["attention"] == [
        f"layers 0-1, 4: {windowed}",
        "layer 2: gated delta-rule linear attention, 4 value heads of 8 over 2 key heads, "
        "convolution over 4 tokens",
        "layer 3: multi-head, 4 heads of 64, no rotary positions, gated output",
        f"layer 5: {windowed}, keys and values of layer 4",
    ]
    assert facts["feed_forward"] == [
        "dense gated GELU of width 96 beside 8 routed gated GELU experts of width 16, "
        "2 per token, a gated shared expert of width 24"
    ]
    assert facts["cache_bytes_per_token"]["bfloat16"] == 2 * 2 * (3 * 2 * 32 + 4 * 64)
    assert facts["cache_bytes_per_token_past_window"]["bfloat16"] == 2 * 2 * 4 * 64
    assert facts["state_bytes_per_sequence"] == 4 * (4 * 8 * 8 + 3 * 64)


def test_every_missing_and_misshapen_tensor_is_named(tiny_llama, tmp_path):
    gone = [name for name in load_file(tiny_llama / "model.safetensors") if ".layers.1." in name]

    def damage(tensors):
        for name in gone:
            del tensors[name]
        tensors["model.norm.weight"] = np.ones(3, np.float32)

    report = q7x2.describe(edited(tiny_llama, tmp_path / "model", damage))
    assert not report.ready
    assert sorted(report.missing) == sorted(gone)
    assert all(name in str(report) and name in report._repr_html_() for name in gone)
    assert report.problems == ["Tensor 'model.norm.weight' has shape (3,) where (64,) is needed."]
    assert report.final_norm == "model.norm.weight"


def test_a_vision_tower_is_reported_beside_a_ready_text_model(tiny_llama, tmp_path):
    tower = {"vision_tower.patch.weight": np.ones((2, 2), np.float32)}
    report = q7x2.describe(edited(tiny_llama, tmp_path / "model", lambda t: t.update(tower)))
    assert (report.ready, report.skipped) == (True, list(tower))
    assert report.unsupported == ["The vision tower is not run, only the text model."]


def test_an_encoder_of_an_unknown_family(tmp_path):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ErnieConfig(num_hidden_layers=3, **sizes)
    transformers.ErnieModel(config).save_pretrained(tmp_path)
    report = q7x2.describe(tmp_path, check=True)
    assert (report.architecture, report.layer_count, report.width) == ("ernie", 3, 8)
    assert report.embedding == "embeddings.word_embeddings.weight"
    assert report.biased_projections == 3 * 6 + 1
    assert (report.head, report.output_tied) == (None, None)
    assert not report.ready
    assert "'ernie'" in report.unsupported[0]
    assert report.check.values_read == report.weight_count


def test_a_folder_without_a_config(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "model.safetensors", tmp_path)
    report = q7x2.describe(tmp_path)
    assert (report.architecture, report.vocab_size, report.layer_count) == (None, 320, 2)
    assert (report.head, report.output_tied, report.ready) == ("lm_head.weight", False, False)
    assert "config.json" in report.problems[0]


def test_formats_that_cannot_run(tmp_path):
    assert set(BLOCKS) - set(GGUF_FORMATS) == set(_ACTIVATION_FORMATS)
    odd = {"blk.0.ffn_up.weight": np.ones((32, 32), np.int8)}
    report = q7x2.describe(write_llama_gguf(tmp_path / "model.gguf", **odd))
    assert not report.ready
    assert "I8: 1 tensor, such as 'blk.0.ffn_up.weight'" in report.unsupported[0]

    (tmp_path / "new.gguf").write_bytes(raw_gguf((), [(b"w", (32,), 999, 0)], bytes(64)))
    assert q7x2.describe(tmp_path / "new.gguf", check=True).check.unread == ["w"]


def test_packed_safetensors_count_their_scales(tmp_path):
    parts = {"w_blocks": np.zeros((4, 2, 16), np.uint8), "w_scales": np.ones((4, 2), np.uint8)}
    save_file(parts, tmp_path / "model.safetensors")
    report = q7x2.describe(tmp_path).to_dict()
    assert report["tensor_count"] == 2
    assert report["formats"] == {
        "MXFP4": {"tensors": 1, "weights": 256, "bytes": 136, "bits_per_weight": 4.25}
    }


def test_check_counts_values_in_floats_and_in_blocks(tmp_path, capsys):
    blocks = gguf.quantize(np.ones((32, 32), np.float32), Q8_0)
    blocks[5, :2] = np.array([np.inf], np.float16).view(np.uint8)
    norm = np.array([np.nan, -np.inf] + [1] * 30, np.float32)
    faults = {"blk.0.ffn_up.weight": (blocks, "Q8_0"), "output_norm.weight": norm}
    path = write_llama_gguf(tmp_path / "model.gguf", **faults)
    assert main(["inspect", str(path), "--check", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["check"] == {
        "tensors_read": 11,
        "values_read": 8288,
        "non_finite": {"blk.0.ffn_up.weight": 32, "output_norm.weight": 2},
        "unread": [],
        "all_zero": [],
        "faults": ["There is no tokenizer: tokenizer.ggml.model is missing."],
    }
    sound = q7x2.describe(write_llama_gguf(tmp_path / "sound.gguf"), check=True)
    assert "read 8,288 values in 11 tensors: all finite" in str(sound)


def test_importance_matrices_are_known_by_content(tmp_path, capsys):
    def setup(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["wiki.txt"])
        writer.add_uint32("imatrix.chunk_count", 3)
        writer.add_uint32("imatrix.chunk_size", 512)

    tensors = {
        "blk.0.ffn_up_exps.weight.in_sum2": np.array([[2, 6], [0, 0]], np.float32),
        "blk.0.ffn_up_exps.weight.counts": np.array([[2], [0]], np.float32),
    }
    path = reference_gguf(tmp_path / "new.dat", tensors, setup=setup)
    report = inspect_json(capsys, path, "--check")
    assert (report["datasets"], report["chunk_count"]) == (["wiki.txt"], 3)
    assert (report["experts"], report["experts_reached"]) == (2, 1)
    assert (report["entries"][0]["mean"], report["check"]["values_read"]) == (2, 4)
    assert q7x2.describe(q7x2.Imatrix.load(path)).entries == report["entries"]

    legacy = struct.pack("<ii1sii2f", 1, 1, b"w", 2, 2, 2, 10)
    (tmp_path / "old.gguf").write_bytes(legacy)
    assert "w 2 1,024 3 5" in " ".join(str(q7x2.describe(tmp_path / "old.gguf")).split())
    (tmp_path / "cut.dat").write_bytes(legacy[:-2])
    with pytest.raises(q7x2.SourceError, match="cut off"):
        q7x2.describe(tmp_path / "cut.dat")


@pytest.mark.parametrize("settings", [{}, {"model_type": HOSTILE}])
def test_names_from_a_file_are_neither_markup_nor_control_codes(
    tiny_llama, tmp_path, capsys, settings
):
    extra = {prefix + HOSTILE: np.full(1, np.nan, np.float32) for prefix in ("", "vision.")}
    folder = edited(tiny_llama, tmp_path / "<b>", lambda tensors: tensors.update(extra), **settings)
    report = q7x2.describe(folder, check=True)
    main(["inspect", str(folder), "--check"])
    main(["inspect", str(folder), "--check", "--json"])
    for text in (str(report), repr(report), report._repr_html_(), capsys.readouterr().out):
        assert "alert(1)" in text
        assert text.replace("\n", "").isprintable()
        assert "\nReady to run  yes" not in text

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(report._repr_html_())
    assert tags == {"div", "h4", "table", "tr", "th", "td"}


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "notes.gguf").write_text("These are not weights.")
    with pytest.raises(q7x2.SourceError, match="GGUF"):
        q7x2.describe(tmp_path / "notes.gguf")
    with pytest.raises(q7x2.ArgumentError, match="not int"):
        q7x2.describe(3)


def test_inspect_never_imports_jax(tiny_routed, tmp_path):
    packed = {"w_blocks": np.zeros((4, 2, 16), np.uint8), "w_scales": np.ones((4, 2), np.uint8)}
    save_file(packed, tmp_path / "model.safetensors")
    script = """
import sys, q7x2.models.recipes
from q7x2.cli import main
assert [main(["inspect", source]) for source in sys.argv[1:]] == [0, 0, 0]
assert not {"jax", "ml_dtypes"} & sys.modules.keys()
assert q7x2.quants.decode.__name__ == "decode"
"""
    sources = [tiny_routed, write_llama_gguf(tmp_path / "model.gguf"), tmp_path]
    done = subprocess.run([sys.executable, "-c", script, *sources], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
