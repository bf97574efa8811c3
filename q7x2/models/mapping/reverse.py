"""From GGUF back to Hugging Face: a config.json from the spec, and tensors by undoing the rules."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import NGRAM_TABLE
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_tensors
from q7x2.models.families import family_of_config
from q7x2.models.mapping import ngrams, pooling, rope
from q7x2.models.mapping.family import Family, Rule
from q7x2.models.mapping.translation import candidates, layer_spec_of, row_axis, source_shape
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec
from q7x2.quants.formats.table import DTYPES

# The flags of config.json that are set if a model has these biases.
_BIAS_FLAGS = {
    "mlp_bias": "ffn_down.bias",
    "mamba_proj_bias": "ssm_out.bias",
    "conv_bias": "shortconv.conv.bias",
}


def config_of(
    family: Family, gguf: Settings, spec: ModelSpec, tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The config.json of a model. Raises if loading it would not give `spec` again."""
    divisors = {name: t.floats() for name, t in tensors.items() if name.startswith("rope_")}
    config: dict[str, Any] = {
        key.config: (gguf.at(0).count if key.kind is int else gguf.number)(key.gguf)
        for key in family.keys
        if key.gguf in gguf and np.any(gguf.values[gguf.full_name(key.gguf)])
    }
    # Where the output projection cannot have a bias, `attention_bias` is about the others.
    biases = ("attn_output.bias", *(() if "attn_output" in family.biases else ["attn_q.bias"]))
    config |= {
        "vocab_size": spec.vocab_size,
        "num_hidden_layers": len(spec.layers),
        "tie_word_embeddings": spec.tied,
        "attention_bias": any(name.endswith(biases) for name in tensors),
    }
    for flag, bias in _BIAS_FLAGS.items():
        if any(name.endswith(bias) for name in tensors):
            config[flag] = True
    # Where layers differ, config.json's top-level keys describe one that has RoPE and no window.
    if mixers := spec.attentions:
        mixer = max(reversed(mixers), key=lambda each: (each.rope is not None, not each.window))
        config |= {"num_key_value_heads": mixer.kv_heads, "head_dim": mixer.head_dim}
        config |= {} if mixer.causal or family.is_encoder else {"is_causal": False}
        if mixer.rope is not None:
            config |= rope.config(mixer.rope, mixer.head_dim, divisors)
    config = family.config(spec, config | family.implied(tensors))

    if lost := next(_lost(config, gguf.origin, spec, tensors, divisors), None):
        raise UnsupportedError(
            f"{gguf.origin} has a setting that a {config['model_type']} config.json cannot "
            f"express: {lost}. Write a plain safetensors file instead."
        )
    return config


def _lost(
    config: dict[str, Any],
    origin: str,
    spec: ModelSpec,
    tensors: Mapping[str, Tensor],
    divisors: Mapping[str, np.ndarray],
) -> Iterator[str]:
    """Translate `config` to a spec again, and name each setting that comes out differently."""
    family, settings = family_of_config(config, f"The config.json for {origin}")
    gguf = family.settings(family.metadata(settings), settings.origin)
    if not family.is_encoder:
        gguf = gguf.over(pooling.decoder_keys(settings, gguf))
    if spec.ngrams:  # the folder holds these in a tensor
        gguf = gguf.changed({ngrams.MULTIPLIERS: list(spec.ngrams.multipliers)})
    again = family.spec(gguf, tensors.__contains__)
    # These are in other files than config.json.
    again = replace(again, suppressed_tokens=spec.suppressed_tokens, pooling=spec.pooling)
    yield from _differences(asdict(spec), asdict(again), "model")
    generated = family.generated(settings)
    for name in divisors.keys() | generated.keys():
        stored = tensors[name].floats() if name in tensors else 1
        if not np.allclose(generated.get(name, 1), stored, rtol=1e-5):
            yield name


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, tuple):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from _differences(value, new.get(key), f"{path}.{key}")
    elif old != new and not (isinstance(old, float) and math.isclose(old, new or 0, rel_tol=1e-6)):
        yield f"{path} = {old}"


