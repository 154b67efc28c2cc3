"""An Equinox model gives the same results and gradients on our attention."""

import io
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import assert_close

eqx = pytest.importorskip("equinox")
pytestmark = pytest.mark.flax


class Doubled(eqx.nn.MultiheadAttention):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


def make_layer(kind=eqx.nn.MultiheadAttention, **options):
    sizes = {"key_size": 6, "value_size": 6, "vo_size": 5, "use_query_bias": True}
    return kind(2, 8, **sizes, **options, key=jax.random.key(0))


@pytest.mark.parametrize("mask_shape", [None, (19, 40), (2, 19, 40)])
def test_results_and_gradients(mask_shape, rng):
    model = {"layers": [make_layer(), make_layer(Doubled)], "name": "kept"}
    x, memory = (rng.normal(size=shape).astype("f") for shape in [(3, 19, 8), (40, 6)])
    mask = mask_shape and (rng.random(mask_shape) < 0.5) & (np.arange(19) > 0)[:, None]

    def loss(model, x):
        for layer in model["layers"]:
            x = jax.vmap(
                lambda x, layer=layer: layer(
                    x, memory, memory, mask, process_heads=lambda q, k, v: (q, jnp.sin(k), v)
                )
            )(x)
        return jnp.square(x).sum()

    ours, step = jaxops.equinox.replace_attention(model), eqx.filter_value_and_grad(loss)
    assert len(jaxops.explain(loss, ours, x)) == 2
    assert not jaxops.explain(loss, model, x)
    assert_close(*(jax.tree.leaves(eqx.filter_jit(step)(m, x)) for m in (ours, model)))


def test_dropout_follows_the_inference_mode(rng):
    plain, x = make_layer(dropout_p=0.5), rng.normal(size=(9, 8)).astype("f")
    ours, arrays = jaxops.equinox.replace_attention(plain), (x, x[:, :6], x[:, :6])
    expected = plain(*arrays, inference=True)
    assert_close(eqx.nn.inference_mode(ours)(*arrays), expected)
    assert not np.allclose(ours(*arrays, key=jax.random.key(1)), expected, atol=1e-2)
    with pytest.raises((TypeError, ValueError), match="dropout_key"):
        ours(*arrays)


def test_checkpoints_and_pickles():
    plain, file = make_layer(), io.BytesIO()
    ours = jaxops.equinox.replace_attention(plain)
    eqx.tree_serialise_leaves(file, ours)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), plain), plain)
    assert eqx.tree_equal(pickle.loads(pickle.dumps(ours)), ours)
    assert eqx.tree_equal(jaxops.equinox.replace_attention(ours), ours)


def test_importing_jaxops_does_not_import_equinox():
    code = "import sys, jaxops; jaxops.equinox; assert 'equinox' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
