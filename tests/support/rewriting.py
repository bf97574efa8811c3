"""Changing a float32 GGUF's keys and tensors."""

import numpy as np

import q7x2
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import write_gguf

_FORMATS = {"int32": "I32", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}


def rewritten_gguf(source, target, change):
    """Write `source` to `target`, after `change(metadata, arrays)`."""
    with q7x2.open_checkpoint(source) as file:
        metadata = dict(file.container.typed_metadata)
        arrays = {name: np.array(file[name]) for name in file}
    change(metadata, arrays)
    infos = [TensorInfo(name, _FORMATS[x.dtype.name], x.shape) for name, x in arrays.items()]
    with target.open("wb") as stream:
        write_gguf(stream, metadata, infos, arrays.values())
    return target
