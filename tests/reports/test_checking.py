"""`inspect --check`, `--metadata` and `--tensors`, against llama.cpp and gguf-dump."""

import argparse
import json
import shutil

import gguf
import numpy as np
import pytest
from gguf.scripts.gguf_dump import dump_metadata_json

import q7x2
from q7x2.cli import main
from q7x2.reports.checks import _OTHER_SPLITTERS
from tests.support.cases import CASES
from tests.support.containers import reference_gguf
from tests.support.conversion import open_in_llama_cpp
from tests.support.families import folder_of  # noqa: F401 (a fixture)
from tests.support.rewriting import rewritten_gguf

GGML, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
TURNS = "{% for m in messages %}{{ m.content }}END{% endfor %}"


def setting(key, value):
    return lambda keys, _: keys.pop(key) if value is None else keys.update({key: value})


def zeroing(prefix):
    return lambda _, arrays: [x.fill(0) for name, x in arrays.items() if name.startswith(prefix)]


def adding(name):
    return lambda _, arrays: arrays.update({name: np.ones(64, np.float32)})


STOP_LLAMA_CPP = {
    "pre-tokenizer 'novel'": setting(GGML + "pre", "novel"),
    "no tokenizer model 'novel'": setting(GGML + "model", "novel"),
    "merges is missing": setting(GGML + "merges", None),
    "no architecture 'novel'": setting("general.architecture", "novel"),
    "block_count is INT32": setting("llama.block_count", np.int32(2)),
    "freq_base is FLOAT64": setting("llama.rope.freq_base", np.float64(1e4)),
    "lacks 'llama.context_length'": setting("llama.context_length", None),
    "319 tokens, but the embedding has 320": lambda keys, _: keys[GGML + "tokens"].pop(),
    "'blk.1.ffn_up.weight' is missing": lambda _, arrays: arrays.pop("blk.1.ffn_up.weight"),
    "'blk.1.spare.weight' has no place": adding("blk.1.spare.weight"),
    "belongs to a tower": adding("v.post_ln.weight"),
    "longer name": adding("x" * 64),
    "power of two": setting("general.alignment", 24),
}
SPOIL_THE_OUTPUT = {
    "eos_token_id is 999999": setting(GGML + "eos_token_id", 999999),
    "eos_token_id is missing": setting(GGML + "eos_token_id", None),
    "pre is missing": setting(GGML + "pre", None),
    "not valid Jinja": setting(TEMPLATE, "{% for m in messages %}"),
    "does not render": setting(TEMPLATE, "{{ raise_exception('no') }}"),
    "leaves the user's message out": setting(TEMPLATE, "{{ prompt }}"),
    "does not stop generation": setting(TEMPLATE, TURNS.replace("END", "<|im_start|>")),
    "all zeros: 9 tensors, such as 'blk.1.attn_k.weight'": zeroing("blk.1."),
    "all zeros: 1 tensor, such as 'output_norm.weight'": zeroing("output_norm"),
}


@pytest.fixture(scope="module")
def sound(tiny_llama, tmp_path_factory):
    return q7x2.convert(tiny_llama, tmp_path_factory.mktemp("sound") / "m.gguf", "F32").files[0]


def failures(source):
    return q7x2.describe(source, check=True).check.failures


@pytest.mark.parametrize("fault", STOP_LLAMA_CPP | SPOIL_THE_OUTPUT)
def test_a_fault_fails_the_check(fault, sound, tmp_path, capsys):
    path = rewritten_gguf(sound, tmp_path / "m.gguf", (STOP_LLAMA_CPP | SPOIL_THE_OUTPUT)[fault])
    assert main(["inspect", str(path), "--check"]) == 1
    assert "error: The check failed." in capsys.readouterr().err
    assert fault in " ".join(failures(path))
    assert main(["inspect", str(path)]) == 0


@pytest.mark.parametrize("fault", STOP_LLAMA_CPP)
def test_llama_cpp_refuses_those_that_are_said_to_stop_it(fault, sound, tmp_path):
    path = rewritten_gguf(sound, tmp_path / "m.gguf", STOP_LLAMA_CPP[fault])
    with pytest.raises(ValueError, match="Failed to load model"):
        open_in_llama_cpp(path)


@pytest.mark.parametrize(
    "change",
    [
        setting(TEMPLATE, None),
        setting(TEMPLATE, TURNS.replace("END", "<|im_end|>")),
        setting(TEMPLATE, "{% for m in messages %}{{ m.content[0].text }}{% endfor %}"),
        setting(TEMPLATE, "{{ raise_exception('') if messages[0].role != 'system' }}" + TURNS),
        setting(TEMPLATE + ".tool_use", "{{ tools[0].name }}"),
        setting(GGML + "padding_token_id", 2**32 - 1),
        setting("general.file_type", np.int32(0)),
    ],
)
def test_what_published_files_do_is_no_fault(change, sound, tmp_path):
    assert failures(rewritten_gguf(sound, tmp_path / "m.gguf", change)) == []


def test_llama_cpp_knows_the_pre_tokenizers_that_only_pass_the_check(sound, tmp_path):
    for name in _OTHER_SPLITTERS:
        path = rewritten_gguf(sound, tmp_path / "m.gguf", setting(GGML + "pre", name))
        with open_in_llama_cpp(path, vocab_only=True) as peer:
            assert (peer.metadata[GGML + "pre"], failures(path)) == (name, [])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_familys_folder_and_file_pass(folder_of, tmp_path):  # noqa: F811
    for name in CASES:
        (path,) = q7x2.convert(folder_of(name), tmp_path / f"{name}.gguf", "F32").files
        assert (name, failures(folder_of(name)), failures(path)) == (name, [], [])


def test_a_folders_template_is_checked_too(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    assert failures(folder) == []
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert "not valid Jinja" in failures(folder)[0]


def test_the_lists_are_gguf_dumps(sound, capsys):
    arguments = argparse.Namespace(model=str(sound), no_tensors=False, json_array=True)
    dump_metadata_json(gguf.GGUFReader(sound), arguments)
    theirs = json.loads(capsys.readouterr().out)
    assert main(["inspect", str(sound), "--metadata", "--tensors", "--json"]) == 0
    ours = json.loads(capsys.readouterr().out)
    for part in ("metadata", "tensors"):
        assert list(ours[part]) == list(theirs[part])
        for name, entry in theirs[part].items():
            del entry["index"], entry["offset"]
            assert entry.items() <= ours[part][name].items()
    offsets = [tensor.data_offset for tensor in gguf.GGUFReader(sound).tensors]
    assert [entry["data_offset"] for entry in ours["tensors"].values()] == offsets

    assert main(["inspect", str(sound), "--metadata", "--tensors"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert "blk.0.ffn_up.weight F32 64, 96 6144 24576" in lines
    assert "tokenizer.ggml.token_type [INT32] 320 [3, 3, 3, 1, 1, 1, ...]" in lines


def test_listed_text_stays_text(tmp_path, capsys):
    def setup(writer):
        writer.add_string("a\x1b[2J\nb", "\x1b]0;title\x07\n")
        writer.add_float32("nan", np.nan)

    path = reference_gguf(tmp_path / "m.gguf", setup=setup)
    assert main(["inspect", str(path), "--metadata"]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert (len(lines), all(map(str.isprintable, lines))) == (8, True)
    assert main(["inspect", str(path), "--metadata", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metadata"]["nan"]["value"] == "nan"
