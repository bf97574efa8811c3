"""A PEFT adapter is its whole folder, and gives peft's results whether it is run or merged."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

import q7x2
from q7x2.cli import main
from q7x2.io.known_keys import ADAPTER_CONFIG
from q7x2.source import open_source
from tests.support.adapters import logits_in_peft, train_with_peft, write_adapter
from tests.support.conversion import TOKENS, keys_of, tensors_of
from tests.support.encoders import add_pooling, reference_states, write_encoder
from tests.support.families import folder_of, nested, rewritten  # noqa: F401 (a fixture)
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import relative_error
from tests.support.tiny import reference_logits, write_tiny_model
from tests.support.tokenizer import write_tiny_tokenizer
from tests.support.vision import vision_folder  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOME = sorted(set(TOKENS[0, :5].tolist()), reverse=True)
DORA, ROWS = {"use_dora": True}, {"trainable_token_indices": SOME}
STACKS = {"target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
# The family, the adapter's settings, and whether factors can express it.
VARIANTS = {
    "dora": ("llama", DORA | {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, True),
    "dora, tied": ("tied", DORA | {"target_modules": ["k_proj", "embed_tokens"]}, False),
    "dora by head": ("deepseek_v3", DORA | {"target_modules": ["kv_b_proj"]}, False),
    "rows": ("llama", {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": [7]}}, True),
    "rows, tied": ("tied", ROWS, False),
    "new rows": ("tied", {"trainable_token_indices": [322, *SOME], "vocab_size": 324}, False),
    "stacked experts": ("qwen3_moe", {}, True),
    "one stack, a router": ("mixtral", {"target_modules": ["w2", "gate"]}, False),
    "transposed stacks": ("gpt_oss", STACKS | {"target_modules": ["q_proj"]}, False),
    "a shared expert's gate": ("qwen3_next", {"target_modules": ["shared_expert_gate"]}, False),
}


@pytest.fixture
def base_of(tiny_llama, folder_of, tmp_path):  # noqa: F811
    def base(family):
        if family == "tied":
            return write_tiny_model(tmp_path / "base", "llama", tie_word_embeddings=True)
        return tiny_llama if family == "llama" else folder_of(family)

    return base


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


def test_every_setting_of_peft_is_placed():
    peft = pytest.importorskip("peft")
    assert not [x.name for x in dataclasses.fields(peft.LoraConfig) if x.name not in ADAPTER_CONFIG]


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIANTS)
def test_a_variant_gives_pefts_logits(case, base_of, tmp_path):
    family, settings, has_factors = VARIANTS[case]
    base, peft = base_of(family), tmp_path / "peft"
    expected = train_with_peft(base, peft, TOKENS, **settings)
    assert relative_error(reference_logits(base, TOKENS), expected[..., :320]) > 0.01
    if "vocab_size" in settings:
        write_tiny_tokenizer(peft, 324)
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft).files
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 2e-3
    models = [q7x2.load(open_source(base, peft))] if has_factors or family == "tied" else []
    models += [q7x2.Lora.load(peft).apply(q7x2.load(base))] if has_factors else []
    for model in models:
        assert relative_error(q7x2.forward(model, TOKENS), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "qwen3_moe", "mixtral", "gpt_oss"])
def test_peft_gives_the_logits_of_a_saved_adapter(family, base_of, tmp_path):
    base, random = base_of(family), np.random.default_rng(1)
    model = q7x2.load(base)
    adapter = q7x2.Lora.init(model, 4, "*", alpha=6)
    if family == "llama":  # with a rank of its own
        embedding = np.empty((2, 64)), np.empty((320, 2))
        adapter = dataclasses.replace(
            adapter, factors=adapter.factors | {"token_embd.weight": embedding}
        )
    adapter = jax.tree.map(lambda x: 0.1 * random.standard_normal(x.shape, "f4"), adapter)
    adapter.save_peft(folder := tmp_path / "peft", base=base)
    expected = logits_in_peft(base, folder, TOKENS)
    assert relative_error(reference_logits(base, TOKENS), expected) > 0.1
    again = q7x2.Lora.load(folder, base=base)
    assert again.factors.keys() == adapter.factors.keys()
    for each in [adapter, again] if family == "llama" else [adapter]:
        assert np.abs(q7x2.forward(each.apply(model), TOKENS) - expected).max() < 1e-3
    config = (folder / "adapter_config.json").read_text()
    assert (json.loads(config)["base_model_name_or_path"], "/" in config) == (None, False)


def test_saving_takes_a_gguf_base_and_refuses_the_wrong_call(tiny_llama, tiny_routed, tmp_path):
    adapter = q7x2.Lora.init(q7x2.load(tiny_llama), targets="blk.1.attn_q.weight")
    assert list(adapter.factors) == ["blk.1.attn_q.weight"]
    for path in (f"{tmp_path}/new/", tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(q7x2.ArgumentError, match=r"call save_peft\(folder, base=source\)"):
            adapter.save(path)
    with pytest.raises(q7x2.ArgumentError, match="for a llama model, not granitemoe"):
        adapter.save_peft(tmp_path / "new", base=tiny_routed)
    assert not list(tmp_path.iterdir())
    (gguf,) = q7x2.convert(tiny_llama, tmp_path / "base.gguf", "F32").files
    for name, base in {"a": tiny_llama, "b": gguf}.items():
        adapter.save_peft(tmp_path / name, base=base)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()
    with pytest.raises(q7x2.OutputError, match="already exists"):
        adapter.save_peft(tmp_path / "a", base=gguf)


def test_a_base_from_the_hub_is_named(tiny_llama, hub, tmp_path):
    shutil.copytree(tiny_llama, hub.remote, dirs_exist_ok=True)
    q7x2.Lora.init(q7x2.load(tiny_llama)).save_peft(tmp_path / "peft", base="owner/name")
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "owner/name"
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("has_vocabulary", [False, True])
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_templates_and_stop_tokens_apply_alike(kind, has_vocabulary, tiny_llama, tmp_path):
    base, peft = shutil.copytree(tiny_llama, tmp_path / "base"), tmp_path / "peft"
    (base / "generation_config.json").write_text('{"eos_token_id": 70}')
    (base / "additional_chat_templates").mkdir(exist_ok=True)
    (base / "additional_chat_templates/tool_use.jinja").write_text("The base's")
    write_adapter(base, peft)
    if has_vocabulary:
        write_tiny_tokenizer(peft, 300)  # the embedding has 20 more rows
    (peft / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (peft / "generation_config.json").write_text('{"eos_token_id": 77, "suppress_tokens": [9]}')
    if kind == "gguf":
        (base,) = q7x2.convert(base, tmp_path / "base.gguf", "F32").files
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft).files
    assert "tokenizer.chat_template.tool_use" not in keys_of(path)
    for source in (open_source(base, peft), open_source(path)):
        assert source.tokenizer.render_chat([{"role": "user", "content": "a"}]) == "Q: a"
        assert {70, 77} <= set(source.stop_tokens)
        assert (source.spec.suppressed_tokens, source.tokenizer.vocab_size) == ((9,), 320)
    assert open_source(base, peft).stop_tokens == open_source(path).stop_tokens


@pytest.mark.slow
def test_generate_replies_as_the_merged_file_does(tiny_llama, tmp_path, capsys):
    write_adapter(tiny_llama, peft := tmp_path / "peft")

    def reply(*source):
        assert (
            main(["generate", *map(str, source), "-p", "a", "-n", "6", "--precision", "exact"]) == 0
        )
        return capsys.readouterr().out

    before = reply(tiny_llama, "--lora", peft)
    (peft / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (path,) = q7x2.convert(tiny_llama, tmp_path / "merged.gguf", "F32", lora=peft).files
    assert reply(tiny_llama, "--lora", peft) == reply(path) != before


@pytest.mark.slow
def test_an_adapters_pooling_replaces_the_bases(tmp_path):
    base, peft = write_encoder(tmp_path / "bert", "bert"), tmp_path / "peft"
    sums, texts = write_adapter(base, peft, ["query"]), ["the quick brown fox"]
    by_hand = rewritten(base, tmp_path / "by-hand", tensors=lambda old: old | sums)
    first = np.asarray(reference_states(by_hand, texts)[0]).reshape(-1, 64)[0]
    add_pooling(base, "mean_tokens")
    add_pooling(peft, "cls_token", "Normalize")
    for source in (base, *q7x2.convert(base, tmp_path / "base.gguf", "F32").files):
        (path,) = q7x2.convert(source, tmp_path / "m.gguf", "F32", lora=peft, overwrite=True).files
        for each in (open_source(source, peft), open_source(path)):
            (found,) = q7x2.embed_texts(q7x2.load(each), each.tokenizer, texts)
            assert relative_error(found, first / np.linalg.norm(first)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {"target_modules": "all-linear"}),
        ("qwen35", {"target_modules": ["qkv", "linear_fc2"], "use_dora": True}),
        (
            "gemma4",
            {"target_modules": ["q_proj.linear"], "modules_to_save": ["embedding_projection"]},
        ),
    ],
)
def test_a_tower_is_that_of_pefts_merged_model(family, settings, vision_folder, tmp_path):  # noqa: F811
    base, peft, kind = (
        vision_folder(family),
        tmp_path / "peft",
        transformers.AutoModelForImageTextToText,
    )
    train_with_peft(base, peft, TOKENS % 256, kind=kind, **settings)
    tuned = pytest.importorskip("peft").PeftModel.from_pretrained(kind.from_pretrained(base), peft)
    tuned.merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "theirs"))
    for name, source, lora in [
        ("base", base, None),
        ("ours", base, peft),
        ("theirs", tmp_path / "theirs", None),
    ]:
        q7x2.convert(
            source, tmp_path / f"{name}.gguf", "F32", lora=lora, mmproj=tmp_path / f"{name}.mm"
        )
    assert tensors_of(tmp_path / "base.mm") != tensors_of(tmp_path / "ours.mm")
    for source in (open_source(tmp_path / "ours.mm"), open_source(tmp_path / "base.mm", peft)):
        for name, expected in q7x2.open_checkpoint(tmp_path / "theirs.mm").items():
            np.testing.assert_allclose(source.tower.tensors[name].floats(), expected, atol=1e-5)
    with pytest.raises(q7x2.UnsupportedError, match=r"changes the vision tower.*--mmproj"):
        q7x2.Lora.load(peft)


@pytest.mark.slow
def test_generate_applies_an_adapter_to_the_tower(vision_folder, tmp_path, capsys):  # noqa: F811
    base, peft, image = vision_folder("smolvlm"), tmp_path / "peft", tmp_path / "a.png"
    sums = write_adapter(base, peft, ["modality_projection.proj"], lora_alpha=400)
    old = load_file(base / "model.safetensors")
    sums = {name: old[name] + 100 * (total - old[name]) for name, total in sums.items()}
    by_hand = rewritten(base, tmp_path / "by-hand", tensors=lambda old: old | sums)
    Image.new("RGB", (16, 16), "teal").save(image)

    def reply(*source):
        flags = "-p", "a", "-n", 8, "--precision", "exact", "--image", image
        assert main(list(map(str, ["generate", *source, *flags]))) == 0
        return capsys.readouterr().out

    assert reply(base, "--lora", peft) == reply(by_hand) != reply(base)


def test_a_folder_given_twice_applies_its_own_adapter(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    sums = write_adapter(folder, folder)
    (path,) = q7x2.convert(folder, tmp_path / "merged.gguf", "F32", lora=folder).files
    found = q7x2.open_checkpoint(path)["blk.1.ffn_down.weight"]
    np.testing.assert_allclose(found, sums["model.layers.1.mlp.down_proj.weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("deepseek_v3", "lm_head", "output.weight"),
        ("deepseek_v3", "q_b_proj", "attn_q_b"),
        ("glm4_moe", "o_proj", "attn_output"),
    ],
)
def test_factors_that_llama_cpp_misreads_need_the_flag(family, module, name, base_of, tmp_path):
    write_adapter(base_of(family), peft := tmp_path / "peft", [module])
    path, adapter = tmp_path / "adapter.gguf", q7x2.Lora.load(peft)
    for write in (adapter.save, lambda path, **flags: q7x2.convert(peft, path, **flags)):
        with pytest.raises(q7x2.UnsupportedError, match=f"llama.cpp ignores.*{name}.*q7x2_only"):
            write(path)
        write(path, q7x2_only=True)
        assert q7x2.Lora.load(path).factors.keys() == adapter.factors.keys()
        path.unlink()


def test_a_bitsandbytes_base_gives_its_settings(tiny_llama, tmp_path):
    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = np.zeros((tensors[name].size // 2, 1), "u1")
            tensors[f"{name}.absmax"] = np.ones(4, "f4")
            tensors[f"{name}.quant_state.bitsandbytes__nf4"] = np.zeros(80, "u1")
        return tensors

    scheme = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    base = rewritten(tiny_llama, tmp_path / "nf4", lambda old: old | scheme, packed)
    write_adapter(tiny_llama, peft := tmp_path / "peft", base_model_name_or_path=str(base))
    q7x2.convert(peft, tmp_path / "a.gguf")
    q7x2.convert(peft, tmp_path / "b.gguf", base=tiny_llama)
    assert tensors_of(tmp_path / "a.gguf") == tensors_of(tmp_path / "b.gguf")


def test_a_text_models_adapter_fits_the_multimodal_checkpoint(tiny_llama, tmp_path):
    """From https://github.com/vllm-project/vllm/issues/34186, where it silently did nothing."""
    sums = write_adapter(tiny_llama, peft := tmp_path / "peft")
    base = rewritten(tiny_llama, tmp_path / "nested", tensors=nested)
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft).files
    found = q7x2.open_checkpoint(path)["blk.1.ffn_down.weight"]
    np.testing.assert_allclose(found, sums["model.layers.1.mlp.down_proj.weight"], atol=1e-6)


