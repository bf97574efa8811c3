import gguf
import ml_dtypes
import numpy as np

BLOCK_FORMATS = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS
IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 Q2_0""".split()  # noqa: SIM905
SIZES = {kind.name: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
SIZES |= {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}
NUMPY_TYPES = {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "F64": "f8"}
NUMPY_TYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn}
LEVELS = {"Q1_0": [-1, 1], "Q2_0": [-1, 0, 1, 2]}  # of the formats that the gguf package lacks


def random_blocks(format, *shape, seed=0):
    """Random bytes for weights of `shape`."""
    weights, size = SIZES[format]
    byte_shape = (*shape[:-1], shape[-1] // weights * size)
    return np.random.default_rng(seed).integers(0, 256, byte_shape, dtype=np.uint8)


def tame_blocks(format, *shape):
    """Random blocks, redrawn until their values are finite and of like size."""
    weights, size = SIZES[format]
    pool = random_blocks(format, 4096, weights)
    peaks = np.abs(expected_values(pool, format)).max(-1)
    pool = pool[(peaks > 0.1) & (peaks < 3000)]
    picks = np.random.default_rng(1).integers(len(pool), size=np.prod(shape) // weights)
    return pool[picks].reshape(*shape[:-1], shape[-1] // weights * size)


def expected_values(blocks, format):
    with np.errstate(all="ignore"):
        if format in NUMPY_TYPES:
            return blocks.view(NUMPY_TYPES[format]).astype(np.float32)
        if format in LEVELS:
            return _scaled_levels(blocks, format)
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format])


def _scaled_levels(blocks, format):
    """A float16 scale, then codes from the low bits up. A test holds this to ggml's decoder."""
    each, levels = blocks.reshape(-1, SIZES[format][1]), np.float32(LEVELS[format])
    shifts = np.arange(0, 8, len(levels) // 2)
    codes = (each[:, 2:, None] >> shifts) % len(levels)
    values = each[:, :2].copy().view(np.float16)[..., None] * levels[codes]
    return values.reshape(*blocks.shape[:-1], -1)