class _Piece(NamedTuple):
    """A GGUF tensor, or one expert of it, as a part of a Hugging Face tensor."""

    name: str
    expert: int | None
    expected: TensorSpec
    rule: Rule
    layer: LayerSpec

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return source_shape(self.rule, self.expected, self.layer, self.name)


def restored(
    config: dict[str, Any], spec: ModelSpec, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Hugging Face's tensors by name, in float32 and read on demand.

    Those that `config` implies, such as RoPE's tables, are left out.
    """
    family, settings = family_of_config(config, "config.json")
    tensor_specs, rules = expected_tensors(spec), family.rules
    implied = {*family.generated(settings), *(name for name in tensors if name.startswith("rope_"))}
    remaining = {name: tensor for name, tensor in tensors.items() if name not in implied}
    whole = ngrams.to_folder(spec, remaining.pop(NGRAM_TABLE)) if spec.ngrams else {}
    # Some GGUF tensors have no rule: multiply scales into their weights, and split fused experts.
    for name in [name for name in remaining if not any(candidates(rules, name))]:
        weight = name.removesuffix("scale") + "weight"
        if name.endswith(".scale") and weight in remaining:
            remaining[weight] = remaining[weight].scaled(remaining.pop(name))
    for name in [name for name in remaining if not any(candidates(rules, name))]:
        if not name.endswith("ffn_gate_up_exps.weight"):
            raise UnsupportedError(f"Tensor {name!r} has no place in a Hugging Face model.")
        fused = remaining.pop(name)
        for half, part in enumerate(("gate", "up")):
            remaining[name.replace("gate_up", part)] = _half(fused, half)

    pieces: dict[str, list[_Piece]] = {}
    for name, tensor in remaining.items():
        rule, source = next(candidates(rules, name))
        source = re.sub(r"^model\.", family.prefix, source)
        is_split = "{e}" in source
        is_matrix = name not in tensor_specs or tensor_specs[name].is_matrix
        expected = TensorSpec(tensor.shape[1:] if is_split else tensor.shape, is_matrix)
        for expert in range(tensor.shape[0]) if is_split else [None]:
            piece = _Piece(name, expert, expected, rule, layer_spec_of(spec, name))
            pieces.setdefault(source.format(e=expert), []).append(piece)

    # Experts are written one after another, so keep the last stack that was dequantized.
    floats = lru_cache(maxsize=1)(lambda name: remaining[name].floats())
    for source, parts in pieces.items():
        format = "I64" if parts[0].rule.integers else "F32"
        read = partial(_whole, parts, floats, DTYPES[format])
        whole[source] = Tensor(format, parts[0].whole_shape, read, (source,))
    return whole


def _half(fused: Tensor, half: int) -> Tensor:
    experts, rows, columns = fused.shape
    shape = (experts, rows // 2, columns)
    return Tensor("F32", shape, lambda: np.split(fused.floats(), 2, axis=1)[half], fused.sources)


def _whole(
    pieces: list[_Piece], floats: Callable[[str], np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """Assemble a Hugging Face tensor, by writing each piece to where its rule takes it from."""
    if sum(math.prod(piece.expected.shape) for piece in pieces) != math.prod(pieces[0].whole_shape):
        raise UnsupportedError(f"Tensor {pieces[0].name!r} lacks the one that it is stored with.")
    whole = np.empty(pieces[0].whole_shape, dtype)
    for name, expert, expected, rule, layer in pieces:
        values = floats(name) if expert is None else floats(name)[expert]
        if rule.by_head and rule.rows is not None:
            by_head = rule.rows(layer).index.reshape(len(values), -1)
            whole[by_head] = values.mT if rule.transposed else values
            continue
        view = whole if rule.unit_axis is None else whole.squeeze(rule.unit_axis)
        view = view.reshape(expected.shape) if rule.flat else view
        view = view.swapaxes(-1, -2) if rule.transposed and expected.is_matrix else view
        index: list[slice | np.ndarray] = [slice(None)] * view.ndim
        if rule.rows is not None:
            index[row_axis(expected, name)] = rule.rows(layer).index
        if rule.columns is not None and expected.is_matrix:
            index[-1] = rule.columns(layer).index
        view[tuple(index)] = values if rule.values is None else rule.values.to_source(values)
    return whole
