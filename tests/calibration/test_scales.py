import numpy as np

from q7x2.calibration.scales import LARGEST, best_scales
from q7x2.quants.codec import decode_in_pieces
from q7x2.quants.quantizers import encode


def test_scales_lower_the_error_in_the_outputs():
    random = np.random.default_rng(0)
    costs, sizes = random.lognormal(0, 1, (2, 128)).astype("f4")
    weights = random.standard_normal((256, 128)).astype("f4") * sizes

    def error(scales):
        rounded = decode_in_pieces(encode(weights * scales, "Q4_0"), "Q4_0") / scales
        return (np.square(rounded - weights) * costs).sum()

    assert error(best_scales((1, 1, 128), costs, weights, np.ones(256))) < 0.5 * error(1)


def test_idle_channels_and_rows_of_zeros_get_bounded_scales():
    costs, rows = np.tile([0.0, 1e12], 32), np.ones((4, 64), np.float32)
    rows[:, :5] = rows[0] = 0
    for arguments in [(costs, rows, np.ones(4)), (0 * costs, 0 * rows, np.zeros(4))]:
        scales = best_scales((2, 2, 16), *arguments)
        assert scales.shape == (32,)
        assert ((scales >= 1 / LARGEST) & (scales <= LARGEST)).all()
