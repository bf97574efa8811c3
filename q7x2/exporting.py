"""Letting `jax.export` serialize functions that take models, caches and packed arrays.

An exported function records the structure of its arguments, and so their static fields. These are
written as JSON, and not pickled, so that reading a stored function runs no code from it.
"""

import dataclasses
import json
import sys
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from q7x2.errors import SourceError

Node = TypeVar("Node", bound=type)


def exportable(node: Node) -> Node:
    """A decorator for a dataclass that is registered as a pytree."""
    jax.export.register_pytree_node_serialization(
        node,
        serialized_name=f"q7x2.{node.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encoded(static)).encode(),
        deserialize_auxdata=lambda data: _decoded(json.loads(bytes(data))),
    )
    return node


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    if isinstance(value, Mesh):
        return {"mesh": value.device_ids.tolist(), "axes": value.axis_names}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        fields = {name: _encoded(getattr(value, name)) for name in names}
        return {"class": type(value).__name__, "fields": fields}
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if "mesh" in value:
        return _mesh(np.array(value["mesh"]), tuple(value["axes"]))
    fields = {name: _decoded(each) for name, each in value["fields"].items()}
    return _static_class(value["class"])(**fields)


def _mesh(ids: np.ndarray, axes: tuple[str, ...]) -> Mesh:
    devices = {device.id: device for device in jax.devices()}
    if not devices.keys() >= set(ids.flat):
        raise SourceError(
            f"The function was exported for a mesh of {ids.size} devices, which are not all here."
        )
    return Mesh(np.vectorize(devices.get)(ids), axes, (AxisType.Auto,) * ids.ndim)


def _static_class(name: str) -> Any:
    """The dataclass of this name among the modules that importing `Model` has loaded."""
    packages = "q7x2.models.", "q7x2.quants.hadamard"
    for module in [key for key in sys.modules if key.startswith(packages)]:
        if dataclasses.is_dataclass(found := vars(sys.modules[module]).get(name)):
            return found
    raise SourceError(f"The function was exported with a {name!r:.60}, which this q7x2 lacks.")