def test_a_head_saved_beside_the_factors_reaches_llama_cpp(tiny_llama, tmp_path):
    """From https://github.com/ggml-org/llama.cpp/issues/11554, where it stops the converter."""
    head = load_file(tiny_llama / "model.safetensors")["lm_head.weight"][::-1].copy()
    sums = write_adapter(
        tiny_llama, tmp_path / "peft", extra={"base_model.model.lm_head.weight": head}
    )
    sums["lm_head.weight"] = head
    by_hand = rewritten(tiny_llama, tmp_path / "by-hand", tensors=lambda old: old | sums)
    q7x2.convert(tiny_llama, base := tmp_path / "base.gguf", "F32")
    q7x2.convert(tmp_path / "peft", adapter := tmp_path / "adapter.gguf")
    found = llama_cpp_logits(base, TOKENS, lora_path=str(adapter))
    assert relative_error(found, reference_logits(by_hand, TOKENS)) < 2e-3


@pytest.mark.slow
def test_stacked_experts_in_pefts_older_layout(base_of, tmp_path):
    """From https://github.com/vllm-project/vllm/pull/52198, where their shapes stop the server."""

    def swapped(tensors):
        for first in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors[first], tensors[second := first.replace("lora_A", "lora_B")]
            count = open_source(base).bindings.tensors["blk.1.ffn_up_exps.weight"].shape[0]
            tensors[first] = b.reshape(len(b), -1, count).T.reshape(-1, len(b)).copy()
            tensors[second] = a.reshape(count, -1, a.shape[1]).T.reshape(a.shape[1], -1).copy()
        return tensors

    base, peft = base_of("mixtral"), tmp_path / "peft"
    expected = train_with_peft(base, peft, TOKENS, target_modules=["w1", "w2", "w3"])
    edit_adapter(peft, swapped)
    config = json.loads((path := peft / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"peft_version": "0.18.1"}))
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft).files
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 2e-3


