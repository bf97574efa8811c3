import numpy as np
import pytest

import q7x2
from tests.support.numeric import random_tokens, relative_error


@pytest.mark.parametrize("folder", ["tiny_llama", "tiny_routed"])
def test_the_fast_path_stays_close_to_the_exact_one(folder, request):
    source, tokens = request.getfixturevalue(folder), random_tokens(1, 40)
    exact, fast = (q7x2.load(source, "Q4_0", precision=name) for name in ("exact", "fast"))
    expected = q7x2.forward(exact, tokens)
    first, cache = q7x2.step(fast, tokens[:, :-1], q7x2.init_cache(fast, max_tokens=64))
    last, cache = q7x2.step(fast, tokens[:, -1:], cache)
    assert cache.dtype == "bfloat16"
    assert 0 < relative_error(last, expected[:, -1:]) < 5e-2
    # A median, because rounding may send a token to another expert.
    assert np.median([*map(relative_error, first[0], expected[0])]) < 2e-2
    name = "blk.1.attn_q.weight"
    np.testing.assert_array_equal(fast.tensor(name).to_bytes(), exact.tensor(name).to_bytes())


def test_exact_is_the_default_and_fast_keeps_a_16_bit_cache(tiny_llama):
    model = q7x2.load(tiny_llama)
    assert (model.precision, q7x2.init_cache(model).dtype) == ("exact", "float32")
    fast = q7x2.load(tiny_llama, precision="fast")
    assert (fast.precision, q7x2.init_cache(fast).dtype) == ("fast", "bfloat16")


@pytest.mark.parametrize("precision", ["quick", None, 8])
def test_an_unknown_precision_is_named_before_the_source_is_opened(precision):
    with pytest.raises(
        q7x2.Error, match=f"Unknown precision {precision!r}. Choose from exact, fast"
    ):
        q7x2.load("absent.gguf", precision=precision)
