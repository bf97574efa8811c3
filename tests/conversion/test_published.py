"""Each family's published checkpoint at tiny sizes: llama.cpp runs it as transformers does."""

import json

import pytest
import torch
import transformers

import q7x2
from q7x2.models.families import FAMILIES, family_of_config
from tests.support.conversion import open_in_llama_cpp
from tests.support.families import assert_same_model, bound
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.published import PUBLISHED, write_published
from tests.support.vocabularies import TEXTS

TOKENS = random_tokens(1, 20)


def test_every_family_of_decoders_has_a_published_checkpoint():
    """Those of encoders are in test_encoders.py and tests/inference."""
    found = {family_of_config(each.config, "")[0].architecture for each in PUBLISHED.values()}
    assert found == {family.architecture for family in FAMILIES if not family.is_encoder}


@pytest.mark.filterwarnings("ignore::UserWarning:q7x2")
@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_runs_the_conversion_as_transformers_runs_the_folder(name, tmp_path):
    published, folder, path = PUBLISHED[name], tmp_path / name, tmp_path / "model.gguf"
    model = write_published(folder, published)
    assert set(published.names) <= q7x2.open_checkpoint(folder).container.tensors.keys()
    q7x2.convert(folder, path, "F32")
    assert_same_model(path, folder)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor(TOKENS), use_cache=False).logits.numpy()
    # llama.cpp rounds the inputs of MXFP4 products to 8 bits, and always rounds YaRN's range.
    bound_of_error = 5e-2 if name == "gpt-oss-20b" else 2e-3
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < bound_of_error

    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    ours, end = [q7x2.load_tokenizer(folder), q7x2.load_tokenizer(path)], oracle.eos_token
    forced = [oracle.bos_token_id] if name.startswith("gemma-4") else []
    with open_in_llama_cpp(path, vocab_only=True) as llama:
        for text in [f"{text}{end}" for text in TEXTS[2:-1] if text[0] != " "]:
            ids = forced + oracle.encode(text)
            assert [tokenizer.encode(text) for tokenizer in ours] == [ids, ids], text
            assert llama.tokenize(text.encode(), special=True) == ids, text
        stops = {i for i in range(llama.n_vocab()) if is_stop(llama, i)}

    generation = json.loads((folder / "generation_config.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    stated = generation.get("eos_token_id", config.get("eos_token_id", []))
    assert {oracle.eos_token_id, *(stated if isinstance(stated, list) else [stated])} <= stops
    assert set(bound(path).spec.suppressed_tokens) == set(generation.get("suppress_tokens", []))


def is_stop(llama, token):
    api = pytest.importorskip("llama_cpp")
    return api.llama_vocab_is_eog(api.llama_model_get_vocab(llama.model), token)
