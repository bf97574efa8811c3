"""Knowing before starting: dry runs, headers from the Hub, and the room on the disk."""

import json
import math
import shutil
from unittest.mock import Mock

import pytest

import q7x2
from q7x2.cli import main
from tests.support import packed
from tests.support.adapters import write_adapter
from tests.support.containers import raw_safetensors, reference_gguf
from tests.support.families import rewritten
from tests.support.hub import DOWN

WEIGHTS = "model.safetensors"


@pytest.fixture
def published(tiny_llama, hub):
    shutil.copytree(tiny_llama, hub.remote, dirs_exist_ok=True)
    return hub


def write_70b(folder):
    """Llama 3.3 70B's files, with holes for its weights and its vocabulary."""
    width, inner, vocabulary = 8192, 28672, 128256
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (1024, width) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
    shapes = {f"model.layers.{i}.{name}": shape for i in range(80) for name, shape in layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    names, index = list(shapes := shapes | {"model.norm": (width,)}), {}
    for shard in range(30):
        file, header, end = f"model-{shard + 1:05}-of-00030.safetensors", {}, 0
        for name in names[shard::30]:
            start, end = end, end + 2 * math.prod(shapes[name])
            entry = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
            header[f"{name}.weight"], index[f"{name}.weight"] = entry, file
        with (folder / file).open("wb") as stream:
            stream.truncate(stream.write(raw_safetensors(header)) + end)
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": inner}
    config |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with (folder / "tokenizer.json").open("wb") as stream:
        stream.truncate(17_209_920)


def test_inspecting_a_sharded_70b_reads_only_its_headers(hub):
    write_70b(hub.remote)
    report = q7x2.describe("owner/name")
    assert (report.ready, report.has_tokenizer, report.weight_count) == (True, True, 70_553_706_496)
    assert report.file_bytes == sum(f.stat().st_size for f in hub.remote.glob("*.safetensors"))
    assert hub.fetched == {"config.json", "model.safetensors.index.json"}
    assert hub.sent < 3e6


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_split_gguf_with_a_long_header_is_described_as_on_disk(serves_ranges, hub):
    def setup(writer):
        writer.add_token_list([f"token {number}" for number in range(70_000)])

    reference_gguf(hub.remote / "m-Q8_0.gguf", setup=setup, split_max_tensors=3)
    hub.serves_ranges = serves_ranges
    found, expected = (q7x2.describe(each).to_dict() for each in ("owner/name:Q8_0", hub.remote))
    assert found.keys() - {key for key in found if found[key] == expected[key]} <= {
        "source",
        "problems",
    }
    assert not list(hub.remote.parent.glob("cache/**/*.gguf"))


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_stored_head_is_compared_by_a_few_rows(is_copy, tiny_llama, hub):
    def head(old):
        return old | {"lm_head.weight": old["model.embed_tokens.weight"]} if is_copy else old

    rewritten(tiny_llama, hub.remote, lambda old: old | {"tie_word_embeddings": True}, head)
    assert (q7x2.describe("owner/name").output_tied, WEIGHTS in hub.fetched) == (is_copy, False)


def test_a_dry_run_needs_no_output_and_no_weights(published, out, capsys):
    assert main(["convert", "owner/name", "--quant", "Q8_0", "--dry-run", "--json"]) == 0
    forecast = json.loads(capsys.readouterr().out)
    assert (forecast["files"], WEIGHTS in published.fetched) == ([], False)
    assert forecast["download"] == (published.remote / WEIGHTS).stat().st_size
    result = q7x2.convert("owner/name", out, "Q8_0")
    assert forecast["size"] == forecast["disk_space"] == out.stat().st_size
    assert (forecast["formats"], result.peak_memory) == (result.formats, None)

    published.failure = DOWN
    assert main(["convert", "owner/name", "--quant", "Q8_0", "--dry-run"]) == 0
    *_, last, time = capsys.readouterr().out.splitlines()
    assert forecast["seconds"] > 0
    assert (time[:16], result.seconds) == ("Takes about 0:00", None)
    assert f"{forecast['peak_memory'] / 1e6:.0f} MB of memory" in last
    assert "download" not in last


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", [packed.MODELOPT_FP4, packed.gptq(sym=True)])
def test_a_repack_is_forecast_from_headers(scheme, wide, hub, tmp_path):
    folder, _ = packed.write_model(wide, tmp_path / "packed", scheme)
    shutil.copytree(folder, hub.remote, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="are taken to"):
        remote = q7x2.convert("owner/name", quant="COPY", dry_run=True)
    assert hub.sent < (folder / WEIGHTS).stat().st_size / 4
    assert remote.formats == q7x2.convert(folder, quant="COPY", dry_run=True).formats


def test_an_adapter_on_the_hub_is_fetched_only_by_the_real_run(tiny_llama, hub, out):
    sums = write_adapter(tiny_llama, hub.remote)
    forecast = q7x2.convert(tiny_llama, quant="F32", lora="owner/name", dry_run=True)
    assert hub.fetched == {"adapter_config.json"}
    assert forecast.download == (hub.remote / "adapter_model.safetensors").stat().st_size
    assert q7x2.convert(tiny_llama, out, "F32", lora="owner/name").size == forecast.size
    with q7x2.open_checkpoint(out) as file:
        assert file.metadata["q7x2.adapter.commit"] == "a" * 40
        expected = sums["model.layers.0.mlp.down_proj.weight"]
        assert file["blk.0.ffn_down.weight"] == pytest.approx(expected, abs=1e-6)


def test_a_dry_run_for_a_size_runs_no_model(wide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = q7x2.convert(wide, quant="Q4_K_M", dry_run=True)  # reads a few rows, to look for a grid
    monkeypatch.setattr("q7x2.io.container.StoredTensor.read", None)
    with pytest.warns(UserWarning, match="formats are a guess"):
        sized = q7x2.convert(wide, size="700KB", dry_run=True)
    assert 690_000 < sized.size <= 700_000
    assert sized.peak_memory > plain.peak_memory
    assert sized.disk_space > 2 * sized.size
    assert not list(tmp_path.iterdir())


def test_what_must_fail_does_so_before_the_weights_are_fetched(published, out):
    for options, message in [
        ({"override_kv": ["general.name=int:1"]}, "has the type str"),
        ({"quant": "IQ2_XS", "tensor_types": {"attn": "IQ4_NL"}, "calibrate": "x.txt"}, "x.txt"),
        ({"size": 1000}, "smallest possible size"),
    ]:
        with pytest.raises(q7x2.Error, match=message):
            q7x2.convert("owner/name", out, **options)
    rewritten(published.remote, published.remote, lambda old: old | {"model_type": "novel"})
    published.commits["main"] = "b" * 40
    for start in (lambda source: q7x2.convert(source, out), q7x2.load):
        with pytest.raises(q7x2.UnsupportedError, match="architecture 'novel'"):
            start("owner/name")
    assert WEIGHTS not in published.fetched


def test_too_little_disk_stops_a_run_at_its_start(published, tiny_llama, out, monkeypatch):
    size = q7x2.convert(tiny_llama, quant="F16", dry_run=True).size
    usage = Mock(free=size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(q7x2.OutputError, match=r"needs 0\.\d+ MB of disk space in .*out"):
        q7x2.convert(tiny_llama, out, "F16")
    with pytest.warns(UserWarning, match="disk space"):
        q7x2.convert(tiny_llama, out, "F16", dry_run=True)
    usage.free = size + 1000  # enough for the file, but not for the download or for calibrating
    for source, options in [("owner/name", {}), (tiny_llama, {"calibrate": "self"})]:
        with pytest.raises(q7x2.OutputError, match="disk space"):
            q7x2.convert(source, out, "F16", **options)
    assert (list(out.parent.iterdir()), WEIGHTS in published.fetched) == ([], False)
    assert q7x2.convert(tiny_llama, out, "F16").size == size
