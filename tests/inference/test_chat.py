"""A conversation gives the tokens of a fresh run, and prefills only the new ones."""

import io

import pytest

import q7x2
from q7x2.cli import main
from q7x2.inference import scheduler
from q7x2.io.terminal import printable
from tests.support.families import folder_of  # noqa: F401

# ruff: noqa: F811
TURNS = ["What is the capital of France?", "A quick brown fox. " * 3, "Is it?"]
SETTINGS = {"max_new_tokens": 6, "stop_tokens": ()}


@pytest.fixture
def prefilled(monkeypatch):
    """The ids that reach the prefill program."""
    seen, prefill = [], scheduler.prefill

    def recording(model, rules, state, tokens, counts, overrides):
        seen.extend(tokens[0, : counts[0]].tolist())
        return prefill(model, rules, state, tokens, counts, overrides)

    monkeypatch.setattr(scheduler, "prefill", recording)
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
