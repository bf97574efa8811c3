import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2
from tests.support.blocks import BLOCK_FORMATS, expected_values, random_blocks, tame_blocks
from tests.support.numeric import relative_error

pytestmark = pytest.mark.optimized
rng = np.random.default_rng(0)


def weight(format, *shape):
    blocks = tame_blocks(format, *shape)
    return q7x2.QuantizedArray.from_bytes(blocks, format), expected_values(blocks, format)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def scratch_bytes(function, format, shape, *arguments):
    blocks = jax.ShapeDtypeStruct((*shape[:-1], random_blocks(format, shape[-1]).size), np.uint8)
    w = jax.eval_shape(lambda blocks: q7x2.QuantizedArray.from_bytes(blocks, format), blocks)
    return jax.jit(function).lower(w, *arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("format", [*BLOCK_FORMATS, "F32", "F16", "BF16"])
def test_few_rows_many_rows_and_look_ups_agree_with_numpy(format):
    w, dense = weight(format, 24, 512)
    x, ids = normal(20, 512), np.array([[23, 0], [9, 9]])
    run = jax.jit(lambda w: (q7x2.linear(x[0], w), q7x2.linear(x, w), q7x2.embed(w, ids)))
    few, many, rows = run(w)
    assert relative_error(few, dense @ x[0]) < 1e-5
    assert relative_error(many, x @ dense.T) < 1e-5
    np.testing.assert_array_equal(rows, dense[ids])


@pytest.mark.parametrize(
    ("format", "shape"), [("Q4_0", (4099, 576)), ("BF16", (13, 50)), ("Q8_0", (4104, 512))]
)
def test_odd_shapes_and_overlapping_tiles(format, shape):
    w, dense = weight(format, *shape)
    for x in (normal(3, shape[1]), normal(2, 5, shape[1])):
        assert relative_error(q7x2.linear(x, w), x @ dense.T) < 1e-5


def test_leading_axes_broadcast_and_the_dtype_is_the_inputs():
    w, dense = weight("Q4_0", 3, 8, 64)
    x = normal(3, 2, 64)
    assert relative_error(q7x2.linear(x, w), x @ dense.mT) < 1e-5
    assert relative_error(jax.vmap(q7x2.linear)(x, w), x @ dense.mT) < 1e-5
    found = q7x2.linear(jnp.asarray(x[0, 0], jnp.bfloat16), w)
    assert found.dtype == jnp.bfloat16
    assert relative_error(found, dense @ x[0, 0]) < 2e-2


@pytest.mark.parametrize("rows", [1, 20])
def test_derivatives_in_both_modes(rows):
    w, dense = weight("Q4_K", 24, 256)
    x, seed = normal(rows, 256), normal(rows, 24)
    gradient = jax.grad(lambda x: (q7x2.linear(x, w) * seed).sum())(x)
    assert relative_error(gradient, seed @ dense) < 1e-5
    assert relative_error(jax.jvp(lambda x: q7x2.linear(x, w), (x,), (x,))[1], x @ dense.T) < 1e-5


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("is_shared", [True, False])
def test_expert_products_and_their_gradients(tokens, is_shared):
    w, dense = weight("Q4_0", 16, 24, 64)
    # One expert gets more rows than a batch holds, and some get none.
    chosen = np.stack([np.full(tokens, 15), rng.integers(0, 9, tokens)], -1)
    x = normal(tokens, 64) if is_shared else normal(tokens, 2, 64)

    def reference(x):
        return (jnp.asarray(dense)[chosen] * x.reshape(tokens, -1, 1, 64)).sum(-1)

    found, pull = jax.vjp(lambda x: q7x2.expert_linear(x, w, chosen), x)
    expected, expected_pull = jax.vjp(reference, x)
    assert relative_error(found, expected) < 1e-5
    assert relative_error(pull(expected)[0], expected_pull(expected)[0]) < 1e-5


def test_ids_out_of_range_raise_or_under_a_trace_are_marked():
    w, dense = weight("Q4_0", 3, 8, 64)
    with pytest.raises(q7x2.Error, match="Token id 8 is out of range"):
        q7x2.embed(w[0], [8])
    with pytest.raises(q7x2.Error, match="Expert -1 is out of range"):
        q7x2.expert_linear(normal(64), w, [-1])
    with pytest.raises(q7x2.Error, match="K differs"):
        q7x2.linear(normal(63), w)
    rows = jax.jit(q7x2.embed)(w[0], np.array([8, -1, 7]))
    assert np.isnan(rows[:2]).all()
    np.testing.assert_array_equal(rows[2], dense[0, 7])
    assert not jax.jit(q7x2.expert_linear)(normal(64), w, np.array([3])).any()


# Fusion is fragile, and a broken one shows in scratch memory without any timing.
SHAPE = (8192, 4096)
FLOAT_BYTES = 4 * 8192 * 4096


@pytest.mark.parametrize(
    "format", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "Q2_K", "IQ4_XS", "MXFP4", "IQ2_XS", "BF16"]
)
def test_no_product_holds_a_float_copy(format):
    def both(w, few, many):
        return q7x2.linear(few, w), q7x2.linear(many, w)

    assert scratch_bytes(both, format, SHAPE, normal(4096), normal(16, 4096)) < FLOAT_BYTES / 8


