"""The stored tensors that together make one quantized weight."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from q7x2.errors import Error, UnsupportedError
from q7x2.io.stored import StoredTensor
from q7x2.io.tensor import MisshapenError, Tensor

Shape = tuple[int, ...]

# These only govern quantized activations, which q7x2 does not use.
_ACTIVATION_SCALES = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
)
# The tensors that some scheme stores beside the codes, and that change the weight's values.
_COMPANIONS = (
    *("scales", "biases", "qzeros", "g_idx", "pre_quant_scale", "weight_scale", "weight_scale_2"),
    *("weight_scale_inv", "weight_global_scale", "weight_zero_point", "weight_g_idx"),
    "weight_shape",
)


@dataclass
class Module:
    """One quantized weight's tensors. A scheme's reader asks for each of them with `need`.

    Attributes:
        name: The weight's name, such as `lm_head.weight`.
        prefix: What the names of its tensors start with, such as `lm_head.`. The rest of a name,
            such as `scales`, is called its leaf.
        codes: The tensor that holds the quantized values.
        stored: All the tensors of the checkpoint.
    """

    name: str
    prefix: str
    codes: StoredTensor
    stored: Mapping[str, StoredTensor]
    _claimed: list[str] = field(default_factory=list)

    @property
    def leaf(self) -> str:
        return self.codes.name.removeprefix(self.prefix)

    def has(self, leaf: str) -> bool:
        return self.prefix + leaf in self.stored

    def need(self, leaf: str, formats: Collection[str], *shapes: Shape) -> StoredTensor:
        """One of the module's tensors, which must have one of `shapes` if any are given."""
        name = self.prefix + leaf
        if (tensor := self.stored.get(name)) is None:
            raise self.damaged(f"lacks its companion {name!r}")
        self._claimed.append(name)
        if tensor.format not in formats:
            raise self.damaged(f"needs {name!r} as {' or '.join(formats)}, not {tensor.format!r}")
        if 0 in tensor.shape or (shapes and tensor.shape not in shapes):
            wanted = f"of shape {shapes[0]}" if shapes else "to hold values"
            raise self.damaged(f"needs {name!r} {wanted}, but its shape is {tensor.shape}")
        return tensor

    def unpacked_shape(self, bits: int) -> Shape:
        """`[..., N, K]`, for codes of `bits` bits that are packed along K."""
        *outer, words = self.codes.shape
        return (*outer, self.code_count(words, bits))

    def code_count(self, words: int, bits: int) -> int:
        """How many codes of `bits` bits fill `words` elements of the codes' tensor."""
        if not 2 <= bits <= 8:
            raise self.unsupported(f"{bits}-bit codes")
        count, rest = divmod(words * (32 if self.codes.format.endswith("32") else 8), bits)
        if rest or not count:
            raise self.damaged(f"has shape {self.codes.shape}, which fits no {bits}-bit codes")
        return count

    def sources(self) -> tuple[str, ...]:
        """`all_names`, after checking that the reader asked for every companion of the codes.

        One that was ignored would silently give wrong weights.
        """
        for leaf in _COMPANIONS:
            if self.has(leaf) and self.prefix + leaf not in self._claimed:
                raise self.unsupported(f"a scheme that also stores {leaf}")
        return self.all_names()

    def damaged(self, problem: str) -> MisshapenError:
        return MisshapenError(f"Quantized tensor {self.codes.name!r} {problem}.")

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Tensor {self.codes.name!r} is quantized with {what}, which q7x2 cannot read. Use "
            "the float model, or a GGUF, MXFP4, NVFP4, MLX, FP8, GPTQ or AWQ (GEMM) version."
        )

    def all_names(self) -> tuple[str, ...]:
        """The names of the codes and then of every other tensor that belongs to the module."""
        leaves = _COMPANIONS + _ACTIVATION_SCALES
        present = [self.prefix + leaf for leaf in leaves if self.has(leaf)]
        return tuple(dict.fromkeys([self.codes.name, *self._claimed, *present]))


class Unreadable(Tensor):
    """A module that is damaged or unsupported. It raises that error only when it is used."""

    @classmethod
    def of(cls, module: Module, error: Error) -> "Unreadable":
        kind, message = type(error), str(error)

        def read() -> NoReturn:
            raise kind(message)

        sources = module.all_names()
        if module.name in module.stored and module.name not in sources:
            sources += (module.name,)
        return cls("UNREADABLE", module.codes.shape, read, sources)

    def reshaped(self, shape: Shape) -> Tensor:
        self.read()
        return self
