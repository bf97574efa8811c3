import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

import q7x2
from q7x2.io.sources import locate, open_container
from tests.support.conversion import open_in_llama_cpp
from tests.support.vocabularies import texts

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.granite),
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo\n\n0"}]


@pytest.fixture(scope="module", params=MODELS)
def converted(request, tmp_path_factory):
    folder, path = locate(request.param), tmp_path_factory.mktemp("real") / "ours.gguf"
    q7x2.convert(folder, path, "BF16")
    yield folder, path
    shutil.rmtree(path.parent)


def assert_same_model(path, reference):
    with open_container(path) as ours, open_container(reference) as theirs:
        assert ours.tensors.keys() == theirs.tensors.keys()
        for name, expected in theirs.tensors.items():
            found = ours.tensors[name]
            assert (found.format, found.shape) == (expected.format, expected.shape), name
            assert np.array_equal(found.read().view("u2"), expected.read().view("u2")), name
        architecture = theirs.metadata["general.architecture"]
        for key, value in theirs.typed_metadata.items():
            if key.startswith((f"{architecture}.", "general.file_type", "general.quantization")):
                assert repr(ours.typed_metadata[key]) == repr(value), key


@pytest.mark.slow
def test_bf16_has_the_reference_converters_tensors(converted):
    folder, path = converted
    if (script := shutil.which("convert_hf_to_gguf.py")) is None:
        pytest.skip("convert_hf_to_gguf.py is not on the PATH")
    reference = path.with_name("reference.gguf")
    command = [sys.executable, script, folder, "--outtype", "bf16", "--outfile", reference]
    subprocess.run(command, check=True, capture_output=True)
    assert_same_model(path, reference)


def test_llama_cpp_tokenizes_as_tokenizer_json_does(converted):
    folder, path = converted
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with open_in_llama_cpp(path, vocab_only=True) as llama:
        for text in ["\n\n0", "In 2024,  x\t= 1234.5\n\n\n  é 🙂", *texts()]:
            assert llama.tokenize(text.encode(), special=True) == original.encode(text).ids, text


def test_llama_cpp_uses_the_chat_template(converted):
    folder, path = converted
    original = AutoTokenizer.from_pretrained(folder)
    prompt = original.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    # AutoTokenizer swaps in GPT-2's pre-tokenizer, so the ids come from tokenizer.json itself.
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    with open_in_llama_cpp(path) as llama:
        assert llama.metadata["tokenizer.chat_template"] == original.chat_template
        assert llama.metadata["general.name"] in str(folder.parents[1])
        llama.create_chat_completion(CHAT, max_tokens=1)
        assert llama.input_ids[: llama.n_tokens].tolist() == expected
