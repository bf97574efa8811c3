"""The commands and `Chat` sample as the model says, and run a reply to its end."""

import json
import shutil

import pytest
import transformers

import q7x2
from q7x2.cli import main
from q7x2.io.known_keys import GENERATION_CONFIG
from q7x2.io.terminal import printable
from tests.support.adapters import write_adapter
from tests.support.families import folder_of  # noqa: F401
from tests.support.generation import open_ended
from tests.support.numeric import random_tokens
from tests.support.tiny import reference_logits

# ruff: noqa: F811
OWN = {"temperature": 1.5, "top_k": 33, "top_p": 0.9}
HI = [{"role": "user", "content": "Hi"}]


def configured(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True)
    (copy / "generation_config.json").write_text(json.dumps(settings))
    return copy


@pytest.fixture
def said(capsys):
    def run(source, *flags):
        flags = ["-p", "Hi", "-n", "6", "--precision", "exact", *map(str, flags)]
        assert main(["generate", str(source), *flags]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def expected(tiny_llama):
    def run(model=None, **settings):
        model, tokenizer = model or q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)
        (reply,) = q7x2.generate(model, [tokenizer.encode_chat(HI)], 6, **settings)
        return printable(tokenizer.decode(reply)) + "\n"

    return run


@pytest.mark.slow
def test_the_models_settings_apply_unless_told_otherwise(tiny_llama, tmp_path, said, expected):
    folder = configured(tiny_llama, tmp_path, do_sample=True, **OWN)
    q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    back = tmp_path / "back"
    assert main(["dequantize", str(path), "--hf", "-o", str(back)]) == 0
    assert expected(**OWN) != expected()
    for source in (folder, path, back):
        assert said(source) == expected(**OWN)
        chat = q7x2.Chat(q7x2.load(source), q7x2.load_tokenizer(source), max_new_tokens=6)
        assert printable(chat.send("Hi")) + "\n" == expected(**OWN)
    assert said(path, "--top-p", 0.5) == expected(**OWN | {"top_p": 0.5})
    assert said(path, "--temperature", 0) == expected(q7x2.load(path)) == expected()

    configured(tiny_llama, tmp_path, do_sample=False, **OWN)
    q7x2.convert(folder, path, "F32", overwrite=True)
    assert said(folder) == said(path) == expected()


@pytest.mark.slow
def test_an_adapters_settings_win(tiny_llama, tmp_path, said, expected):
    base = configured(tiny_llama, tmp_path, do_sample=True, min_p=0.9)
    write_adapter(base, peft := tmp_path / "peft")
    (peft / "generation_config.json").write_text(json.dumps({"do_sample": True, **OWN}))
    q7x2.convert(base, path := tmp_path / "merged.gguf", "F32", lora=peft)
    assert said(base, "--lora", peft) == said(path) == expected(q7x2.load(path), **OWN)


@pytest.mark.slow
def test_a_setting_that_is_lacking_is_refused_where_it_applies(
    tiny_llama, tmp_path, said, expected, capsys
):
    folder = configured(tiny_llama, tmp_path, do_sample=True, typical_p=0.5, num_beams=1)
    model, tokenizer = q7x2.load(folder), q7x2.load_tokenizer(folder)
    with pytest.raises(q7x2.UnsupportedError, match=r"typical_p to 0.5.*model_defaults=False"):
        q7x2.Chat(model, tokenizer)
    q7x2.Chat(model, tokenizer, model_defaults=False, temperature=1.0)
    assert said(folder, "--temperature", 0) == expected(model)
    configured(tiny_llama, tmp_path, num_beams=4)
    assert main(["generate", str(folder), "-p", "Hi"]) == 1
    assert "sets num_beams to 4" in capsys.readouterr().err
    assert said(folder, "--no-model-defaults") == expected()


def test_every_key_of_transformers_generation_config_is_placed():
    keys = transformers.GenerationConfig().to_dict()
    assert [key for key in keys if key not in GENERATION_CONFIG] == []


def test_a_reply_says_how_it_ended(tiny_llama):
    model, tokenizer = q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)

    def reply(**settings):
        return q7x2.generate(model, [[5, 6]], 6, tokenizer=tokenizer, **settings)[0]

    full = reply(stop_tokens=())
    assert (len(full), full.finish_reason) == (6, "length")
    assert reply(stop_tokens=full[-1:]).finish_reason == "stop"
    letter = next(each for each in full.text if each.isascii())
    assert reply(stop_tokens=(), stop_strings=letter).finish_reason == "stop"


@pytest.mark.slow
def test_a_reply_runs_to_the_context_and_says_so(tiny_llama, tmp_path, capsys):
    folder = configured(tiny_llama, tmp_path, suppress_tokens=[2], repetition_penalty=1.3)
    model, tokenizer = q7x2.load(folder), q7x2.load_tokenizer(folder)
    prompt = tokenizer.encode_chat(HI)
    (ids,) = q7x2.generate(model, [prompt], 2000, repetition_penalty=1.3)
    assert len(prompt + ids) == 1025
    assert open_ended(model, prompt, max_new_tokens=None)[0].capacity == 512
    assert main(["generate", str(folder), "-p", "Hi", "--precision", "exact"]) == 0
    out, err = capsys.readouterr()
    assert out == printable(tokenizer.decode(ids)) + "\n"
    assert "cut at the end of the context, 1024 tokens" in err
    chat = q7x2.Chat(model, tokenizer)
    with pytest.warns(UserWarning, match="cut at the end of the context"):
        chat.send("Hi")
    assert (chat.reply_tokens, chat.finish_reason) == (ids, "length")


@pytest.mark.slow
def test_windowed_layers_survive_a_growing_cache(folder_of):
    model, prompt = q7x2.load(folder_of("mistral")), random_tokens(200).tolist()
    slots, tokens = open_ended(model, prompt, max_new_tokens=330, stop_tokens=())
    first, reply = slots.capacity, list(tokens)
    logits = reference_logits(folder_of("mistral"), [prompt + reply])[0]
    assert (first, slots.capacity) == (512, 1024)
    assert reply == logits[199:-1].argmax(-1).tolist()


@pytest.mark.slow
def test_longrope_switches_only_when_the_reply_gets_there(folder_of):
    folder, prompt = folder_of("phi3"), random_tokens(20).tolist()
    _, reply = open_ended(q7x2.load(folder), prompt, max_new_tokens=None, stop_tokens=())
    ids = prompt + [next(reply) for _ in range(25)]
    short, long = (reference_logits(folder, [ids[:end]])[0].argmax(-1) for end in (32, 44))
    assert ids[20:] == [*short[19:], *long[32:]]
