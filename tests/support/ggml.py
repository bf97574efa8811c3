"""llama.cpp's logits, and ggml's own quantizers and decoders, through llama-cpp-python."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

NEEDS_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS")


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


@cache
def _library():
    llama_cpp = pytest.importorskip("llama_cpp", reason="ggml comes with the `peer` extra")
    library = ctypes.CDLL(str(min((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base*"))))
    library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
    library.ggml_quantize_chunk.argtypes = (c_int, *[c_void_p] * 2, *[c_int64] * 3, c_void_p)
    library.ggml_validate_row_data.argtypes = (c_int, c_void_p, c_size_t)
    library.ggml_validate_row_data.restype = c_bool
    return library


def llama_cpp_logits(path, tokens, **options):
    """With exact attention, for int `[1, T]`."""
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the `peer` extra")
    exact = {"type_k": 0, "type_v": 0, "flash_attn": False, "n_threads": 1, "n_threads_batch": 1}
    size = max(128, tokens.shape[1])
    peer = llama_cpp.Llama(
        str(path), n_ctx=size, logits_all=True, verbose=False, **exact, **options
    )
    peer.eval(tokens[0].tolist())
    return peer.scores[None, : tokens.shape[1]].copy()


def _type(format):
    kind = 42 if format == "Q2_0" else gguf.GGMLQuantizationType[format].value
    return kind, _library().ggml_get_type_traits(kind).contents


def quantize(matrix, format, importance=None):
    """Float `[..., K]` -> uint8 `[..., row bytes]`. `importance` is `[K]`."""
    if importance is None and format in NEEDS_IMPORTANCE:
        raise ValueError(f"ggml aborts on {format} without importance")
    kind, traits = _type(format)
    values = np.ascontiguousarray(matrix, np.float32)
    *outer, columns = values.shape
    blocks = np.zeros((*outer, columns // traits.block_size * traits.block_bytes), np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32).ctypes
    _library().ggml_quantize_chunk(
        kind, values.ctypes, blocks.ctypes, 0, values.size // columns, columns, weights
    )
    return blocks


def dequantize(blocks, format):
    """uint8 `[..., row bytes]` -> float32 `[..., K]`."""
    _, traits = _type(format)
    blocks = np.ascontiguousarray(blocks)
    if format == "F32":
        return blocks.view(np.float32)
    *outer, size = blocks.shape
    values = np.empty((*outer, size // traits.block_bytes * traits.block_size), np.float32)
    traits.to_float(blocks.ctypes, values.ctypes, values.size)
    return values


def is_valid(blocks, format):
    """Whether llama.cpp's `--check-tensors` accepts the blocks."""
    blocks = np.ascontiguousarray(blocks)
    return _library().ggml_validate_row_data(_type(format)[0], blocks.ctypes, blocks.size)


def error_weights(matrix, format, importance=None):
    """The weight that ggml's search gives each squared error, or None where it does not search."""
    x = np.asarray(matrix, np.float64)

    def power(size):
        return (x * x).reshape(-1, size).mean(-1).repeat(size).reshape(x.shape)

    if format in ("Q4_0", "Q4_1", "Q5_0", "Q5_1"):
        return None if importance is None else importance * np.sqrt(power(x.shape[-1]) + x * x)
    if not (format.startswith("IQ") or format.endswith("_K")):
        return None
    block = _type(format)[1].block_size
    if importance is not None:
        floor = 1 if format in ("Q2_K", "IQ2_XXS", "IQ2_XS") else 2
        return importance * (x**0 if format == "Q6_K" else np.sqrt(floor * power(block) + x * x))
    if format in ("Q4_K", "Q5_K"):
        return np.sqrt(power(32)) + np.abs(x)
    return {"Q2_K": np.abs(x), "IQ2_S": power(block) / 2 + x * x}.get(format, x * x)
