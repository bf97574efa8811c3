"""The example in each public docstring runs, on tiny models under the names that it uses."""

import functools
import inspect
import re
import shutil
import textwrap
from unittest.mock import Mock, create_autospec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants

import q7x2
from tests.support.calibration import PROSE
from tests.support.encoders import add_pooling, write_encoder, write_reranker
from tests.support.marks import slow_but_for
from tests.support.tiny import write_tiny_model
from tests.support.vision import noise, write_vision_model

SMOL, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
# These compile a whole model, which takes seconds.
SLOW = {
    *("Cache", "Cache.truncate", "Model", "Tokenizer.encode", "forward", "run_layer", "step"),
    *("Chat", "Reply", "Tokenizer.decode_stream", "generate", "stream"),
    *("Comparison", "Lora", "Site", "diff", "dump", "tap"),
    *("ImagePrompt", "collect_image_imatrix", "image_prompt"),
    *("collect_imatrix", "convert", "evaluate", "harness_model", "score"),
}


def public_objects():
    yield "quants.decode", q7x2.quants.decode
    for name in q7x2.__all__:
        yield name, (value := getattr(q7x2, name))
        if inspect.isclass(value):
            for key, member in inspect.getmembers(value):
                if not key.startswith("_") and not inspect.isclass(member):
                    yield f"{name}.{key}", member


def example_of(value):
    blocks = re.findall(r"(?s)```python\n(.*?)```", inspect.getdoc(value) or "")
    return "".join(map(textwrap.dedent, blocks))


EXAMPLES = {name: example for name, value in public_objects() if (example := example_of(value))}


def write_text(path, _):
    path.write_text(PROSE * 8, encoding="utf-8")


def write_image(path, _):
    noise(16, 16).save(path)


def write_decoder(path, _):
    write_tiny_model(path, "llama", num_hidden_layers=4)


def write_embedder(path, _):
    add_pooling(write_encoder(path, "bert"), "mean_tokens")


def write_gguf(path, made):
    q7x2.convert(made(SMOL), path, "BF16" if "BF16" in path.name else "Q8_0")


def write_mmproj(path, made):
    q7x2.convert(made(SMOLVLM), path.with_name("decoder.gguf"), "F16", mmproj=path)


def write_dump(path, made):
    q7x2.dump(q7x2.load(made("model.gguf")), [5, 6, 7], path, taps="blk.*.output", steps=0)


# What the examples read. A folder with the name of a Hub id is taken before the Hub.
FILES = {
    SMOL: write_decoder,
    SMOLVLM: lambda path, _: write_vision_model(path, "smolvlm"),
    "sentence-transformers/all-MiniLM-L6-v2": write_embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda path, _: write_reranker(path, "bert"),
    **dict.fromkeys(["model.gguf", "model-Q4_K_M.gguf", "Q4_K_M.gguf", "BF16.gguf"], write_gguf),
    **dict.fromkeys(["mmproj-F16.gguf", "mmproj-model-Q8_0.gguf"], write_mmproj),
    **dict.fromkeys(["dump-float", "dump-q4"], write_dump),
    **dict.fromkeys(["wiki.train.txt", "wiki.test.txt"], write_text),
    **dict.fromkeys(["cat.jpg", "receipt.png"], write_image),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives the path of one of `FILES`, which is written when it is first asked for."""

    @functools.cache
    def made(name):
        path = tmp_path_factory.mktemp("example") / name
        FILES[name](path, made)
        return path

    return made


class Namespace(dict):
    """Globals that make a variable only if the example reads it before setting it."""

    def __init__(self, makers):
        super().__init__(jax=jax, jnp=jnp, np=np, q7x2=q7x2)
        self.makers = makers

    def __missing__(self, key):
        return self.setdefault(key, self.makers[key]())


def variables(name, example, made):
    """A function for each variable that an example may take as given."""
    source = SMOLVLM if "tower" in example else "model.gguf"
    model = functools.cache(lambda: q7x2.load(made(source)))
    ids = [5, 6, 7]
    tokens = np.ones((2, 100), np.int32) if name == "Cache" else np.array([ids])

    def layer():
        tensors = model().tensors("blk.0.*")
        arrays = {key.removeprefix("blk.0."): tensor for key, tensor in tensors.items()}
        return q7x2.Layer.from_arrays(model().spec.layers[0], arrays)

    def lm_eval():
        """Its tasks download their data, so only the call's signature is checked."""
        module = pytest.importorskip("lm_eval", reason="it comes with the `harness` extra")
        return Mock(["simple_evaluate"], simple_evaluate=create_autospec(module.simple_evaluate))

    return {
        "model": model,
        "tokenizer": lambda: q7x2.load_tokenizer(made(source)),
        "tower": lambda: q7x2.load_tower(made(SMOLVLM)),
        "adapter": lambda: q7x2.Lora.init(model(), rank=2),
        "cache": lambda: q7x2.step(model(), tokens, q7x2.init_cache(model(), max_tokens=256))[1],
        "layer": layer,
        "x": lambda: np.ones((1, 3, model().spec.width), np.float32),
        "ids": lambda: ids,
        "tokens": lambda: tokens,
        "prompt": lambda: tokens if name == "step" else ids,
        "lm_eval": lm_eval,
    }


@pytest.mark.parametrize("name", slow_but_for(EXAMPLES.keys() - SLOW, EXAMPLES))
def test_an_example_runs(name, made, tmp_path, monkeypatch):
    example = EXAMPLES[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    inputs = FILES.keys() & re.findall(r'"(.*?)"', example)
    if name == "dump":
        inputs.discard("dump-q4")  # there it is the output
    for file in inputs:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (shutil.copytree if made(file).is_dir() else shutil.copy)(made(file), file)

    code = compile(example, f"<the example of {name}>", "exec")
    exec(code, Namespace(variables(name, example, made)))


def test_the_examples_are_found():
    assert {"quants.decode", "load", "Model", "Model.replace", *SLOW} <= EXAMPLES.keys()
