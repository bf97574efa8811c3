import numpy as np
import pytest

from q7x2.quants.codec import decode_in_pieces
from q7x2.quants.quantizers.feedback import (
    PANEL_ROWS,
    encode_factored,
    encode_rows,
    factor,
    row_panels,
)


def test_feedback_between_rows_lowers_the_error_that_gradients_see():
    random, rows = np.random.default_rng(0), 300  # which is no multiple of a tile
    weights = random.standard_normal((rows, 64)).astype("f4")
    gradients = random.standard_normal((2000, 20)) @ random.standard_normal((20, rows))
    gradients += random.standard_normal(gradients.shape)
    seen, held_out = np.split(gradients.astype("f4"), 2)
    columns = factor(np.eye(64), "Q4_0", 1)
    hessian = np.pad(seen.T @ seen, (0, row_panels(rows)[0].stop - rows))
    ours = decode_in_pieces(encode_rows(weights, "Q4_0", columns, [hessian]), "Q4_0")
    usual = encode_factored(weights, "Q4_0", columns, tile_rows=64).values
    errors = [np.square(held_out @ (each - weights)).sum() for each in (ours, usual)]
    assert errors[0] < 0.5 * errors[1]

    unaided = decode_in_pieces(encode_rows(weights, "Q4_0", columns, [0 * hessian]), "Q4_0")
    np.testing.assert_array_equal(unaided, usual)

    # An accelerator takes many panels at once.
    twice = np.concatenate([np.pad(weights, ((0, len(hessian) - rows), (0, 0))), weights])
    both = decode_in_pieces(encode_rows(twice, "Q4_0", columns, [0 * hessian, hessian]), "Q4_0")
    np.testing.assert_array_equal(both[:rows], usual)
    assert np.square(held_out @ (both[-rows:] - weights)).sum() == pytest.approx(errors[0], rel=0.1)


@pytest.mark.parametrize("rows", [1, 64, 1024, 1025, 1536, 14336, 17409])
def test_panels_cover_every_row_once(rows):
    panels = row_panels(rows)
    np.testing.assert_array_equal(np.concatenate([np.arange(rows)[p] for p in panels]), range(rows))
    assert all(panel.start < rows and panel.stop - panel.start <= PANEL_ROWS for panel in panels)
