"""Low-rank adapters: trained beside packed weights, and saved as llama.cpp's adapter files."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree import static

from q7x2.arguments import checked_count, checked_number
from q7x2.errors import ArgumentError, UnsupportedError, warn
from q7x2.exporting import exportable
from q7x2.io.atomic import atomic_write
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import write_gguf
from q7x2.io.names import EMBEDDING, in_layer, layer_of, split_layer
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.sources import open_container, open_headers
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import Adapter, LowRank, check_adapter_mark, multiplier_of
from q7x2.lora.files import bind_base, open_adapter, peft_factors
from q7x2.lora.gguf_file import adapter_keys, adapter_tensors, misread_factors, read_gguf_adapter
from q7x2.lora.peft_writer import write_peft
from q7x2.lora.rounding import Rounding
from q7x2.models.checks import check_model
from q7x2.models.expected import expected_tensors
from q7x2.models.model import Model, stacks_of, tensor_summaries, unadapted_tensor, with_factors
from q7x2.models.spec import ModelSpec
from q7x2.models.weights.banks import Stack
from q7x2.quants.array import QuantizedArray, is_traced

Factors = tuple[Array, Array]


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Lora:
    """A low-rank adapter, as a pytree. It adds `alpha / rank * b @ a` to chosen matrices.

    The matrices stay packed: the adapter's product is computed beside theirs.

    Attributes:
        factors: The pair `a` `[rank, K]` and `b` `[N, rank]`, by the matrix's GGUF name. For
            experts, each has one more axis in front. An adapter from a file may also have them for
            `token_embd.weight`, whose `N` is the vocabulary; a tied head stays unchanged.
        alpha: The scale's numerator. As in llama.cpp, 0 stands for each matrix's rank.
        architecture: That of the model it was made for.
        rebalancing: That model's `spec.rebalancing`.

    Example:
        ```python
        def loss(adapter, model, tokens):
            logits = q7x2.forward(adapter.apply(model), tokens[:, :-1])
            logs = jax.nn.log_softmax(logits)
            return -jnp.take_along_axis(logs, tokens[:, 1:, None], axis=-1).mean()

        adapter = q7x2.Lora.init(model, rank=8)
        gradients = jax.jit(jax.grad(loss))(adapter, model, tokens)
        ```
    """

    factors: dict[str, Factors]
    alpha: float = static()
    architecture: str = static()
    rebalancing: str = field(default="", metadata={"static": True})

    @classmethod
    def init(
        cls,
        model: Model,
        rank: int = 8,
        targets: str | Iterable[str] = ("attn_*",),
        *,
        alpha: float | None = None,
        seed: int = 0,
    ) -> Self:
        """Make an adapter that changes nothing yet: `a` is random and `b` is zero.

        Args:
            model: The model to adapt.
            rank: The rank of each pair of factors.
            targets: Patterns of projections, such as `attn_q`, `ffn_*` or `blk.3.ffn_down`,
                as for `Model.tensors`.
            alpha: The scale's numerator; the rank by default.
            seed: The seed for `a`.

        Returns:
            The adapter, in float32.
        """
        check_model(model)
        rank, shapes = checked_count("rank", rank), _adaptable(model.spec)
        alpha = checked_number("alpha", rank if alpha is None else alpha, 1e-30)
        random, factors = np.random.default_rng(checked_count("seed", seed, 0)), {}
        for target in [targets] if isinstance(targets, str) else targets:
            stem = str(target).removesuffix(".weight")
            patterns = f"{stem}.weight", in_layer("*", f"{stem}.weight")
            names = [name for name in shapes if any(fnmatchcase(name, p) for p in patterns)]
            if not names:
                known = sorted({split_layer(name)[1].removesuffix(".weight") for name in shapes})
                raise ArgumentError(f"No projection matches {target!r}. Try {', '.join(known)}.")
            for name in names:
                *experts, rows, columns = shapes[name]
                a = random.standard_normal((*experts, rank, columns), "f4") / math.sqrt(columns)
                factors[name] = a, np.zeros((*experts, rows, rank), np.float32)
        spec = model.spec
        return cls(jax.device_put(factors), alpha, spec.architecture, spec.rebalancing)

    @classmethod
    def load(cls, path: StrPath, *, base: StrPath | None = None) -> Self:
        """Read an adapter.

        Args:
            path: A GGUF adapter file, as `save` or llama.cpp's converter writes it, or a PEFT
                folder. Either may be a Hub id.
            base: For a PEFT folder, the source of the model that it was trained on, which says how
                to reorder its factors. By default, the one that adapter_config.json names.

        Returns:
            The adapter, in float32.
        """
        with open_adapter(path, open_container) as stored:
            is_gguf = stored.kind == "gguf"
            adapter = read_gguf_adapter(stored) if is_gguf else peft_factors(stored, base)[0]
            warn(*adapter.notes)
            return cls(*fields_of(adapter))

    def save(self, path: StrPath, *, overwrite: bool = False, q7x2_only: bool = False) -> None:
        """Write a GGUF adapter, which llama.cpp takes with `--lora`.

        Args:
            path: The file to write.
            overwrite: Replace the file if it exists.
            q7x2_only: Write it although llama.cpp would not apply some of its factors.
        """
        if str(path).endswith(("/", os.sep, ".safetensors")) or expand_home(path).is_dir():
            raise ArgumentError(
                f"save writes one GGUF file, which {path} does not name. For a PEFT folder, call "
                "save_peft(folder, base=source)."
            )
        adapter = self._as_adapter()
        if (misread := misread_factors(adapter)) and not q7x2_only:
            raise UnsupportedError(f"{misread[0]} For q7x2 alone, pass q7x2_only=True.")
        tensors = adapter_tensors(adapter)
        infos = [TensorInfo(name, "F32", tensor.shape) for name, tensor in tensors.items()]
        with atomic_write(path, overwrite=overwrite) as stream:
            write_gguf(stream, adapter_keys(adapter), infos, map(Tensor.blocks, tensors.values()))

    def save_peft(self, folder: StrPath, *, base: StrPath, overwrite: bool = False) -> None:
        """Write a PEFT adapter, which `peft.PeftModel.from_pretrained` takes.

        Args:
            folder: The folder to write.
            base: The source of the model that it was trained on, whose weights are not read.
                adapter_config.json names it only if it is a safetensors model from the Hub.
            overwrite: Replace the folder if it exists.
        """
        with open_headers(base, tokenizer=False) as stored:
            bindings = bind_base(stored)
            self._check_fit(bindings.spec)
            if self.rebalancing:
                raise UnsupportedError("PEFT cannot load the rebalanced model that this adapts.")
            write_peft(folder, self._as_adapter(), bindings, stored, overwrite)

    def apply(self, model: Model) -> Model:
        """Add this adapter to a model, on top of any that it has already.

        Args:
            model: A model of the architecture and shapes that the adapter was made for.

        Returns:
            A model that shares its packed weights with `model`. Gradients reach the adapter.
        """
        check_model(model)
        self._check_fit(model.spec)
        return with_factors(model, list(map(self._arrays, stacks_of(model))), self.factors)

    def _check_fit(self, spec: ModelSpec) -> None:
        if self.architecture != spec.architecture:
            raise ArgumentError(
                f"The adapter is for a {self.architecture:.60} model, not {spec.architecture}."
            )
        check_adapter_mark(self.rebalancing, spec.rebalancing)
        shapes = _adaptable(spec) | {EMBEDDING: (spec.vocab_size, spec.width)}
        for name, (a, b) in self.factors.items():
            if name not in shapes:
                raise ArgumentError(f"The model has no projection {name!r:.200} for the adapter.")
            if (shape := (*b.shape[:-1], a.shape[-1])) != shapes[name]:
                raise ArgumentError(
                    f"The adapter's {name!r} has shape {shape}, and the model's {shapes[name]}. "
                    "Use the model that it was trained on."
                )

    def _as_adapter(self) -> Adapter:
        factors = {name: _low_rank(name, *pair, self.alpha) for name, pair in self.factors.items()}
        return Adapter(Path(), self.architecture, self.alpha, factors, mark=self.rebalancing)

    def merge(self, model: Model, *, requantize: bool = False) -> Model:
        """Add this adapter into a model's weights, so that it costs no products of its own.

        Args:
            model: As for `apply`.
            requantize: Round each sum to the format that its matrix had, as `convert` does: the
                model keeps its size, and even a change of under half a step survives. It does not
                work under `jit`. By default the sums are float32.

        Returns:
            A model with new matrices where the adapter has factors. If that includes a tied
            embedding, the head keeps the old matrix as `output.weight`.

        Example:
            ```python
            q7x2.save(adapter.merge(model), "merged.gguf")
            ```
        """
        adapted = self.apply(model)
        if requantize and is_traced(adapted):
            raise ArgumentError("merge(requantize=True) cannot run inside jax.jit or jax.grad.")
        formats = {each.name: each.format for each in tensor_summaries(model)}

        def merged(name: str) -> QuantizedArray | Array:
            values, format = adapted.tensor(name), formats[name].removesuffix("_EXPANDED")
            if not requantize or format == "F32":
                return values
            old = Tensor.held(unadapted_tensor(model, name), name)
            before, after = (x.in_basis(old.rotation) for x in (old, Tensor.held(values, name)))
            rows = Rounding().rounded(name, before, after, before.encoded(format, name))
            return rows.rotated(old.rotation).packed()

        return adapted.replace({name: merged(name) for name in self.factors})

    def _arrays(self, stack: Stack) -> dict[str, Array]:
        """The factors for a stack's projections, joined to those of earlier adapters."""
        arrays = {}
        formats = {name: bank.variants[0].format for bank in stack.banks for name, _ in bank.parts}
        for part, format in formats.items():
            pairs = [self.factors.get(f"{prefix}{part}.weight") for prefix in stack.prefixes]
            if any(pairs):
                a, b = _stacked(pairs, self.alpha)
                multiplier = multiplier_of(f"{part}.weight", format)
                if multiplier in stack.arrays:  # the layer multiplies the sum by it
                    scales = stack.arrays[multiplier].reshape(*b.shape[:-2], 1, 1)
                    b /= jnp.where(scales == 0, 1, scales)
                for key, new in (("lora_a", a), ("lora_b", b)):
                    old = stack.arrays.get(f"{part}.{key}")
                    arrays[f"{part}.{key}"] = (
                        new if old is None else jnp.concatenate([old, new], -2)
                    )
        return arrays

    def __repr__(self) -> str:
        return f"Lora({self.architecture}, {len(self.factors)} matrices, alpha={self.alpha:g})"


