"""Weights that go into GGUF's blocks unharmed: quantized safetensors, and floats on a Q4_0 grid."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import numpy as np

from q7x2.conversion.plan_file import matrices
from q7x2.errors import Notes, UnsupportedError
from q7x2.io.names import scale_name
from q7x2.io.tensor import FLOAT_FORMATS, Tensor, slice_reader
from q7x2.quants.array import split_gain
from q7x2.quants.formats.foreign import may_be_q4_0
from q7x2.quants.formats.table import BLOCKS
from q7x2.quants.quantizers.grids import BLOCK, encode_on_grid, is_on_grid

# The architectures whose `.scale` tensors llama.cpp b8646 applies rightly, if there is no bias.
_SCALED_IN_OLD_BUILDS = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
# The matrices for which llama.cpp reads no `.scale` tensor.
_WITHOUT_SCALE = (
    *("token_embd", "per_layer_token_embd", "per_layer_model_proj"),
    *("inp_gate", "proj", "ssm_ba", "in_proj", "out_proj"),
    *("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_v_b"),
    *("attn_kv", "attn_output_a", "attn_output_b", "attn_compressor_kv", "attn_compressor_gate"),
)

GRID_FORMAT = "Q4_0"
SAMPLE_WEIGHTS = 1 << 14


def gguf_equivalents(
    tensors: Mapping[str, Tensor], only: str | None = None, *, read: bool = True
) -> dict[str, Tensor]:
    """The tensors, with each that has a lossless GGUF form in that form. Names are GGUF's.

    MXFP4 is in that form from the start. NVFP4's multiplier moves to a `.scale` tensor, and
    symmetric 4-bit integers become Q4_0. Whether that is exact depends on the values, so each
    candidate is read once. With `only`, tensors are repacked into that format and no other.

    Without `read`, every candidate is taken to fit. The result is then good only for planning.
    """
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.format == "NVFP4" and tensor.has_gain and only in (None, "NVFP4"):
            result |= _with_scale_beside(name, tensor, tensors.get(scale_name(name)), read)
        elif may_be_q4_0(tensor.format) and only in (None, "Q4_0"):
            result |= _as_q4_0(name, tensor, read)
    return result


def with_gains_folded(
    repacked: Mapping[str, Tensor], rounded: Mapping[str, Tensor], model: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The `repacked` tensors, with the `rounded` ones in place of theirs.

    Those come from the `model`'s floats, which include NVFP4's multiplier. So its `.scale` goes.
    """
    result = {**repacked, **rounded}
    for scale in {scale_name(name) for name in rounded if name.endswith(".weight")}:
        if scale not in model:
            result.pop(scale, None)
        elif scale not in rounded:
            result[scale] = model[scale].encoded(repacked[scale].format, scale)
    return result


def other_changes(tensors: Mapping[str, Tensor], formats: Mapping[str, str]) -> Iterator[str]:
    """What a conversion of quantized safetensors does besides repacking."""
    packed = [name for name, tensor in tensors.items() if tensor.is_quantized]
    if widened := [n for n in packed if formats[n] == "F32" and not tensors[n].has_blocks]:
        yield (
            f"This is no repack: {len(widened)} tensors, such as {widened[0]!r} "
            f"({tensors[widened[0]].format}), are written as F32, which keeps their values in far "
            "more bytes. For a small file, choose a recipe and pass --allow-requantize."
        )
    rounded = [n for n, to in formats.items() if to in BLOCKS and not tensors[n].is_quantized]
    if rounded and packed and all(formats[name] == tensors[name].format for name in packed):
        yield (
            f"This conversion is not lossless: {len(packed)} quantized tensors keep their values, "
            f"but the recipe quantizes {len(rounded)} float ones, such as {rounded[0]!r}. "
            "The recipe COPY keeps those too."
        )


