"""Where a model was loaded from, so that it can be saved with that source's tokenizer and keys."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from q7x2.errors import ArgumentError, SourceError
from q7x2.io.container import Container
from q7x2.models.spec import ModelSpec

_REMEDY = "Name the source whose tokenizer and keys it should have: source=..."

Stamp = tuple[tuple[int, int], ...]  # each file's size and time
_LOADED: defaultdict[ModelSpec, set[tuple[Path, Stamp]]] = defaultdict(set)


@dataclass(frozen=True)
class Origin:
    """A static part of a model. All origins are equal, so like models share compiled programs.

    The price is that a jitted function gives the models that it returns the origin of the first
    that it saw. So such an origin counts only while no like model has come from another source.

    Attributes:
        recipe: The one that the model was quantized by on loading.
        was_traced: The model is the result of a transformation such as `jit`.
    """

    path: Path | None = field(default=None, compare=False)
    stamp: Stamp = field(default=(), compare=False)
    recipe: str | None = field(default=None, compare=False)
    was_traced: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, container: Container, spec: ModelSpec, recipe: str | None) -> "Origin":
        is_whole_folder = container.folder is not None and len(container.files) > 1
        path = container.folder if container.folder and is_whole_folder else container.files[0]
        path, stamp = path.absolute(), _stamp(container)
        _LOADED[spec].add((path, stamp))
        return cls(path, stamp, recipe)

    def checked_path(self, spec: ModelSpec) -> Path:
        """The source of a model with this origin and `spec`."""
        if self.path is None or (self.was_traced and len(_LOADED[spec]) > 1):
            raise ArgumentError(
                "This model does not know its source. One that a jitted function returned cannot "
                f"tell like models apart. {_REMEDY}"
            )
        if not self.path.exists():
            raise SourceError(f"The model was loaded from {self.path}, which is gone. {_REMEDY}")
        return self.path

    def check_unchanged(self, container: Container) -> None:
        if _stamp(container) != self.stamp:
            raise SourceError(f"{self.path} has changed since the model was loaded. {_REMEDY}")


def _stamp(container: Container) -> Stamp:
    return tuple((file.stat().st_size, file.stat().st_mtime_ns) for file in container.files)
