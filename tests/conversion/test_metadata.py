"""Overrides, chat templates, and the keys that say where a model comes from."""

import json
import shutil

import pytest
from gguf import GGUFValueType as Type

import q7x2
from q7x2.cli import main
from tests.support.conversion import keys_of, open_in_llama_cpp, run_tool, tensors_of

OVERRIDES = [
    "general.name=str:Tiny: a=b",
    "tokenizer.ggml.eos_token_id=int:0",
    "llama.rope.freq_base=float:5e5",
    "tokenizer.ggml.add_bos_token=bool:true",
    "my.note=str:new",
]
FLAGS = [word for override in OVERRIDES for word in ("--override-kv", override)]
TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"


def test_overrides_are_llama_quantizes(wide_gguf, out, tmp_path):
    run_tool("llama-quantize", *FLAGS, wide_gguf, tmp_path / "theirs.gguf", "F16")
    assert main(["convert", str(wide_gguf), "-o", str(out), "--quant", "F16", *FLAGS]) == 0
    assert keys_of(out) == keys_of(tmp_path / "theirs.gguf")
    with open_in_llama_cpp(out) as peer:
        assert (peer.token_eos(), peer.metadata["general.name"]) == (0, "Tiny: a=b")


@pytest.mark.parametrize("name", ["chat.jinja", "windows.jinja", "tokenizer_config.json"])
def test_a_change_of_metadata_alone_keeps_every_tensor(name, tiny_llama, out, monkeypatch):
    (source,) = q7x2.convert(tiny_llama, out.with_name("source.gguf"), "Q8_0").files
    text = json.dumps({"chat_template": TEMPLATE}) if name.endswith("json") else TEMPLATE
    saving = (
        {"encoding": "utf-16", "newline": "\r\n"} if "windows" in name else {"encoding": "utf8"}
    )
    (template := out.with_name(name)).write_text(text, **saving)
    monkeypatch.setattr("q7x2.quants.quantizers.encode", None)
    assert main(["convert", str(source), "-o", str(out), "--chat-template", str(template)]) == 0
    assert tensors_of(out) == tensors_of(source)
    assert keys_of(out) == keys_of(source) | {"tokenizer.chat_template": ([Type.STRING], TEMPLATE)}
    with pytest.raises(SystemExit, match="2"):  # a folder has no formats to keep
        main(["convert", str(tiny_llama), "-o", str(out), "--chat-template", str(template)])


def test_a_new_key_gets_the_type_that_llama_cpp_reads(tiny_llama, out):
    values = {"general.sampling.top_k": 40, "tokenizer.ggml.eot_token_id": 1, "general.nmae": "x"}
    with pytest.warns(UserWarning, match="no key general.nmae.*Did you mean 'general.name'"):
        q7x2.convert(tiny_llama, out, "F16", override_kv=values)
    types = [[Type.INT32], [Type.UINT32], [Type.STRING]]
    assert [keys_of(out)[key] for key in values] == list(zip(types, values.values(), strict=True))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("llama.context_length=str:long", r"type int \(UINT32\), but is given the str 'long'"),
        ("llama.rope.freq_base=int:10000", "Write it as llama.rope.freq_base=float:VALUE"),
        ("tokenizer.ggml.eot_token_id=float:1", "has the type int"),
        ("tokenizer.ggml.add_bos_token=int:1", "has the type bool"),
        ("tokenizer.ggml.tokens=str:a", "is an array"),
        ("llama.context_length=int:-1", "UINT32, which cannot hold -1"),
        ("llama.context_length=int:4k", "'4k', which is no int"),
        ("llama.rope.freq_base=float:nan", "not nan"),
        ("general.name=Tiny", "is not KEY=TYPE:VALUE"),
        ("general.architecture=str:qwen2", "cannot be overridden"),
        ("q7x2.rebalanced=str:", "cannot be overridden"),
        ("tokenizer.ggml.eos_token_id=int:999999", "ids end at 319"),
        ("tokenizer.ggml.pre=str:smolm", "Did you mean 'smollm'"),
        ("llama.block_count=int:3", "'blk.2.attn_norm.weight' is missing"),
        ("tokenizer.chat_template=str:{% for m in messages %}", "not valid Jinja"),
        ("tokenizer.chat_template=str:{{ messages[0].x.y }}", "does not render.*no attribute 'x'"),
    ],
)
def test_a_wrong_edit_is_refused_and_nothing_is_written(override, message, tiny_llama, out):
    with pytest.raises(q7x2.ArgumentError, match=message):
        q7x2.convert(tiny_llama, out, "F16", override_kv=[override])
    assert not list(out.parent.iterdir())


def test_a_template_file_is_checked_and_never_replaced(folder, out):
    template = out.with_name("chat.jinja")
    for text, message in [(" \n", "is empty"), ("<!DOCTYPE html>", "HTML page"), ("{{", "Jinja")]:
        template.write_text(text)
        (folder / "chat_template.jinja").write_text(text)  # the source's fault is no excuse
        with pytest.raises(q7x2.Error, match=message):
            q7x2.convert(folder, out, "F16", chat_template=template)
    assert list(out.parent.iterdir()) == [template]
    q7x2.convert(folder, out, "F16", override_kv={"general.name": "Any other key may change"})
    template.write_text("No message")
    with pytest.raises(q7x2.Error, match="input"):
        q7x2.convert(folder, template, "F16", chat_template=template, overwrite=True)
    assert template.read_text() == "No message"
    with pytest.warns(UserWarning, match="message out"):
        q7x2.convert(folder, out, "F16", chat_template=template, overwrite=True)


@pytest.mark.parametrize("card", ["", "base_model: [maker/first, /home/me/second]\n"])
def test_a_hub_model_carries_its_licence_base_and_commit(card, tiny_llama, hub, out):
    shutil.copytree(tiny_llama, hub.remote, dirs_exist_ok=True)
    (hub.remote / "README.md").write_text(f"---\nlicense: apache-2.0\n{card}---\n")
    q7x2.convert("owner/name", out, "F16")
    keys = {key: value for key, (_, value) in keys_of(out).items()}
    base = "maker/first" if card else "owner/name"
    assert keys.items() >= {
        ("general.name", "name"),
        ("general.license", "apache-2.0"),
        ("general.base_model.count", 1),
        ("general.base_model.0.repo_url", f"https://huggingface.co/{base}"),
        ("general.source.url", f"https://huggingface.co/owner/name/tree/{'a' * 40}"),
        ("q7x2.source.commit", "a" * 40),
    }


def test_a_folder_that_hf_downloaded_carries_its_commit(tiny_llama, hub, out, tmp_path):
    import huggingface_hub

    shutil.copytree(tiny_llama, hub.remote, dirs_exist_ok=True)
    local = shutil.copytree(tiny_llama, tmp_path / "local")
    huggingface_hub.hf_hub_download("owner/name", "config.json", local_dir=local)
    q7x2.convert(local, out, "F16")
    assert keys_of(out)["q7x2.source.commit"][1] == "a" * 40