def test_no_float_copy_in_a_loop_a_gradient_an_expert_product_or_a_look_up():
    def looped(w, x):
        return jax.lax.fori_loop(0, 9, lambda _, x: q7x2.linear(x, w)[:4096], x)

    def gradient(w, x):
        return jax.grad(lambda x: jnp.square(q7x2.linear(x, w)).sum())(x)

    def routed(w, x, chosen):
        return q7x2.expert_linear(x, w, chosen)

    assert scratch_bytes(looped, "Q4_0", SHAPE, normal(4096)) < FLOAT_BYTES / 16
    assert scratch_bytes(gradient, "Q4_0", SHAPE, normal(4096)) < FLOAT_BYTES / 8
    assert scratch_bytes(q7x2.embed, "Q4_0", SHAPE, np.arange(4)) < FLOAT_BYTES / 100
    for tokens in (1, 64):
        arguments = normal(tokens, 4096), np.zeros((tokens, 2), np.int32)
        assert scratch_bytes(routed, "Q4_K", (8, 1024, 4096), *arguments) < FLOAT_BYTES / 8


def test_a_gradient_through_experts_copies_none_of_them():
    def gradient(w, x, chosen):
        return jax.grad(lambda x: jnp.square(q7x2.expert_linear(x, w, chosen)).sum())(x)

    arguments = normal(256, 1024), np.zeros((256, 2), np.int32)
    packed_bytes = 128 * 1024 * 1024 * 18 // 32
    assert scratch_bytes(gradient, "Q4_0", (128, 1024, 1024), *arguments) < packed_bytes / 4


def test_key_paths_tell_apart_formats_whose_leaves_are_alike():
    """Orbax restores a checkpoint by these paths."""
    blocks = tame_blocks("Q4_0", 16, 64)
    first, second = (
        dict(jax.tree.leaves_with_path(q7x2.QuantizedArray.from_bytes(blocks, format)))
        for format in ("Q4_0", "IQ4_NL")
    )
    assert [leaf.shape for leaf in first.values()] == [leaf.shape for leaf in second.values()]
    assert first.keys().isdisjoint(second)


def test_a_kernel_is_read_as_flax_reads_it():
    @jax.jit
    def nnx_linear(x, kernel):
        return jax.lax.dot_general(x, jnp.asarray(kernel[...]), (((1,), (0,)), ((), ())))

    (w, values), x, y = weight("Q4_0", 16, 64), normal(2, 64), normal(2, 16)
    assert relative_error(nnx_linear(x, w.T), x @ values.T) < 1e-5
    assert relative_error(nnx_linear(y, w), y @ values) < 1e-5
