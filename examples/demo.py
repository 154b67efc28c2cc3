"""Shows attention and its gradient beside `jax.nn`: implementation, error, time and memory."""

import argparse
import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

CONTENDERS: dict[str, Callable[..., Any]] = {
    "jaxops": jaxops.dot_product_attention,
    "jax.nn": jax.nn.dot_product_attention,
}


def exact(query: Any, key: Any, value: Any, is_causal: bool) -> Any:
    """Returns the formula in its inputs' type. jax.nn would round the softmax to float32."""
    logits = jnp.einsum("btnh,bsnh->bnts", query, key) / np.sqrt(query.shape[-1])
    seen = jnp.tri(query.shape[1], dtype=bool) | (not is_causal)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits, where=seen), value)


def forward(attention: Callable[..., Any], *arrays: Any) -> Any:
    """Returns causal attention."""
    return attention(*arrays, is_causal=True)


def gradient(attention: Callable[..., Any], *arrays: Any) -> Any:
    """Returns the gradient, for query, key and value, of a loss on causal attention."""
    return jax.grad(lambda *a: jnp.square(forward(attention, *a)).sum(), (0, 1, 2))(*arrays)


def show_race(shape: tuple[int, ...]) -> None:
    """Prints each contender's error against float64, its time and its temporary memory."""
    data = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    arrays = list(map(jnp.asarray, data))
    print(f"Causal attention on float32 {list(shape)}\n")
    print(jaxops.explain(forward, jaxops.dot_product_attention, *arrays))
    print(f"\n{'':18}{'error':>9}{'time, ms':>10}{'temporaries, MiB':>18}  runs on")
    for function in (forward, gradient):
        with jax.enable_x64(True):
            truth = np.array(jax.jit(functools.partial(function, exact))(*data.astype(np.float64)))
        for name, attention in CONTENDERS.items():
            program: Any = jax.jit(functools.partial(function, attention)).lower(*arrays).compile()
            error = np.abs(np.array(program(*arrays)) - truth).max() / np.abs(truth).max()
            call = functools.partial(lambda p: jax.block_until_ready(p(*arrays)), program)
            seconds = min(timeit.repeat(call, number=1, repeat=7))
            memory = program.memory_analysis().temp_size_in_bytes / 2**20
            choices = jaxops.explain(function, attention, *arrays)
            figures = f"{error:9.1e}{seconds * 1e3:10.1f}{memory:18.1f}"
            backend = choices[-1].implementation if choices else "xla"
            print(f"{function.__name__:10}{name:8}{figures}  {backend}")


def show_traps() -> None:
    """Prints two calls whose right answer is plain to see."""
    ones, values = jnp.ones((3, 1, 1)), jnp.array([10.0, 20.0, 60.0]).reshape(3, 1, 1)
    print("\nEqual logits, and the values 10, 20, 60")
    for label, value, mask in (
        ("the third is NaN, and masked", values.at[2].set(jnp.nan), jnp.arange(3) < 2),
        ("all three are masked", values, jnp.zeros(3, bool)),
    ):
        results = (
            f"{n} {f(ones[:1], ones, value, mask=mask).item():g}" for n, f in CONTENDERS.items()
        )
        print(f"  {label + ':':30}{', '.join(results)}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    show_race((1, parser.parse_args(argv).tokens, 12, 64))
    show_traps()


if __name__ == "__main__":
    main()