@pytest.mark.slow
def test_loading_never_rounds_dora_back_to_the_old_codes(tiny_llama, tmp_path):
    train_with_peft(
        tiny_llama, peft := tmp_path / "peft", TOKENS, target_modules=["v_proj"], **DORA
    )
    (base,) = q7x2.convert(tiny_llama, tmp_path / "base.gguf", "Q8_0").files
    plain, rounded = (q7x2.load(open_source(base, peft), quant) for quant in (None, "Q8_0"))
    name = "blk.1.attn_v.weight"
    assert rounded.tensor(name).format == "F32"
    np.testing.assert_array_equal(*(q7x2.dequantize(x.tensor(name)) for x in (plain, rounded)))


def test_a_module_that_zero_3_left_empty_is_named(tiny_llama, tmp_path):
    """From https://github.com/huggingface/peft/issues/2450."""
    empty = {"base_model.model.model.embed_tokens.weight": np.zeros(0, "f4")}
    write_adapter(
        tiny_llama, peft := tmp_path / "peft", extra=empty, modules_to_save=["embed_tokens"]
    )
    with pytest.raises(q7x2.SourceError, match=r"embed_tokens.* is empty, as DeepSpeed's ZeRO-3"):
        q7x2.convert(tiny_llama, tmp_path / "merged.gguf", "F32", lora=peft)


def test_an_mlx_adapter_is_named(tiny_llama, tmp_path):
    """From https://github.com/ggml-org/llama.cpp/issues/10551."""
    (folder := tmp_path / "mlx").mkdir()
    factor = {"model.layers.0.self_attn.q_proj.lora_a": np.ones((64, 2), "f4")}
    save_file(factor, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text('{"lora_parameters": {"rank": 2, "scale": 20}}')
    with pytest.raises(q7x2.UnsupportedError, match=r"an MLX adapter.*mlx_lm.fuse"):
        q7x2.convert(tiny_llama, tmp_path / "merged.gguf", "F32", lora=folder)


def test_factors_of_a_run_that_diverged_are_refused(tiny_llama, tmp_path):
    write_adapter(tiny_llama, peft := tmp_path / "peft")
    edit_adapter(peft, lambda old: {name: values * np.nan for name, values in old.items()})
    with pytest.raises(q7x2.SourceError, match="NaN or infinite"):
        q7x2.Lora.load(peft)
