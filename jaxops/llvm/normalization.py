"""Layer norm and RMS norm on the CPU's kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.values import Value, clip, fma, intrinsic, maximum, where
from jaxops.llvm.moments import moments
from jaxops.llvm.rows import combiners, plan
from jaxops.llvm.rows.block import Block, Elements
from jaxops.llvm.rows.call import Program, run
from jaxops.llvm.rows.combiners import State, product
from jaxops.numerics.moments import root_of

# The exact formula takes four reductions, so the kernel wins on all but a few vectors.
_SMALLEST = 64


class Call(NamedTuple):
    """The operands, all of one rank, the options, and what dispatch adds to them."""

    x: Array
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    cpu: Cpu
    wanted: frozenset[str]
    scale: Array | None = None
    bias: Array | None = None
    where: Array | None = None

    @property
    def operands(self) -> dict[str, Any]:
        return {"x": self.x, "scale": self.scale, "bias": self.bias, "where": self.where}

    @property
    def options(self) -> tuple[bool, float]:
        return self.centered, root_of(self.epsilon, self.x.dtype) ** 2

    @property
    def name(self) -> str:
        return "layer_norm" if self.centered else "rms_norm"


def _factors(epsilon: float, count: Value, mean: Value, squares: Value) -> State:
    """Returns float32 (unit, high, gain, low). A normalized x is (x * unit + high) * gain + low.

    `unit` is a power of two that keeps each step in range. The mean is split into two terms, since
    one would lose the last digits of a mean that is far from zero.
    """
    deviation = intrinsic("sqrt", squares / maximum(count, 1) + epsilon)
    size = clip(maximum(abs(mean) * 2.0**-126, deviation), 2.0**-126, 2.0**126)
    unit = ((2046 << 52) - (size.view("int64") & 2047 << 52)).view("float64")
    gain, shift = 1 / (deviation * unit), -mean * unit
    high = shift.astype("float32")
    low = (shift - high.astype("float64")) * gain
    return unit.astype("float32"), high, gain.astype("float32"), low.astype("float32")


def _normalized(centered: bool, x: Value, factors: State) -> Value:
    unit, high, gain, low = factors
    return fma(fma(x, unit, high), gain, low) if centered else x * unit * gain


def _write_forward(centered: bool, epsilon: float, block: Block) -> None:
    def write(at: Elements, *factors: Value) -> None:
        y = _normalized(centered, at["x"], factors)
        if block.has("scale") and block.has("bias"):
            y = fma(y, at["scale"], at["bias"])
        elif block.has("scale"):
            y *= at["scale"]
        elif block.has("bias"):
            y += at["bias"]
        at["y"] = at.masked(y)

    count, mean, squares = moments(block, centered)
    block.each(write, *block.compute(functools.partial(_factors, epsilon), count, mean, squares))
    if centered:
        (variance,) = block.compute(lambda n, total: [total / maximum(n, 1)], count, squares)
        block.store(mean=mean, variance=variance)


def _forward(call: Call) -> tuple[Array, ...]:
    statistics = dict.fromkeys(("mean", "variance") if call.centered else (), jnp.float32)
    write = functools.partial(_write_forward, *call.options)
    program = Program(call.name, write, 2, {"y": call.x.dtype}, statistics)
    found = run(program, call.cpu, call.axes, call.operands)
    return found["y"], *(found[name] for name in statistics)


def _write_backward(centered: bool, epsilon: float, block: Block) -> None:
    """With h the normalized input and g = dy * scale, dx = (g - mean(g) - h mean(g h)) / deviation.

    The gradients of the statistics are a constant and a multiple of h, for each slice.
    """
    names = [name for name in ("d_mean", "d_variance") if block.has(name)]

    def defined_factors(*statistics: Value) -> State:
        """A slice that is 0 / 0 has no gradient."""
        unit, high, gain, low = _factors(epsilon, *statistics)
        defined = gain != float("inf")
        return unit, high, where(defined, gain, 0), where(defined, low, 0)

    def read(at: Elements, factors: State) -> tuple[Value, Value]:
        g = at["dy"] * at["scale"] if block.has("scale") else at["dy"]
        return _normalized(centered, at["x"], factors), g

    def term(at: Elements, *factors: Value) -> State:
        h, g = read(at, factors)
        if block.has("d_scale"):
            at.add("d_scale", h * at["dy"])
        if block.has("d_bias"):
            at.add("d_bias", at["dy"])
        return [product(g, h), *[g] * centered]

    def averages(count: Value, *totals: Value) -> State:
        return [(-x / maximum(count, 1)).astype("float32") for x in totals]

    def of_statistics(count: Value, squares: Value, *cotangents: Value) -> State:
        n, given = maximum(count, 1), dict(zip(names, cotangents, strict=True))
        weights = {"d_mean": 1 / n, "d_variance": 2 * intrinsic("sqrt", squares / n + epsilon) / n}
        return [(given[name].astype("float64") * weights[name]).astype("float32") for name in names]

    def write(at: Elements, *values: Value) -> None:
        factors, slope, rest = values[:4], values[4], list(values[5:])
        h, g = read(at, factors)
        dx = fma(h, slope, g + rest.pop(0) if centered else g) * factors[2] * factors[0]
        for name, weight in zip(names, rest, strict=True):
            dx += weight if name == "d_mean" else weight * h
        at["dx"] = at.masked(dx)

    count, mean, squares = moments(block, centered)
    factors = block.compute(defined_factors, count, mean, squares)
    totals = block.reduce(combiners.sums(1 + centered), term, *factors)
    if block.has("dx"):
        extra: list[Buffer] = []
        if names:
            extra = block.compute(of_statistics, count, squares, *map(block.load, names))
        block.each(write, *factors, *block.compute(averages, count, *totals), *extra)


def _backward(call: Call, _: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    dy, d_mean, d_variance = (*cotangents, None, None)[:3]
    dy = jnp.zeros((1,) * call.x.ndim, call.x.dtype) if dy is None else dy
    program = Program(
        f"{call.name}_backward",
        functools.partial(_write_backward, *call.options),
        passes=4,
        elementwise={"dx": call.x.dtype} if "x" in call.wanted else {},
        sums={f"d_{name}": name for name in sorted(call.wanted - {"x"})},
    )
    per_slice = {"d_mean": d_mean, "d_variance": d_variance}
    found = run(program, call.cpu, call.axes, call.operands | {"dy": dy}, per_slice)
    return {
        name: found["dx" if name == "x" else f"d_{name}"].astype(call.operands[name].dtype)
        for name in call.wanted
    }


PASSES = Passes(
    Call,
    _forward,
    _backward,
    lambda call: plan.unsupported_reason(call.axes, **call.operands),
    lambda call: plan.slower_reason(call.x, call.axes, _SMALLEST),
    gathers=True,
)
