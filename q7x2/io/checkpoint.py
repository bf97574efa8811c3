"""Opening a model's files to read single tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.paths import StrPath
from q7x2.io.schemes import tensors_of
from q7x2.io.schemes.module import Unreadable
from q7x2.io.sources import open_container
from q7x2.io.tensor import Tensor, Values


class _NoSuchTensorError(ArgumentError, KeyError):
    """Also a `KeyError`, which `Mapping.get` relies on, but printed without added quotes."""

    __str__ = ArgumentError.__str__


class Checkpoint(Mapping[str, Values]):
    """A model's stored tensors by name, as `open_checkpoint` returns them.

    A value is a `QuantizedArray` for a quantized tensor and a read-only NumPy array for any
    other. Files are memory-mapped, and a tensor is read each time that it is asked for.

    Quantized safetensors store one weight as several tensors, such as codes and scales. It is
    listed once, as `<module>.weight`. The stored names work too: that of the codes gives the whole
    weight, and the others give their own arrays.

    Example:
        ```python
        with q7x2.open_checkpoint("model.gguf") as checkpoint:
            shapes = {name: checkpoint[name].shape for name in checkpoint}
        ```
    """

    def __init__(self, container: Container) -> None:
        # These three attributes are for q7x2's own use, and may change in any release.
        self.container = container
        self.origin = container.origin
        self.tensors = tensors_of(container)
        self._by_codes = {tensor.sources[0]: tensor for tensor in self.tensors.values()}

    @property
    def metadata(self) -> dict[str, Any]:
        """A GGUF's keys, or a folder's config.json."""
        return self.container.metadata

    def __getitem__(self, name: str) -> Values:
        if name not in self:
            raise _NoSuchTensorError(f"{self.origin} has no tensor {name!r}.")
        tensor = self.tensors.get(name) or self._by_codes.get(name)
        try:
            return (tensor or Tensor.stored(self.container.tensors[name])).read()
        except (ArgumentError, UnsupportedError) as error:
            if name in str(error) or isinstance(tensor, Unreadable):
                raise
            raise type(error)(f"Tensor {name!r}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.container.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def close(self) -> None:
        """Close the files. Arrays that were read before stay valid."""
        self.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint({self.origin!r}, {len(self)} tensors)"


def open_checkpoint(source: StrPath) -> Checkpoint:
    """Open a model's files to read single tensors, without building the model.

    Args:
        source: A GGUF file or any of its shards, a safetensors file or folder, or a Hub id.

    Returns:
        A mapping from the source's own tensor names to arrays. Only headers have been read.

    Example:
        ```python
        with q7x2.open_checkpoint("model.gguf") as checkpoint:
            weight = checkpoint["blk.0.attn_q.weight"]  # [outputs, inputs]
        ```
    """
    return Checkpoint(open_container(source))
