"""Linear attention runs each device's own heads, and the expert ops its own experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops.core import partitioning
from tests.support import assert_close, quick_jit

every_kind = pytest.mark.parametrize(
    ("kind", "backend"),
    [
        (AxisType.Auto, "llvm"),
        (AxisType.Auto, "xla"),
        (AxisType.Explicit, "llvm"),
        (AxisType.Manual, "xla"),
    ],
)


def check(kind, function, arrays, specs, out_specs):
    """Compares results and gradients with those on one device, and looks for a gather."""

    def with_gradients(function):
        def loss(*arrays):
            results = function(*arrays)
            return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)), results

        floats = [i for i, x in enumerate(arrays) if getattr(x, "dtype", None) == np.float32]
        return quick_jit(jax.grad(loss, floats, has_aux=True))

    expected, manual = with_gradients(function)(*arrays), kind is AxisType.Manual
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (AxisType.Auto if manual else kind,))):
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=out_specs)
        placed = jax.device_put(arrays, specs)
        compiled = with_gradients(function).lower(*placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*placed), expected)


@every_kind
def test_heads_of_linear_attention(kind, backend, rng):
    def attend(x, value, gate, state, ids):
        options = {"log_decay": -gate, "beta": gate, "initial_state": state, "segment_ids": ids}
        return tuple(jaxops.linear_attention(x, x / 2, value, lengths=[70, 9], **options))

    shapes = (2, 70, 2, 4), (2, 70, 4, 3), (2, 70, 4), (2, 4, 4, 3)
    arrays = *(rng.random(shape, np.float32) for shape in shapes), np.arange(70) // 30
    heads, state = P(None, None, "a"), P(None, "a")
    with jaxops.use_implementation(backend):
        check(kind, attend, arrays, (heads, heads, heads, state, P()), (heads, state))


@every_kind
def test_experts(kind, backend, rng):
    def layer(x, weight, ids):
        if jax.sharding.get_abstract_mesh().manual_axes:
            ids -= 2 * jax.lax.axis_index("a")
            return jax.lax.psum(jaxops.expert_linear(x, weight, ids), "a")
        return jaxops.expert_linear(x, weight, ids)

    x, weight = (rng.random(shape, np.float32) for shape in [(9, 1, 32), (4, 3, 32)])
    weight = jaxops.quantize_weight(weight, jnp.int4) if kind is AxisType.Explicit else weight
    with jaxops.use_implementation(backend):
        check(kind, layer, (x, weight, rng.integers(-1, 5, (9, 2))), (P(), P("a"), P()), P())


@pytest.mark.parametrize(
    ("kind", "cached"), [(AxisType.Explicit, False), (AxisType.Auto, False), (AxisType.Auto, True)]
)
def test_one_mesh_axis_splits_rows_and_experts(kind, cached, rng, monkeypatch):
    """With the persistent cache on, a program on an Auto mesh holds no partitioning rule."""
    monkeypatch.setattr(partitioning, "is_cached", lambda: cached)

    def gradients(x, weight, ids):
        return jax.grad(lambda *xs: jnp.sin(jaxops.expert_linear(*xs, ids)).sum(), (0, 1))(
            x, weight
        )

    arrays = rng.random((10, 5), np.float32), rng.random((4, 7, 5), np.float32), np.arange(10) % 5
    expected = quick_jit(gradients)(*arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (kind,))):
        placed = jax.device_put(arrays, P("a"))
        compiled = quick_jit(gradients).lower(*placed).compile()
        assert "[4,7,5]" not in compiled.as_text().partition("\n")[2]
        assert_close(compiled(*placed), expected)
