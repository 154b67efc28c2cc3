"""Linear attention runs each device's own heads, and the expert ops its own experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.backends import on
from tests.support import assert_close, quick_jit

pytestmark = [on("llvm", "xla"), pytest.mark.parametrize("kind", list(AxisType))]


def check(kind, function, arrays, specs, out_specs):
    """Compares results and gradients with those on one device, and looks for a gather."""

    def with_gradients(function):
        def loss(*arrays):
            results = function(*arrays)
            return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)), results

        floats = [i for i, x in enumerate(arrays) if x.dtype == np.float32]
        return quick_jit(jax.grad(loss, floats, has_aux=True))

    expected, manual = with_gradients(function)(*arrays), kind is AxisType.Manual
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (AxisType.Auto if manual else kind,))):
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=out_specs)
        placed = jax.device_put(arrays, specs)
        compiled = with_gradients(function).lower(*placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*placed), expected)


def test_heads_of_linear_attention(kind, rng):
    def attend(x, value, gate, state, ids):
        options = {"log_decay": -gate, "beta": gate, "initial_state": state, "segment_ids": ids}
        return tuple(jaxops.linear_attention(x, x / 2, value, lengths=[70, 9], **options))

    shapes = (2, 70, 2, 4), (2, 70, 4, 3), (2, 70, 4), (2, 4, 4, 3)
    arrays = *(rng.random(shape, np.float32) for shape in shapes), np.arange(70) // 30
    heads, state = P(None, None, "a"), P(None, "a")
    check(kind, attend, arrays, (heads, heads, heads, state, P()), (heads, state))
