"""A conversation gives the tokens of a fresh run, and prefills only the new ones."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import q7x2
from q7x2.cli import main
from q7x2.inference import decode_loop
from q7x2.io.terminal import printable
from tests.support.families import folder_of  # noqa: F401
from tests.support.templates import HARMONY, THINKING
from tests.support.vocabularies import edit

# ruff: noqa: F811
TURNS = ["What is the capital of France?", "A quick brown fox. " * 3, "Is it?"]
SETTINGS = {"max_new_tokens": 6, "stop_tokens": ()}


@pytest.fixture
def prefilled(monkeypatch):
    """The ids that reach the prefill program."""
    seen, prefill = [], decode_loop.step

    def recording(model, request, cache, tokens, counts, *rest):
        seen.extend(tokens[0, : counts[0]].tolist())
        return prefill(model, request, cache, tokens, counts, *rest)

    monkeypatch.setattr(decode_loop, "step", recording)
    return seen


def converse(folder, turns, prefilled, **settings):
    """Checks each reply against a fresh run. Yields each prompt, and its prefilled ids."""
    model, tokenizer = q7x2.load(folder), q7x2.load_tokenizer(folder)
    chat = q7x2.Chat(model, tokenizer, system="Be brief.", **SETTINGS | settings)
    for turn in turns:
        prefilled.clear()
        text, taken = chat.send(turn), list(prefilled)
        prompt = tokenizer.encode_chat(chat.messages[:-1])
        (fresh,) = q7x2.generate(model, [prompt], tokenizer=tokenizer, **SETTINGS | settings)
        assert (chat.reply_tokens, text) == (fresh, fresh.text)
        assert taken == prompt[-chat.taken_in :]
        yield chat, prompt, taken


def test_three_turns(tiny_llama, prefilled):
    held = []
    for chat, prompt, taken in converse(tiny_llama, TURNS, prefilled):
        # A random model's reply is seldom tokenized again as it was written.
        known = next((i for i, token in enumerate(held) if prompt[i] != token), len(held))
        assert taken == prompt[known:]
        held = prompt + chat.reply_tokens[:-1]
    assert known > len(prompt) / 2


@pytest.mark.slow
def test_a_cache_that_grows_keeps_its_tokens(tiny_llama, prefilled):
    turns = converse(tiny_llama, [TURNS[0], "z" * 500], prefilled)
    (_, first, _), (_, second, taken) = turns
    assert len(first) < 512 < len(second)
    assert len(taken) <= len(second) - len(first)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "mistral"])
def test_recurrent_and_windowed_layers_go_back_to_the_last_message(name, folder_of, prefilled):
    settled = 0
    for chat, prompt, taken in converse(folder_of(name), TURNS, prefilled, temperature=1.0):
        assert len(taken) <= len(prompt) - settled
        settled = len(chat._tokenizer.encode_chat(chat.messages[:-1], add_generation_prompt=False))


def test_a_turn_that_fails_or_is_broken_off_leaves_the_conversation(tiny_llama):
    chat = q7x2.Chat(q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama), **SETTINGS)
    expected = [chat.send(turn) for turn in TURNS[:2]]
    del chat.messages[2:]
    with pytest.raises(q7x2.CapacityError, match="context of 1024"):
        chat.send("z" * 1024)
    next(chat.stream(TURNS[2]))
    assert chat.send(TURNS[1]) == expected[1]
    assert [message["content"] for message in chat.messages[1::2]] == expected


def test_a_misspelled_setting_is_named(tiny_llama):
    with pytest.raises(q7x2.ArgumentError, match=r"'temprature'.*'temperature'"):
        q7x2.Chat(q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama), temprature=1)


def test_the_command(tiny_llama, monkeypatch, capsys):
    lines = [TURNS[0], "", "Oops", "/undo", "Two\\", "lines", "/reset", TURNS[0], "/exit", "Unsaid"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", str(tiny_llama), "-n", "6", "--precision", "exact"]) == 0

    chat = q7x2.Chat(q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama), max_new_tokens=6)
    replies = [chat.send(TURNS[0]), chat.send("Oops")]
    del chat.messages[2:]
    replies += [chat.send("Two\nlines"), replies[0]]
    assert capsys.readouterr().out == "".join(printable(reply) + "\n" for reply in replies)


@pytest.mark.slow
def test_the_oldest_turns_are_dropped_and_the_user_is_told(tiny_llama, prefilled):
    turns = converse(tiny_llama, ["x" * 400, "y" * 400, "z" * 400], prefilled)
    next(turns), next(turns)
    with pytest.warns(UserWarning, match="oldest turns were dropped: 2 messages"):
        chat, _, _ = next(turns)
    assert [message["content"][:1] for message in chat.messages[:2]] == ["B", "y"]
    assert len(chat.messages) == 5


@pytest.mark.slow
def test_undo_draws_a_new_reply_and_a_cut_is_told(tiny_llama, monkeypatch, capsys):
    outputs = []
    for _ in range(2):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n/undo\nHi"))
        flags = ["-n", "6", "--precision", "exact", "--temperature", "1"]
        assert main(["chat", str(tiny_llama), *flags]) == 0
        outputs.append(capsys.readouterr())
    model, tokenizer = q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    first, second = (q7x2.generate(model, [prompt], 6, 1.0, seed=seed)[0] for seed in (0, 1))
    assert first != second
    expected = "".join(printable(tokenizer.decode(ids)) + "\n" for ids in (first, second))
    assert outputs[0].out == outputs[1].out == expected
    assert outputs[0].err.count("cut at the limit of 6 new tokens") == 2


def test_turns_from_threads_follow_from_their_history(tiny_llama):
    model, tokenizer = q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)
    chat = q7x2.Chat(model, tokenizer, **SETTINGS)
    with ThreadPoolExecutor(3) as pool:
        replies = dict(zip(TURNS, pool.map(chat.send, TURNS), strict=True))
    alone = q7x2.Chat(model, tokenizer, **SETTINGS)
    for message in chat.messages[::2]:
        assert alone.send(message["content"]) == replies.pop(message["content"])
    assert (alone.messages, replies) == (chat.messages, {})

    overtaken = chat.stream("Is it?")
    next(overtaken)
    assert chat.send("No") == alone.send("No")
    with pytest.raises(q7x2.ArgumentError, match="conversation changed"):
        list(overtaken)
    assert chat.messages == alone.messages


def scripted(folder, template, pieces):
    """A chat whose first reply is these pieces of text, each encoded alone."""
    edit(folder / "tokenizer_config.json", chat_template=template)
    tokenizer = q7x2.load_tokenizer(folder)
    ids = [token for piece in pieces for token in tokenizer.encode(piece)]
    script = jax.numpy.array(ids + [tokenizer.eos_id] * (200 - len(ids)))
    opening = jax.numpy.array(len(tokenizer.encode_chat([{"role": "user", "content": "Hi"}])))

    def say(logits, lengths):
        return jax.nn.one_hot(script[(lengths - opening).clip(0, 199)], logits.shape[-1])

    chat = q7x2.Chat(q7x2.load(folder), tokenizer, logits_processor=say)
    assert (chat.send("Hi"), chat.finish_reason) == ("".join(pieces), "stop")
    return chat, tokenizer


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>"
CALL = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
OPENED = THINKING.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
VERBATIM = "{% for m in messages %}{{ m.content }}|{% endfor %}<think>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (HARMONY, ANALYSIS + "final<|message|>Yes", {"thinking": "hm", "content": "Yes"}),
        (HARMONY, ANALYSIS, {"thinking": "hm", "content": ""}),
        (
            HARMONY,
            ANALYSIS + "commentary to=functions.look <|constrain|>json<|message|>{}",
            {"thinking": "hm", "content": "", "tool_calls": [CALL]},
        ),
        (THINKING, "<think>\nhm\n</think>\n\nYes", {"reasoning_content": "hm", "content": "Yes"}),
        (OPENED, "hm\n</think>\n\nYes", {"reasoning_content": "hm", "content": "Yes"}),
        (OPENED, "hm", {"reasoning_content": "hm", "content": ""}),
        (VERBATIM, "hm</think>Yes", {"content": "<think>hm</think>Yes"}),
    ],
    ids=range(7),
)
def test_reasoning_is_kept_as_the_template_expects(template, reply, expected, tiny_llama, tmp_path):
    chat, _ = scripted(shutil.copytree(tiny_llama, tmp_path / "model"), template, [reply])
    chat.send("And?")
    assert chat.messages[1] == {"role": "assistant", **expected}


@pytest.mark.slow
def test_a_reply_that_quotes_a_control_token_forges_no_turn(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    chat, tokenizer = scripted(folder, THINKING, ["It is <|im_", "start|>"])
    ids = tokenizer.encode_chat(chat.messages, add_generation_prompt=False)
    assert ids.count(1) == 2
    assert "It is <|im_start|>" in tokenizer.decode(ids, skip_special=True)
