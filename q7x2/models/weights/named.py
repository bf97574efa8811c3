"""A model's tensors by name: choosing some by pattern, and a mapping that reads them on demand."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError
from q7x2.io.names import in_layer


class _NoSuchTensorError(ArgumentError, KeyError):
    """Also a `KeyError`, for `Mapping.get`. Its message is printed without added quotes."""

    __str__ = ArgumentError.__str__


def no_such_tensor(name: object, names: Iterable[str]) -> ArgumentError:
    """The error for a name that is not among `names`."""
    hint = suggestion(str(name)[:200], names)
    return _NoSuchTensorError(
        f"The model has no tensor {name!r:.200}.{hint} model.tensors() lists its names."
    )


def matching(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Those of `names` that any pattern matches, in their order. Each must match some.

    A pattern is a shell's, and may leave out the `blk.N.` and the `.weight` of a name.
    """
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"A pattern of tensors must be a str, not {pattern!r:.80}.")
        forms = [pattern, f"{pattern}.weight"]
        forms += [in_layer("*", form) for form in forms]
        if not (own := [name for name in names if any(fnmatchcase(name, f) for f in forms)]):
            raise ArgumentError(
                f"No tensor matches {pattern!r}. Patterns look like 'blk.3.ffn_down.weight', "
                "'blk.*.attn_?' and 'ffn_up'; model.tensors() lists the names."
            )
        found.update(own)
    return [name for name in names if name in found]


@jax.tree_util.register_pytree_with_keys_class
class Tensors(Mapping[str, Any]):
    """Tensors by name. Each is a copy, so it is made only when asked for.

    As a pytree its leaves are those of all its tensors, so `jax.grad` and Optax take it.
    """

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise no_such_tensor(name, self._names)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return (
            f"Tensors({', '.join(list(self)[:3])}{', ...' * (len(self) > 3)}; {len(self)} in all)"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Tensors":
        return cls(names, dict(zip(names, values, strict=True)).__getitem__)
