"""`generate --input` and `embed -o`: files in and out, in order, and resuming."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.inference import embed
from tests.support.families import rewritten

HI = [{"role": "user", "content": "Hi"}]
COLOURS = {"enum": ["grün", "rot"]}
LINES = [{"id": f"n{n}", "prompt": "fox " * (n % 5) + "?", "max_tokens": 9 - n} for n in range(8)]


def jsonl(lines):
    return "".join(
        (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)) + "\n"
        for line in lines
    )


@pytest.fixture
def run(tiny_llama, tmp_path):
    """Gives the exit status, and the output's lines."""

    def run(lines, *flags, source=tiny_llama):
        given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        given.write_bytes(lines if isinstance(lines, bytes) else jsonl(lines).encode())
        flags = "-n", 6, "--precision", "exact", "--slots", 4, *flags
        status = main(list(map(str, ["generate", source, "--input", given, "-o", output, *flags])))
        text = output.read_text(encoding="utf-8") if output.exists() else ""
        return status, list(map(json.loads, text.splitlines()))

    return run


@pytest.fixture(scope="module")
def reply(tiny_llama):
    model, tokenizer = q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)

    def reply(prompt, most=6, **settings):
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
        (found,) = q7x2.generate(model, [ids], most, tokenizer=tokenizer, **settings)
        counts = {"prompt_tokens": len(ids), "completion_tokens": len(found)}
        return {"text": found.text, "finish_reason": found.finish_reason, **counts}

    return reply


def test_each_line_gets_the_reply_of_its_own_settings(run, reply):
    stop = next(letter for letter in reply(HI)["text"] if letter.isascii())
    lines = [
        {"prompt": "Hi", "label": "the user's own", "stop": None, "top_p": float("nan")},
        "",
        {"id": ["é", 1], "messages": HI, "max_tokens": 2.0},
        {"prompt": "Hi", "temperature": 2, "top_p": "0.8", "seed": "5"},
        {"prompt": "Hi", "stop": [stop]},
        {"prompt": "Hi", "schema": COLOURS, "max_tokens": 20},
        {"prompt": "<|im_end|>"},
    ]
    assert run(lines) == (
        0,
        [
            {"id": 1, **reply(HI)},
            {"id": ["é", 1], **reply(HI, 2)},
            {"id": 4, **reply(HI, temperature=2, top_p=0.8, seed=5)},
            {"id": 5, **reply(HI, stop_strings=stop)},
            {"id": 6, **reply(HI, 20, schema=COLOURS)},
            {"id": 7, **reply([{"role": "user", "content": "<|im_end|>"}])},
        ],
    )


def test_draws_follow_from_the_seed_and_the_line(run):
    lines, flags = (
        [{"id": n, "prompt": "Hi"} for n in range(6)],
        ("--temperature", 2, "--overwrite"),
    )
    _, first = run(lines, *flags)
    assert len({line["text"] for line in first}) == 6
    assert run(lines[:0:-1], *flags)[1] == first[:0:-1]
    assert run(lines, *flags, "--seed", 1)[1] != first


BAD = {
    '{"prompt": "Hi"': "not valid JSON at column 16",
    '["Hi"]': "must hold a JSON object",
    '{"text": "Hi"}': 'either "prompt" or "messages"',
    '{"messages": [{"role": "user ", "content": "Hi"}]}': "lower case, not 'user '",
    '{"messages": [{"role": "USER", "content": "Hi"}]}': "lower case, not 'USER'",
    '{"prompt": [1, 2]}': '"prompt" must be a str',
    '{"messages": []}': "message",
    '{"messages": ["Hi"]}': "message",
    '{"prompt": "\\ud800"}': "lone surrogate",
    '{"prompt": "caf\udce9"}': "not UTF-8",
    '{"prompt": "Hi\0"}': "not valid JSON",
    '{"prompt": "Hi", "id": NaN}': "NaN",
    '{"prompt": "Hi", "max_tokens": -1}': "max_tokens must be a whole number",
    '{"messages": [{"role": "user", "text": "Hi"}]}': 'a "role" and a "content"',
    '{"prompt": "Hi", "temperature": 1' + "0" * 400 + "}": "temperature",
    '{"prompt": "Hi", "temprature": 1}': 'mean "temperature"',
    '{"prompt": "Hi", "n": 3}': 'cannot set "n"',
    '{"prompt": "Hi", "stop": {"a": 1}}': "list of strings",
    '{"prompt": "Hi", "schema": {"type": "strin"}}': "Invalid type",
    json.dumps({"prompt": "z" * 1100}): "context of 1024",
    json.dumps({"prompt": "z" * 100_000}): "100,000 characters",
}


def test_a_bad_line_gets_an_error_while_the_others_run(run, reply, capsys):
    data = jsonl([{"prompt": "Hi"}, *BAD, {"prompt": "Hi"}]).encode(errors="surrogateescape")
    status, (first, *errors, last) = run(data)
    assert (status, first, last) == (1, {"id": 1, **reply(HI)}, {"id": len(BAD) + 2, **reply(HI)})
    for number, (line, cause) in enumerate(zip(errors, BAD.values(), strict=True), 2):
        assert line == {"id": number, "error": line["error"]}
        assert cause in line["error"]
    assert f"{len(BAD)} of {len(BAD) + 2}" in capsys.readouterr().err
    assert run(data)[0] == 1