def needs_of_llama_cpp(architecture: str, formats: Mapping[str, str]) -> Iterator[str]:
    """Only recent builds apply some NVFP4 multipliers."""
    scaled = [n for n, format in formats.items() if format == "NVFP4" and scale_name(n) in formats]
    is_biased = any(name.removesuffix("weight") + "bias" in formats for name in scaled)
    if scaled and (is_biased or architecture not in _SCALED_IN_OLD_BUILDS):
        yield (
            f"This {architecture} model in NVFP4 needs a recent build of llama.cpp. Builds as late "
            "as b9222 may leave out or misplace its multipliers, and give NaN or wrong results."
        )


def _as_q4_0(name: str, tensor: Tensor, read: bool) -> dict[str, Tensor]:
    """The tensor as Q4_0, or nothing if its values do not fit that exactly."""
    if tensor.has_order and not read:
        return {}
    try:
        if read:
            tensor.blocks()
    except UnsupportedError:
        return {}
    return {name: Tensor.from_blocks("Q4_0", tensor.shape, tensor.blocks, tensor.sources)}


def _with_scale_beside(
    name: str, tensor: Tensor, own_scale: Tensor | None, read: bool
) -> dict[str, Tensor]:
    """NVFP4 blocks and a `.scale` tensor with a multiplier for each matrix, or else nothing.

    `own_scale` is one that the model has already, as Gemma 4 has for each expert's output.
    """
    if tensor.has_order:
        return {}
    # Any multiplier but 1 stands in for those that are not read.
    row_gains = split_gain(tensor.packed())[1] if read else np.full(tensor.shape[:-1], 2, "f4")
    gains = np.asarray(row_gains).reshape(*tensor.shape[:-2] or (1,), -1)
    scale = gains[..., 0].copy()
    takes_no_scale = name.split(".")[-2] in _WITHOUT_SCALE
    if (gains != scale[..., None]).any() or (takes_no_scale and (scale != 1).any()):
        return {}

    def read_blocks() -> np.ndarray:
        weight, _ = split_gain(tensor.packed())
        return weight.to_bytes()

    result = {name: Tensor.from_blocks("NVFP4", tensor.shape, read_blocks, tensor.sources)}
    if (scale != 1).any():
        product = scale if own_scale is None else scale * own_scale.floats()
        result[scale_name(name)] = Tensor("F32", scale.shape, lambda: product, tensor.sources)
    return result


def trained_grids(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The float matrices that lie on a Q4_0 grid, in Q4_0.

    Few models have any. So the others are read only if the first `ffn_down` is one.
    """
    floats = {
        name: tensor
        for name in matrices(tensors)
        if (tensor := tensors[name]).format in FLOAT_FORMATS and tensor.shape[-1] % BLOCK == 0
    }
    witness = next((tensor for name, tensor in floats.items() if ".ffn_down" in name), None)
    if witness is None or not _is_on_grid(witness):
        return {}
    return {
        name: Tensor.from_blocks(
            GRID_FORMAT, each.shape, partial(_blocks, name, each), each.sources
        )
        for name, each in floats.items()
        if _is_on_grid(each)
    }


def grid_notes(found: Collection[str], formats: Mapping[str, str], is_rebalanced: bool) -> Notes:
    """Which of the tensors that were `found` on a grid keep it."""
    kept = [name for name in found if formats[name] == GRID_FORMAT and not is_rebalanced]
    lost = [name for name in found if name not in kept and formats[name] not in FLOAT_FORMATS]
    if not kept and not lost:
        return []
    message = (
        f"{len(found)} matrices lie on a Q4_0 grid, as quantization-aware training leaves them."
    )
    if kept:
        message += f" {len(kept)} are written with their trained scales and codes."
    if lost:
        message += f" {len(lost)} are rounded again. The recipe Q4_0 keeps them nearly exact"
        message += ", without --rebalance." if is_rebalanced else "."
    return [message]


def _is_on_grid(tensor: Tensor) -> bool:
    """Judged by the first rows of the first matrix."""
    read, rows = slice_reader(tensor), slice(max(1, SAMPLE_WEIGHTS // tensor.shape[-1]))
    return is_on_grid(read(rows) if len(tensor.shape) == 2 else read(0)[rows])


def _blocks(name: str, tensor: Tensor) -> np.ndarray:
    return encode_on_grid(tensor.floats(), name=f"tensor {name!r}")
