"""These run on JAX's default platform: a GPU if it has one, else the CPU."""

import os

import numpy as np
import pytest

import tilewire as ct

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other tests share the GPU.
jax = pytest.importorskip("jax", reason="needs JAX")
jnp = jax.numpy

from tilewire.jax import InputOutput, OutputPlaceholder, cutile_call  # noqa: E402


@ct.kernel
def scale(x, out, factor):
    ct.store(out, (ct.bid(0),), (ct.load(x, (ct.bid(0),), (4,)) * factor).astype(out.dtype))


def scaled(x, factor):
    return cutile_call(
        (ct.cdiv(x.size, 4),), scale, (x, OutputPlaceholder(x.shape, x.dtype), factor)
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("call", [scaled, jax.jit(scaled, static_argnums=1)], ids=["eager", "jit"])
def test_returns_the_output(call, dtype):
    x = jnp.arange(10, dtype=dtype)
    np.testing.assert_array_equal(call(x, 3), 3 * x)


def test_equal_numbers_of_different_kinds_stay_apart():
    x = jnp.array([2**24 + 1])
    assert [scaled(x, one).item() for one in (1, 1.0)] == [2**24 + 1, 2**24]


def test_updates_leave_the_callers_array_alone():
    @ct.kernel
    def swap_and_add(pair, total):
        a, b = ct.load(pair[0], (0, 0), (2, 4)), ct.load(pair[1], (0, 0), (2, 4))
        ct.store(pair[1], (0, 0), a)
        ct.store(total, (0, 0), a + b)

    a, b = jnp.arange(6.0).reshape(2, 3), jnp.ones((2, 3))
    args = (a, InputOutput(b)), OutputPlaceholder(a.shape, a.dtype)
    new_b, total = cutile_call((1,), swap_and_add, args)
    np.testing.assert_array_equal([new_b, total, b], [a, a + 1, np.ones((2, 3))])


def test_runs_inside_a_loop():
    result = jax.lax.fori_loop(0, 3, lambda _, x: scaled(x, 2), jnp.arange(5.0))
    np.testing.assert_array_equal(result, 8 * np.arange(5))


def test_runs_on_each_shard():
    @ct.kernel
    def negate(x, out, *, tile: ct.Constant[int]):
        ct.store(out, (0,), -ct.load(x, (0,), (tile,)))

    def shard(x):
        return cutile_call((1,), negate, (x, OutputPlaceholder(x.shape, x.dtype), x.size))

    mesh, spec = jax.sharding.Mesh(jax.devices(), "d"), jax.sharding.PartitionSpec("d")
    x = jnp.arange(8.0 * jax.device_count())
    np.testing.assert_array_equal(
        jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec)(x), -x
    )


def test_errors_keep_their_class():
    @ct.kernel
    def wrong(out):
        ct.load(out, (0,), (3,))

    x, out = jnp.ones(4), OutputPlaceholder((4,), jnp.float32)
    with pytest.raises(ct.TileTypeError):
        jax.jit(lambda: cutile_call((1,), wrong, (out,)))()
    with pytest.raises(TypeError):
        cutile_call((1,), scale, (x, out))
    with pytest.raises(ValueError, match="OutputPlaceholder"):
        cutile_call((1,), scale, (x, x, 2))


def test_an_input_cannot_be_written():
    x = jnp.ones(4)
    with pytest.raises(Exception, match="read-only"):
        cutile_call((1,), scale, (InputOutput(x + 1), x, 2)).block_until_ready()
    np.testing.assert_array_equal(x, np.ones(4))
