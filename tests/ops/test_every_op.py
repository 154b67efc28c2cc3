"""What holds for every public op: errors name their argument, and clean input makes no NaN."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.calls import CALLS, draw_call

NONSENSE = ["text", [[1], [1, 2]], np.ones((7, 11)), 1j, 10**30, jax.random.key(0)]


@pytest.mark.parametrize("name", CALLS)
def test_an_error_names_the_argument(name, rng):
    op, args, kwargs = draw_call(name, rng)
    signature, errors = inspect.signature(op), []

    def call(argument, value):
        bound = signature.bind(*args, **kwargs)
        several = signature.parameters[argument].kind is inspect.Parameter.VAR_POSITIONAL
        bound.arguments[argument] = (value,) if several else value
        return op(*bound.args, **bound.kwargs)

    for argument in signature.parameters.keys() - {"options"}:
        for value in [*NONSENSE, None]:  # None stands for a traced value.
            try:
                jax.eval_shape(lambda t, a=argument, v=value: call(a, t if v is None else v), 1)
            except (TypeError, ValueError) as error:
                errors.append((argument, error))
    assert errors
    for argument, error in errors:
        assert type(error) in (TypeError, ValueError)
        # A value that serves may leave another argument with the wrong shape.
        assert argument in str(error) or " must " in str(error).partition(",")[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: jaxops.dot_product_attention(x, x, x, is_causal=x > 0),
            "is_causal must be one bool",
        ),
        (lambda x: jaxops.dot_product_attention(x, x, x, sinks=np.ones(2) * 1j), r"sinks\.real"),
        (lambda x: jax.jit(lambda k: jaxops.sum(x, keepdims=k))(True), "keepdims.*make it static"),
        (lambda x: jaxops.reduce_tensor(x, "max", indices=True), "indices: .*pass a member"),
    ],
)
def test_an_error_names_the_remedy(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.ones((3, 2, 4), np.float32))


@contextlib.contextmanager
def stopping_at_any_nan():
    with jax.debug_nans(True), jax.disable_jit():
        yield


def with_gradient(op, args, kwargs):
    """Returns the results and the gradient of the first array, from one primitive at a time."""
    args, structure = jax.tree.flatten(args)
    i = next(i for i, x in enumerate(args) if isinstance(x, np.ndarray))

    def first_float(x):
        results = jax.tree.leaves(
            op(*structure.unflatten([*args[:i], x, *args[i + 1 :]]), **kwargs)
        )
        return next((y for y in results if y.dtype == x.dtype), x)

    with stopping_at_any_nan():
        y, pull = jax.vjp(first_float, jnp.asarray(args[i]))
        return y, pull(jnp.ones_like(y))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_clean_input_makes_no_nan_on_the_way(name, rng):
    assert all(np.isfinite(y).all() for y in with_gradient(*draw_call(name, rng)))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["xla", "reference"])
@pytest.mark.parametrize(
    "name", ["softmax", "layer_norm", "max", "vector_norm", "dot_product_attention"]
)
def test_a_slice_with_nothing_in_it_makes_no_nan_on_the_way(name, implementation, rng):
    op, args, _ = draw_call(name, rng)
    rows = np.array([True, False])
    options = {"where": rows[:, None], "axis": 1}
    if name == "dot_product_attention":
        options = {"key_value_seq_lengths": 3 * rows}
    results = with_gradient(op, args, options | {"implementation": implementation})
    assert not any(np.isnan(y).any() for y in results)


def test_a_variance_under_debug_nans():
    with stopping_at_any_nan():
        assert jaxops.var(jnp.arange(4.0)) == 1.25