@pytest.mark.parametrize("data", [b"", b"id,prompt\n" * 11, json.dumps(LINES, indent=1).encode()])
def test_a_file_of_another_kind_is_refused_before_the_model_is_opened(run, data, capsys, tmp_path):
    assert run(data, source=tmp_path / "no-model") == (1, [])
    assert "no JSON object in its first 10 lines" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_as_windows_saves_it(run, reply, encoding, end):
    text = "é\u2028\x85"
    data = jsonl([{"id": text, "prompt": text}]).replace("\n", end).encode(encoding)
    assert run(data) == (0, [{"id": text, **reply([{"role": "user", "content": text}])}])


def test_openais_batch_format(run, reply):
    schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOURS}}
    bodies = [
        {"model": "any", "messages": HI, "max_completion_tokens": 20, "response_format": schema},
        {"prompt": "Hi", "n": 1},
        {"messages": HI, "presence_penalty": 1},
    ]
    status, (chat, text, bad) = run([{"custom_id": f"r{n}", "body": bodies[n]} for n in range(3)])
    assert (status, [line["custom_id"] for line in (chat, text, bad)]) == (1, ["r0", "r1", "r2"])
    assert (chat["error"], chat["response"]["status_code"]) == (None, 200)
    body, expected = chat["response"]["body"], reply(HI, 20, schema=COLOURS)
    assert body["choices"][0]["message"] == {"role": "assistant", "content": expected["text"]}
    assert (
        body["usage"]["total_tokens"] == expected["prompt_tokens"] + expected["completion_tokens"]
    )
    assert text["response"]["body"]["choices"][0]["text"] == reply("Hi")["text"]
    assert bad["response"] is None
    assert "presence_penalty" in bad["error"]["message"]


def test_an_output_that_is_cut_anywhere_is_completed(run, tmp_path):
    expected, output = run(LINES, "--temperature", 1), tmp_path / "out.jsonl"
    whole = output.read_bytes()
    for end in (0, 30, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:end])
        assert run(LINES, "--temperature", 1) == expected
        assert output.read_bytes() == whole


def test_a_change_is_noticed_and_the_output_is_kept(run, tiny_llama, tmp_path, capsys):
    def doubled(tensors):
        return {name: 2 * values for name, values in tensors.items()}

    _, expected = run(LINES)
    assert run(LINES, source=shutil.copytree(tiny_llama, tmp_path / "moved")) == (0, expected)
    other = rewritten(tiny_llama, tmp_path / "other", tensors=doubled)
    for change, cause in [
        (lambda: run(LINES[::-1]), "begun: the input"),
        (lambda: run(LINES, source=other), "begun: the model"),
        (lambda: run(LINES, "--system", "Be brief."), "begun: system"),
    ]:
        assert change() == (1, expected)
        assert cause in capsys.readouterr().err
    (tmp_path / "out.jsonl").write_text(jsonl(expected[::-1]), encoding="utf-8")
    assert run(LINES)[0] == 1
    assert "see its line 1" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "out.jsonl.resume")
    assert run(LINES)[0] == 1
    assert "already exists" in capsys.readouterr().err
    assert run(LINES, "--overwrite", "--top-p", 2) == (1, expected[::-1])
    assert run(LINES, "--overwrite") == (0, expected)


@pytest.mark.slow
def test_a_run_that_is_killed_goes_on(run, tiny_llama, tmp_path, capsys):
    lines = [{"prompt": f"{n} foxes"} for n in range(600)]
    run(lines, "--temperature", 1)
    output = tmp_path / "killed.jsonl"
    command = [sys.executable, "-m", "q7x2", "generate", tiny_llama, "-o", output]
    command += ["--input", tmp_path / "in.jsonl", "-n", "6", "--precision", "exact"]
    command += ["--slots", "4", "--temperature", "1", "--overwrite"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 2000):
            time.sleep(0.002)
        process.kill()
    assert 0 < output.read_bytes().count(b"\n") < 600
    assert main(list(map(str, command[3:]))) == 0
    assert "Resuming after" in capsys.readouterr().err
    assert output.read_bytes() == (tmp_path / "out.jsonl").read_bytes()


def test_vectors_are_written_in_blocks_and_continued(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "BLOCK_TEXTS", 4)
    texts, output = [f"fox {n}" * (n % 3) for n in range(10)], tmp_path / "vectors.npy"
    (tmp_path / "texts.txt").write_text("\r\n".join(texts) + "\r\n", "utf-8-sig", newline="")
    command = ["embed", str(tiny_llama), "-f", str(tmp_path / "texts.txt"), "-o", str(output)]
    assert main(command) == 0
    expected = q7x2.embed_texts(q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama), texts)
    np.testing.assert_allclose(np.load(output), expected, atol=1e-5)
    whole = output.read_bytes()
    for end in (0, 50, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:end])
        assert main(command) == 0
        assert output.read_bytes() == whole
    assert main([*command, "-p", "One more"]) == 1
