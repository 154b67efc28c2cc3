"""What the test modules share: one table of tolerances, and one suite of transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.selection import Request

# The largest error allowed, as a share of the expected result's largest finite magnitude, or in
# `assert_each_close` of each element's own.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def quick_jit(function):
    """Jits without optimizing the machine code, which takes longer than a small test runs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def retarget(monkeypatch, **fields):
    """Shows each implementation another target, such as `platform="other"`, yet runs it here."""
    bind = Request.bind
    monkeypatch.setattr(
        Request, "bind", lambda *args: bind(*args[:-1], args[-1]._replace(**fields))
    )


def as_float64(x):
    x = np.asarray(x)
    return x if x.dtype.kind == "c" else x.astype(np.float64)


def assert_close(actual, expected, dtype=None):
    """Compares pytrees, at the tolerance of `dtype` or else of each actual leaf's type.

    Integers must be equal, and infinities and NaNs must lie in the same places.
    """
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b)
            continue
        tolerance = TOLERANCE[jnp.finfo(dtype or a.dtype).dtype.name]
        a, b = as_float64(a), as_float64(b)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0) or 1
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def assert_each_close(actual, expected, dtype=None):
    """Is `assert_close` for results that span magnitudes, whose small ones it would not see.

    Only below the type's smallest normal number is the tolerance absolute.
    """
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        info = jnp.finfo(dtype or a.dtype)
        tolerance, tiny = TOLERANCE[info.dtype.name], float(info.tiny)
        # float16 keeps its subnormals, and a CPU flushes those of the wider types.
        floor = tiny * tolerance if info.dtype == np.float16 else tiny
        np.testing.assert_allclose(as_float64(a), as_float64(b), rtol=tolerance, atol=floor)


def temporaries(function, *arguments):
    """Returns the bytes that the compiled function needs beside its arguments and results."""
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def _loss(f):
    def loss(*xs):
        outputs = [y for y in jax.tree.leaves(f(*xs)) if jnp.issubdtype(y.dtype, jnp.floating)]
        # A log-sum-exp over nothing is -inf, and takes no part.
        return sum(jnp.sin(jnp.where(jnp.isinf(y), 0, y).astype(float)).sum() for y in outputs)

    return loss


def _grad(f, xs):
    return jax.grad(_loss(f), tuple(range(len(xs))))


def _directions(xs):
    return jax.tree.map(lambda x: jnp.cos(jnp.where(jnp.isinf(x), 0, x)), tuple(xs))


def _stacked(x):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf * 0.5]), x)


def _over_first(xs):
    return (0,) + (None,) * (len(xs) - 1)


def _along_line(f, xs):
    def line(t):
        return _loss(f)(
            *jax.tree.map(lambda x, d: x + (t * d).astype(x.dtype), xs, _directions(xs))
        )

    return line


def _scan_checkpoint(f, *xs):
    def total(*xs):
        step = jax.checkpoint(lambda _, x: (None, _loss(f)(x, *xs[1:])))
        return jax.lax.scan(step, None, _stacked(xs[0]))[1].sum()

    return jax.grad(total, tuple(range(len(xs))))(*xs)


# Each takes a function of floating-point pytrees, then its arguments.
TRANSFORMATIONS = {
    "jit": lambda f, *xs: f(*xs),
    "vmap": lambda f, *xs: jax.vmap(f)(*_stacked(xs)),
    "vmap_last": lambda f, *xs: jax.vmap(lambda x: f(*xs[:-1], x))(_stacked(xs[-1])),
    "grad": lambda f, *xs: _grad(f, xs)(*xs),
    "jvp": lambda f, *xs: jax.jvp(_loss(f), xs, _directions(xs)),
    "vmap_grad": lambda f, *xs: jax.vmap(_grad(f, xs), _over_first(xs))(_stacked(xs[0]), *xs[1:]),
    "grad_vmap": lambda f, *xs: _grad(jax.vmap(f, _over_first(xs)), xs)(_stacked(xs[0]), *xs[1:]),
    "hessian": lambda f, *xs: jax.hessian(_along_line(f, xs))(0.0),
    "grad_grad": lambda f, *xs: jax.grad(jax.grad(_along_line(f, xs)))(0.0),
    "scan_checkpoint": _scan_checkpoint,
}


def check_transformation(name, function, oracle, *arguments):
    """Checks a transformation of `function` against the same one of `oracle`, run in float64."""
    transform = TRANSFORMATIONS[name]
    actual = quick_jit(lambda *xs: transform(function, *xs))(*arguments)
    assert all((jnp.isfinite(y) | (y == -jnp.inf)).all() for y in jax.tree.leaves(actual))
    with jax.enable_x64(True):
        wide = jax.tree.map(as_float64, arguments)
        expected = quick_jit(lambda *xs: transform(oracle, *xs))(*wide)
    narrowest = max(jax.tree.leaves(arguments), key=lambda x: jnp.finfo(x.dtype).eps)
    assert_close(actual, expected, narrowest.dtype)
