"""MLX's quantized modules: `weight`, `scales` and, in the affine mode, `biases`."""

from q7x2.io.schemes.floats import EXPONENTS, mxfp4, nvfp4
from q7x2.io.schemes.module import Module, group_count, grouped
from q7x2.io.settings import Settings
from q7x2.io.tensor import FLOAT_FORMATS, Tensor

# The bits and the group size of each mode.
_DEFAULTS = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}


def read(module: Module, config: Settings) -> Tensor:
    path = module.prefix[:-1]
    if (override := config.values.get(path)) is False:
        raise module.damaged("is packed, although config.json says that it is not")
    if isinstance(override, dict):
        config = config.section(path)  # a module's own settings replace all of the model's
    if (mode := config.text("mode", "affine")) not in _DEFAULTS:
        raise module.unsupported(f"MLX's mode {mode!r:.60}")
    bits, group = _DEFAULTS[mode]
    if mode == "affine":
        bits, group = config.count("bits", bits), config.count("group_size", group)
    codes = module.need("weight", ["U32"])
    shape = module.unpacked_shape(bits)
    if mode in ("mxfp4", "nvfp4"):
        return (mxfp4 if mode == "mxfp4" else nvfp4)(module, shape, "scales")

    per_group = (*shape[:-1], group_count(shape[-1], group))
    scales = module.need("scales", FLOAT_FORMATS if mode == "affine" else EXPONENTS, per_group)
    fields = [codes, scales]
    if mode == "affine":
        fields.append(module.need("biases", [scales.format], per_group))
    kind = "MLX" if mode == "affine" else "FP"
    return grouped(
        module, kind, bits, shape, group, scales.format, lambda: [part.read() for part in fields]
    )
