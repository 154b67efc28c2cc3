"""The one boundary at which arrays of other libraries enter and leave.

A call with such an array runs in 64-bit mode. That keeps wide inputs intact, and gives sums of
integers and indices the 64 bits that they have in those libraries. Floating-point results are
no wider for it: they are double precision only if the caller's own arrays or options ask for that.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

_DLPACK_CPU = 1
# The Pallas kernels assume that a buffer starts at such a multiple of bytes. A view may not.
_GPU_ALIGNMENT = 256
_SINGLE = {"float64": np.float32, "complex128": np.complex64}
_DTYPE_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
)


def accepts_foreign(function: Callable[P, R]) -> Callable[P, R]:
    """Lets a public op take another library's arrays, and return arrays of that library."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves = jax.tree.leaves((args, tuple(kwargs.values())), _is_packed)
        if any(map(_is_packed, leaves)):
            raise TypeError(
                f"{function.__name__} takes padded sequences, got a PackedSequence; call "
                "x, lengths = torch.nn.utils.rnn.pad_packed_sequence(x, batch_first=True), and "
                "pass x and lengths=lengths"
            )
        foreign = [leaf for leaf in leaves if is_foreign(leaf)]
        if any(map(_is_bare, foreign)):
            args, kwargs = jax.tree.map(_read_bare, (args, kwargs))
            foreign = [x for x in foreign if not _is_bare(x)]
        if not foreign:
            return function(*args, **kwargs)
        _check_one_library(foreign, function.__name__)
        return _call(function, args, kwargs, like=foreign[0])

    return wrapper


def is_foreign(x: Any) -> bool:
    """Tells whether `x` is an array of a library other than JAX and NumPy."""
    return hasattr(type(x), "__dlpack__") and not isinstance(x, jax.Array | np.ndarray)


def to_jax(x: Any) -> jax.Array:
    """Reads a foreign array. The result may share its memory."""
    if _library(x) != "torch":
        on_cpu = x.__dlpack_device__()[0] == _DLPACK_CPU
        # NumPy takes any strides, and JAX only some.
        return jax.device_put(np.from_dlpack(x)) if on_cpu else jax.dlpack.from_dlpack(x)
    if x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "got a tensor that requires grad, but PyTorch cannot differentiate through jaxops; "
            "pass tensor.detach(), or call it under torch.no_grad()"
        )
    if x.layout != sys.modules["torch"].strided or x.is_nested:
        raise TypeError(f"got a sparse or nested tensor of layout {x.layout}; pass a dense one")
    x = x.detach().resolve_conj().resolve_neg().contiguous()
    if x.is_cuda and x.data_ptr() % _GPU_ALIGNMENT:
        x = x.clone()
    return jax.dlpack.from_dlpack(x)


def _is_packed(x: Any) -> bool:
    return isinstance(x, tuple) and type(x).__name__ == "PackedSequence"


def _is_bare(x: Any) -> bool:
    """Tells whether a foreign array has no library in whose type a result could come back."""
    return not (hasattr(x, "device") and hasattr(_namespace(x), "asarray"))


def _read_bare(x: Any) -> Any:
    """Reads such an array as `jax.numpy` reads NumPy's, into memory of its own."""
    if not (is_foreign(x) and _is_bare(x)):
        return x
    with jax.ensure_compile_time_eval():
        return jnp.copy(to_jax(x)).block_until_ready()


def _call(function: Callable[..., R], args: Any, kwargs: dict[str, Any], like: Any) -> R:
    was_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    args = [_read_dtype(x, like) for x in args]
    kwargs = {name: _read_dtype(x, like) for name, x in kwargs.items()}
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        args, kwargs = jax.tree.map(lambda x: to_jax(x) if is_foreign(x) else x, (args, kwargs))
    leaves = jax.tree.leaves((args, kwargs))
    double = was_x64 or _asks_for_double(leaves, kwargs.get("dtype"))
    if not double:
        args, kwargs = jax.tree.map(_to_single, (args, kwargs))
    with jax.enable_x64(True):
        results = function(*args, **kwargs)
        results = results if double else jax.tree.map(_to_single, results)
        # The inputs may share memory with the caller's, who is free to change them next.
        return jax.tree.map(lambda y: _from_jax(y, like), jax.block_until_ready(results))


def _asks_for_double(leaves: Sequence[Any], dtype: Any) -> bool:
    """NumPy arrays have no say, since `jax.numpy` reads them as single precision."""
    dtypes = [x.dtype for x in leaves if isinstance(x, jax.Array)]
    # Beside floating-point data, 64-bit integers are lengths or positions. Alone, they are data.
    data = [d for d in dtypes if jnp.issubdtype(d, jnp.inexact)] or dtypes
    return dtype is not None or any(d.name in (*_SINGLE, "int64", "uint64") for d in data)


def _to_single(x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray) and x.dtype.name in _SINGLE:
        return x.astype(_SINGLE[x.dtype.name])
    return x


def _read_dtype(dtype: Any, like: Any) -> Any:
    """Translates a type of the library of `like`, and leaves anything else as it is."""
    if isinstance(dtype, np.dtype) or not isinstance(dtype, type(like.dtype)):
        return dtype
    namespace = _namespace(like)
    names = (name for name in _DTYPE_NAMES if getattr(namespace, name, None) == dtype)
    return next(map(jnp.dtype, names), dtype)


def _from_jax(y: Any, like: Any) -> Any:
    if not isinstance(y, jax.Array) or isinstance(y, jax.core.Tracer):
        return y
    # Both copy: the caller gets an array to write to, and JAX's buffers are immutable.
    if _library(like) == "torch":
        return _namespace(like).from_dlpack(y).to(like.device, copy=True)
    # The standard has no bfloat16, in which `quantize_weight` gives its scales.
    lacks = y.dtype == jnp.bfloat16 and not hasattr(_namespace(like), "bfloat16")
    return _namespace(like).asarray(np.array(y, np.float32 if lacks else None), device=like.device)


def _library(x: Any) -> str:
    is_tensor = isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
    return "torch" if is_tensor else type(x).__module__.partition(".")[0]


def _namespace(x: Any) -> Any:
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    return sys.modules.get(_library(x))


def _check_one_library(arrays: Sequence[Any], op: str) -> None:
    libraries = sorted(set(map(_library, arrays)))
    if len(libraries) > 1:
        raise TypeError(
            f"{op} got arrays from {' and '.join(libraries)}; convert them to one library"
        )