def fields_of(adapter: Adapter) -> tuple[dict[str, Factors], float, str, str]:
    """The fields of the `Lora` that holds an adapter's factors."""
    factors = {name: change.factors(adapter.alpha) for name, change in adapter.factors.items()}
    return jax.device_put(factors), adapter.alpha, adapter.architecture, adapter.mark


def _low_rank(name: str, a: Array, b: Array, alpha: float) -> LowRank:
    pair, rank = (np.asarray(a, np.float32), np.asarray(b, np.float32)), a.shape[-2]
    if not all(np.isfinite(factor).all() for factor in pair):
        raise ArgumentError(f"The adapter has NaN or infinite values for {name!r}.")
    return LowRank((*b.shape[:-1], a.shape[-1]), rank, alpha / rank or 1, lambda: pair)


def _adaptable(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The projections that llama.cpp adapts too: those of the layers, and an untied head."""
    return {
        name: wanted.shape
        for name, wanted in expected_tensors(spec).items()
        if wanted.is_matrix and (layer_of(name) is not None or name == "output.weight")
    }


@jax.jit(static_argnums=1)
def _stacked(pairs: list[Factors | None], alpha: float) -> Factors:
    """Each layer's factors, stacked: `a` `[layers, ..., rank, K]` and `b` `[layers, ..., rank, N]`.

    `b` is scaled here. Zeros stand in for a layer without factors, and pad a lower rank.
    """
    widest = max(filter(None, pairs), key=lambda pair: pair[0].shape[-2])

    def padded(pair: Factors | None) -> Factors:
        a, b = pair or map(jnp.zeros_like, widest)
        rank = a.shape[-2]
        widths = [(0, 0)] * (a.ndim - 2) + [(0, widest[0].shape[-2] - rank), (0, 0)]
        return jnp.pad(a, widths), jnp.pad(b.mT * (alpha / rank or 1), widths)

    return jax.tree.map(lambda *same: jnp.stack(same), *map(padded, pairs))
