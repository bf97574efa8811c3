import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, XLMRobertaConfig

import q7x2
from q7x2.io.gguf.writer import write_gguf
from tests.support.encoder_vocabularies import COMMON, assert_encodes_as, save_whole
from tests.support.marks import slow_but_for
from tests.support.vocabularies import MARKS, to_gguf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # its tokenizer.json pads and truncates
CASED = "google-bert/bert-base-cased"
XLM_R = "FacebookAI/xlm-roberta-base"
FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "sentencepiece.bpe.model"]


def fetched(repository, folder):
    source = Path(snapshot_download(repository, allow_patterns=FILES))
    for pattern in FILES:
        for file in source.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    return folder


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


@pytest.mark.filterwarnings("ignore:.*llama.cpp")
@pytest.mark.parametrize(
    "repository", slow_but_for([MINILM], [MINILM, CASED, "FacebookAI/roberta-base", XLM_R])
)
def test_folder_and_conversion(repository, tmp_path):
    folder, path = fetched(repository, tmp_path), tmp_path / "vocabulary.gguf"
    oracle = AutoTokenizer.from_pretrained(folder)
    assert_encodes_as(q7x2.load_tokenizer(folder), oracle)
    with path.open("wb") as stream:
        write_gguf(stream, {"general.architecture": "bert"} | to_gguf(folder, len(oracle)), [], [])
    assert_encodes_as(q7x2.load_tokenizer(path), oracle)

    if repository != CASED:  # which the llama-tokenize of older builds lowercases
        # Those builds also keep an accent that is a character of its own.
        text = " ".join(text for text in COMMON if text != MARKS or repository != MINILM)
        command = [program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
        result = subprocess.run(command, input=text.encode(), check=True, capture_output=True)
        assert json.loads(result.stdout) == oracle.encode(text)


@pytest.mark.slow
def test_the_reference_converters_xlm_r(tmp_path):
    """That converter writes add_bos_token as false, and loses `<mask>` and the id of `<unk>`."""
    folder, path = tmp_path, tmp_path / "reference.gguf"
    save_whole("xlm-roberta", folder)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 512}')  # as published
    rows = len(AutoTokenizer.from_pretrained(folder))
    XLMRobertaConfig(vocab_size=rows, architectures=["XLMRobertaModel"]).save_pretrained(folder)
    script = program("convert_hf_to_gguf.py")
    command = [sys.executable, script, folder, "--vocab-only", "--outfile", path]
    subprocess.run(command, check=True, capture_output=True)
    with pytest.warns(UserWarning, match="add_bos_token"):
        tokenizer = q7x2.load_tokenizer(path)
    assert_encodes_as(tokenizer, AutoTokenizer.from_pretrained(folder))
