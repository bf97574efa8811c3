"""Published weights, against transformers."""

import ctypes

import gguf
import jax
import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.io.sources import locate
from tests.conftest import SMOL
from tests.support.numeric import relative_error

pytestmark = pytest.mark.optimized
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "Blocks of 32 weights share one scale, so that a file of 135 million takes only 92 MB. Really!"
)


@pytest.fixture(scope="module", params=[SMOL, pytest.param(GRANITE, marks=pytest.mark.granite)])
def folder(request):
    return locate(request.param)


@pytest.fixture(scope="module")
def tokens(folder):
    return np.array([q7x2.load_tokenizer(folder).encode(TEXT)[:24]])


@pytest.fixture(scope="module")
def float_gguf(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "BF16.gguf"
    q7x2.convert(folder, path, "BF16")
    return path


def reference_logits(folder, tokens, quantized=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        if quantized is not None:
            put_dequantized(model, quantized)
        return model(torch.tensor(tokens)).logits.numpy()


def put_dequantized(model, path):
    """Give `model` the matrices of a GGUF, as the gguf package decodes and names them."""
    config = model.config
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}

    def take(name):
        tensor = tensors.pop(f"{name}.weight")
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if count := heads.get(name.rpartition(".")[2]):
            values = (
                values.reshape(count, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        return values

    for name, parameter in model.named_parameters():
        block = "blk." + "".join(name.split(".")[2:3])
        if parameter.ndim == 3 and parameter.shape[2] == config.hidden_size:
            values = np.concatenate(
                [take(f"{block}.ffn_{part}_exps") for part in ("gate", "up")], 1
            )
        elif parameter.ndim == 3:
            values = take(f"{block}.ffn_down_exps")
        else:
            source = name.removesuffix(".weight")
            values = take(f"{block}.ffn_gate_inp" if "router" in name else names.get_name(source))
        parameter.copy_(torch.tensor(values))
    assert not tensors


def test_a_folders_logits(folder, tokens):
    found = q7x2.forward(q7x2.load(folder), tokens)
    assert found.dtype == np.float32
    print(error := relative_error(found, reference_logits(folder, tokens)))
    assert error < 1e-3


@pytest.mark.parametrize("recipe", ["Q4_0", "Q4_K_M"])
@pytest.mark.slow
def test_llama_cpps_files_whole_and_stepped(folder, float_gguf, tokens, recipe):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the `peer` extra")
    path, settings = float_gguf.with_stem(recipe), llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    assert not llama_cpp.llama_model_quantize(
        bytes(float_gguf), bytes(path), ctypes.byref(settings)
    )

    model = q7x2.load(path)
    assert model.nbytes < 1.15 * path.stat().st_size
    whole = jax.jit(q7x2.forward)(model, tokens)
    cache, step = q7x2.init_cache(model, 1, 64), jax.jit(q7x2.step, donate_argnames="cache")
    stepped = []
    for token in tokens.T:
        logits, cache = step(model, token[None], cache)
        stepped.append(logits)
    errors = (
        relative_error(whole, reference_logits(folder, tokens, path)),
        relative_error(np.concatenate(stepped, 1), whole),
    )
    print(errors, model.nbytes / path.stat().st_size)
    assert errors[0] < 1e-3
    assert errors[1] < 1e-4
