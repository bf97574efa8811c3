"""The layouts of the compressed-tensors library.

Its config has groups of settings, and assigns modules to them by regular expressions. Those come
from a downloaded file and could run for ever, so they are not used. A module instead gets the group
whose settings fit its shapes.
"""

import numpy as np

from q7x2.io.schemes import floats
from q7x2.io.schemes.module import Module, from_stream, group_count, group_size, grouped
from q7x2.io.settings import Settings
from q7x2.io.tensor import FLOAT_FORMATS, Tensor

_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("float-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
)
_INDICES = ("I32", "I64")


def read(module: Module, config: Settings) -> Tensor:
    if (format := config.text("format", "mixed-precision")) not in _FORMATS:
        raise module.unsupported(f"compressed-tensors' {format!r:.60} layout")
    if config.values.get("transform_config"):
        raise module.unsupported("rotations (`transform_config`)")
    groups = config.section("config_groups")
    schemes = [groups.section(name).section("weights") for name in groups.values]
    if module.leaf == "weight" and module.codes.format == "I8":
        return _integers(module, _integer_scheme(module, _of_type(schemes, "int")))
    if module.leaf == "weight":
        return floats.fp8(module, "weight_scale", _fp8_block(module, schemes))
    if module.need("weight_packed", ["I32", "U8"]).format == "I32":
        return _integers(module, _integer_scheme(module, _of_type(schemes, "int")))
    if not any(scheme.count("num_bits", 8) == 4 for scheme in _of_type(schemes, "float")):
        raise module.unsupported("packed floats that are not FP4")
    shape = module.unpacked_shape(4)
    if module.need("weight_scale", ["F8_E4M3", *floats.EXPONENTS]).format != "F8_E4M3":
        return floats.mxfp4(module, shape, "weight_scale")
    divisor = floats.matrix_scale(module, "weight_global_scale")
    return floats.scaled(floats.nvfp4(module, shape, "weight_scale"), lambda: 1 / divisor())


def _of_type(schemes: list[Settings], type: str) -> list[Settings]:
    return [scheme for scheme in schemes if scheme.values and scheme.text("type", "int") == type]


def _fp8_block(module: Module, schemes: list[Settings]) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if scales go by row or by matrix."""
    blocks = []
    for scheme in _of_type(schemes, "float"):
        size = scheme.count("group_size", -1, least=-1)
        blocks.append((1, size) if size > 0 else floats.block_shape(scheme, "block_structure"))
    scales = module.stored.get(f"{module.prefix}weight_scale")
    for block in filter(None, blocks):
        if scales and scales.shape[-2:] == tuple(map(group_count, module.codes.shape[-2:], block)):
            return block
    return next(filter(None, blocks), None)


def _integer_scheme(module: Module, schemes: list[Settings]) -> Settings:
    """The settings that fit the module's shapes. Among equals, asymmetric ones come first."""
    if not schemes:
        raise module.damaged("holds integers, but config.json has no group of integer weights")
    words = module.codes.shape[-1]
    groups = module.need("weight_scale", FLOAT_FORMATS).shape[-1:] or (1,)

    def columns(scheme: Settings) -> int:
        return words if module.leaf == "weight" else max(1, 32 * words // scheme.count("num_bits"))

    def fits(scheme: Settings) -> bool:
        return groups == (group_count(columns(scheme), group_size(scheme, columns(scheme))),)

    fitting = list(filter(fits, schemes)) or schemes
    if len(set(map(columns, fitting))) > 1:  # shapes leave several; read `weight_shape` to decide
        width = _stored_shape(module)[-1]
        fitting = [scheme for scheme in fitting if columns(scheme) == width] or fitting
    return min(fitting, key=lambda scheme: not scheme.flag("symmetric", True))


def _integers(module: Module, scheme: Settings) -> Tensor:
    """A weight of integers, with zero points if its scheme is asymmetric.

    They are packed into words with an offset, or as in W8A8, each is a signed byte.
    """
    is_bytes = module.leaf == "weight"
    bits = 8 if is_bytes else scheme.count("num_bits")
    *stack, rows, columns = shape = module.unpacked_shape(bits)
    group = group_size(scheme, columns)
    per_group = (*stack, rows, group_count(columns, group))
    whole = [(), (1,)] if group == columns else []  # the shapes of one scale for the whole matrix
    scales = module.need("weight_scale", FLOAT_FORMATS, per_group, *whole)
    if not is_bytes:
        module.need("weight_shape", _INDICES, (len(shape),))
    zeros = index = None
    if module.has("weight_zero_point") or not scheme.flag("symmetric", True):
        is_packed = module.need("weight_zero_point", ["I32", "I8"]).format == "I32"
        packed = (*stack, group_count(rows * bits, 32), per_group[-1])
        shapes = [packed] if is_packed else [per_group, *whole]
        zeros = module.need("weight_zero_point", ["I32", "I8"], *shapes)
    if module.has("weight_g_idx"):
        index = module.need("weight_g_idx", _INDICES, (columns,))

    def with_offset(signed: np.ndarray) -> np.ndarray:
        return signed.view(np.uint8) + np.uint8(1 << bits - 1)

    def read_fields() -> list[np.ndarray]:
        if not is_bytes and (stated := _stored_shape(module)) != shape:
            raise module.damaged(f"unpacks to {shape}, but its weight_shape is {stated}")
        fields = [scales.read()]
        if zeros is not None and is_packed:
            fields.append(from_stream(zeros.read().mT, bits)[..., :rows].mT)
        elif zeros is not None:
            fields.append(with_offset(zeros.read()))
        codes = with_offset(module.codes.read()) if is_bytes else module.codes.read()
        return [codes, *(np.broadcast_to(field, per_group) for field in fields)]

    kind, has_order = "INT" if zeros is None else "UINT", index is not None
    return grouped(
        module, kind, bits, shape, group, scales.format, read_fields, index, has_order=has_order
    )


def _stored_shape(module: Module) -> tuple[int, ...]:
    return tuple(module.need("weight_shape", _INDICES, (len(module.codes.shape),)).read().tolist())
