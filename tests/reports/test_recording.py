import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import q7x2
from q7x2.cli import main

PROMPT, NEXT = [5, 17, 200, 31, 8], 99


@pytest.fixture(scope="module")
def model(tiny_llama):
    return q7x2.load(tiny_llama)


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    q7x2.dump(model, PROMPT, folder, steps=[NEXT], quiet=True)
    return folder


def read(path):
    sidecar = json.loads(path.with_suffix(".json").read_text())
    dtype = {"float32": "<f4", "uint8": "u1"}[sidecar["dtype"]]
    return np.fromfile(path, dtype).reshape(sidecar["shape"])


def test_values_are_those_of_transformers(sound, tiny_llama):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    with torch.no_grad():
        result = reference(torch.tensor([[*PROMPT, NEXT]]), output_hidden_states=True)
    for name, expected in {
        "token_embd.output": result.hidden_states[0],
        "output_layer00": result.hidden_states[1],
        "output.output": result.logits,
    }.items():
        steps = [read(sound / f"q7x2_{name}_pos{position}.bin") for position in (0, 5)]
        np.testing.assert_allclose(np.concatenate(steps), expected[0], atol=1e-4)
    pages = read(sound / "q7x2_cache.v_layer01_pos5.bin")
    assert pages.shape == (1, 1, 16, 32)
    values = result.past_key_values.layers[1].values[0]
    np.testing.assert_allclose(pages[:, 0, :6], values, atol=1e-4)


def test_sidecars_give_the_order_of_computation(sound):
    sidecars = [json.loads(path.read_text()) for path in sound.glob("*.json")]
    sidecars.sort(key=lambda sidecar: sidecar["order"])
    assert sidecars[0] == {
        "version": 1,
        "tap": "token_embd.output",
        "layer": None,
        "position": 0,
        "order": 0,
        "count": len(list(sound.glob("*.bin"))),
        "tokens": PROMPT,
        "shape": [5, 64],
        "dtype": "float32",
        "source_dtype": "float32",
    }
    order = [(sidecar["position"], sidecar["tap"]) for sidecar in sidecars]
    names = ["blk.0.attn_q.input", "blk.0.ffn_down.input", "blk.0.output", "blk.1.attn_q.input"]
    marks = [order.index((position, name)) for position in (0, 5) for name in names]
    assert marks == sorted(marks)


def test_diff_finds_the_layer_of_a_corrupted_weight(sound, tiny_llama, tmp_path, capsys):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][7, 3] += 0.1
    save_file(tensors, folder / "model.safetensors")
    q7x2.dump(q7x2.load(folder), PROMPT, tmp_path / "bad", steps=[NEXT], quiet=True)

    first = q7x2.diff(sound, tmp_path / "bad").first
    assert (first.tap, first.layer, first.position) == ("blk.1.ffn_up.output", 1, 0)
    inputs = read(sound / "q7x2_ffn_up.input_layer01_pos0.bin")
    assert first.max_error == pytest.approx(0.1 * np.abs(inputs[:, 3]).max(), rel=1e-3)
    assert main(["diff", str(sound), str(tmp_path / "bad")]) == 1
    assert "First divergence: blk.1.ffn_up.output at position 0" in capsys.readouterr().out
    assert main(["diff", str(sound), str(sound)]) == 0


def test_packed_pages_are_gguf_blocks(model, sound, tmp_path, capsys):
    paths = q7x2.dump(model, PROMPT, tmp_path, taps="blk.0.cache.*", steps=0, cache_dtype="Q8_0")
    names = [f"q7x2_cache.{part}_layer00_pos0.u8.bin" for part in "kv"]
    assert [path.name for path in paths] == names
    assert capsys.readouterr().err.splitlines() == [
        f"q7x2: dumped blk.0.cache.{part} uint8[1, 1, 16, 34] to {path}"
        for part, path in zip("kv", paths, strict=True)
    ]
    values = gguf.dequantize(read(paths[1]), gguf.GGMLQuantizationType.Q8_0)
    exact = read(sound / "q7x2_attn_v.output_layer00_pos0.bin")
    np.testing.assert_allclose(values[0, 0, :5], exact, atol=np.abs(exact).max() / 127)
    assert all(1e-3 < tap.error < 1e-2 for tap in q7x2.diff(sound, tmp_path).taps)


def test_the_command_decodes_greedily(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("Q7X2_DUMP_DIR", str(tmp_path / "default"))
    tokenizer = q7x2.load_tokenizer(tiny_llama)
    text = next(t for n in range(1, 9) if len(tokenizer.encode(t := "q7x2q7x2"[:n])) == 5)
    assert main(["dump", str(tiny_llama), "-p", text, "-q"]) == 0
    logits = read(tmp_path / "default" / "q7x2_output.output_pos0.bin")
    sidecar = json.loads((tmp_path / "default" / "q7x2_output_layer01_pos5.json").read_text())
    assert sidecar["tokens"] == [logits[-1].argmax()]

    assert main(["dump", str(tiny_llama), "-p", text, "-o", str(tmp_path / "own"), "-n", "0"]) == 0
    assert {path.name.rpartition("_")[2] for path in (tmp_path / "own").iterdir()} == {
        "pos0.bin",
        "pos0.json",
    }


def test_a_dump_is_replaced_whole_or_not_at_all(model, sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "dump")
    (folder / "notes.txt").write_text("mine")
    before = sorted(folder.iterdir())
    with pytest.raises(q7x2.OutputError, match="holds a dump already"):
        q7x2.dump(model, PROMPT, folder)
    with pytest.raises(q7x2.ArgumentError, match=r"No tap matches 'blk\.9\.cache\.k'"):
        q7x2.dump(model, PROMPT, folder, taps="blk.9.cache.k", overwrite=True)
    assert sorted(folder.iterdir()) == before

    paths = q7x2.dump(model, PROMPT, folder, steps=0, overwrite=True, quiet=True)
    sidecars = [path.with_suffix(".json") for path in paths]
    assert set(folder.iterdir()) == {*paths, *sidecars, folder / "notes.txt"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folder": None}, "Q7X2_DUMP_DIR"),
        ({"prompt": []}, "empty"),
        ({"prompt": "text"}, "token ids"),
        ({"steps": -1}, "steps"),
        ({"steps": [320]}, "Token id"),
        ({"steps": 2000}, "context"),
        ({"taps": []}, "patterns"),
    ],
)
def test_bad_arguments(model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.delenv("Q7X2_DUMP_DIR", raising=False)
    with pytest.raises(q7x2.Error, match=message):
        q7x2.dump(model, **{"prompt": PROMPT, "folder": tmp_path} | arguments)
    assert not list(tmp_path.iterdir())


def test_a_window_dumps_the_page_of_its_ring_that_was_written(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    windowed = config | {"model_type": "mistral", "sliding_window": 8}
    (folder / "config.json").write_text(json.dumps(windowed))
    taps = ["blk.0.attn_v.output", "blk.0.cache.v"]
    paths = q7x2.dump(q7x2.load(folder), range(20), tmp_path / "dump", taps=taps, steps=0)
    values, ring = map(read, paths)
    np.testing.assert_array_equal(ring[0, 0], np.roll(values[4:], 4, axis=0))
