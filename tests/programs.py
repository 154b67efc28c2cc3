"""Each op between other code, beside the stock formula: a fusible producer before, a loss after.

`check_program` compares values and gradients with the formula's in float64, and the compiled
program's temporaries with those of the formula in the same type.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from jaxops.ports import mxnet
from tests.support import assert_close

WIDTH = 64
_rng = np.random.default_rng(0)
# They are exact in bfloat16, so every type sees the same numbers.
MATRIX, VECTOR, GATES = (
    (_rng.normal(size=shape) / 8).astype(jnp.bfloat16).astype(np.float32)
    for shape in [(WIDTH, WIDTH), WIDTH, (WIDTH + 16, 64)]
)


def wide(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def in_float32(formula):
    """Gives a formula the accuracy that the ops promise, so that it does the same work."""
    return lambda x: jax.tree.map(lambda y: y.astype(x.dtype), formula(wide(x)))


def along_rows(module, name, **options):
    return functools.partial(getattr(module, name), axis=-1, **options)


def attention(module, x):
    heads = x.reshape(*x.shape[:2], 2, -1)
    if module is jax.nn and x.dtype == np.float64:  # There its softmax is float32.
        logits = jnp.einsum("btnh,bsnh->bnts", heads, heads) / heads.shape[-1] ** 0.5
        weights = jax.nn.softmax(logits, where=np.tri(x.shape[1], dtype=bool))
        return jnp.einsum("bnts,bsnh->btnh", weights, heads)
    return module.dot_product_attention(heads, heads, heads, is_causal=True)


def scan_lstm(x):
    def step(state, x):
        zc, zi, zf, zo = jnp.split(jnp.hstack([x, state[0]]) @ GATES, 4, 1)
        c = jnp.tanh(zc) * jax.nn.sigmoid(zi) + state[1] * jax.nn.sigmoid(zf)
        h = jnp.tanh(c) * jax.nn.sigmoid(zo)
        return (h, c), h

    return lax.scan(step, (x[:, 0, :16] * 0,) * 2, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def scan_gru(x):
    def step(h, x):
        (xu, xr, xs), (hu, hr, hs) = (
            jnp.split(z, 3, 1) for z in (x @ GATES[:WIDTH, :48], h @ GATES[WIDTH:, :48])
        )
        u = jax.nn.sigmoid(xu + hu)
        return (u * h + (1 - u) * jnp.tanh(xs + jax.nn.sigmoid(xr + hr) * hs),) * 2

    return lax.scan(step, x[:, 0, :16] * 0, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def scan_likelihood(x):
    def step(alpha, emission):
        return jax.nn.logsumexp(alpha[:, :, None] + MATRIX[:8, :8], 1) + emission, None

    x = wide(x[..., :8])
    alpha, _ = lax.scan(step, x[:, 0], x.swapaxes(0, 1)[1:])
    score = x[..., 0].sum(1) + (x.shape[1] - 1) * MATRIX[0, 0]
    return (score - jax.nn.logsumexp(alpha, 1)) / x.shape[1]


def rotated(x):
    angles = np.arange(x.shape[1])[:, None] * 1e4 ** (-np.arange(32) / 32)
    (a, b), cos, sin = (
        jnp.split(x, 2, -1),
        np.cos(angles).astype(x.dtype),
        np.sin(angles).astype(x.dtype),
    )
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def banded(x):
    keys = jnp.pad(x, [(0, 0), (15, 0), (0, 0)])
    steps = np.arange(x.shape[1])[:, None] + np.arange(16)
    return jnp.einsum("btd,btjd->btj", x, keys[:, steps]) / WIDTH


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * VECTOR


def paged(module, x):
    """Each sequence is two pages, in falling order, and its last token is the query."""
    batch, half = len(x), x.shape[1] // 2
    cache = x[:, : 2 * half].reshape(batch, 2 * half, 2, -1)
    if module is jaxops:
        pool = cache.reshape(2 * batch, half, 2, -1)
        table = np.arange(2 * batch).reshape(batch, 2)[:, ::-1]
        return jaxops.paged_attention(cache[:, -1:], pool, pool, table, np.full(batch, 2 * half))
    pool = wide(cache).reshape(2 * batch, half, 2, -1)
    keys = pool[np.arange(2 * batch) ^ 1].reshape(cache.shape)
    logits = jnp.einsum("btnh,bsnh->bnts", wide(cache[:, -1:]), keys) / keys.shape[-1] ** 0.5
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), keys).astype(x.dtype)


def alibi(score, b, h, q, k):
    return score - abs(q - k) / (h + 9)


def with_alibi(x):
    heads = wide(x).reshape(*x.shape[:2], 2, -1)
    logits = jnp.einsum("btnh,bsnh->bnts", heads, heads) / heads.shape[-1] ** 0.5
    weights = jax.nn.softmax(
        alibi(logits, *jnp.indices(logits.shape, sparse=True)), where=np.tri(x.shape[1], dtype=bool)
    )
    return jnp.einsum("bnts,bsnh->btnh", weights, heads).astype(x.dtype)


def delta_rule(x):
    heads = x.reshape(*x.shape[:2], 2, -1)
    return jaxops.linear_attention(heads, heads / 16, heads, log_decay=-0.25, beta=0.5).output


def scan_delta_rule(x):
    def step(state, x):
        state *= math.exp(-0.25)
        error = x - (x[..., None] / 16 * state).sum(-2)
        state += x[..., None] / 32 * error[..., None, :]
        return state, (x[..., None] * state).sum(-2) / 32**0.5

    heads = x.reshape(*x.shape[:2], 2, -1).swapaxes(0, 1)
    return lax.scan(step, heads[0, ..., None] * jnp.zeros(32, x.dtype), heads)[1].swapaxes(0, 1)


def labels_of(x):
    return np.arange(x.size // WIDTH).reshape(x.shape[:2]) % WIDTH


def two_experts(module, x):
    """Odd steps take the transposed matrix."""
    weight, odd = np.stack([MATRIX, MATRIX.T]).astype(x.dtype), labels_of(x) % 2
    if module is jaxops:
        return jaxops.expert_linear(x, weight, odd)
    return jnp.where(odd[..., None], x @ weight[1].T, x @ weight[0].T)


def entropy(logits):
    picked = jnp.take_along_axis(logits, labels_of(logits)[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - picked


# Ours and the stock formula, each of x [B, T, WIDTH].
OPS = {
    **{
        name: (along_rows(jaxops, name), in_float32(along_rows(jnp, name)))
        for name in ("sum", "mean", "max", "min", "var", "std")
    },
    **{
        name: (along_rows(jaxops, name), in_float32(along_rows(jax.nn, name)))
        for name in ("softmax", "log_softmax")
    },
    **{
        f"norm{order}": (
            along_rows(jaxops, "vector_norm", ord=order),
            in_float32(along_rows(jnp.linalg, "vector_norm", ord=order)),
        )
        for order in (1, 2, 3, np.inf)
    },
    "prod": (lambda x: jaxops.prod(x[..., :4], axis=-1), in_float32(lambda x: x[..., :4].prod(-1))),
    "max_with_index": (
        lambda x: jaxops.max_with_index(x, axis=-1),
        lambda x: (x.max(-1), x.argmax(-1)),
    ),
    "reduce_tensor": (
        lambda x: jaxops.reduce_tensor(x, "amax", axis=1, alpha=0.5),
        lambda x: 0.5 * abs(x).max(1),
    ),
    "logsumexp": (along_rows(jaxops, "logsumexp"), lambda x: jax.nn.logsumexp(wide(x), -1)),
    "layer_norm": (lambda x: jaxops.layer_norm(x, VECTOR), in_float32(layer_norm)),
    "rms_norm": (
        lambda x: jaxops.rms_norm(x, VECTOR),
        in_float32(lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * VECTOR),
    ),
    "linear": (
        lambda x: jaxops.linear(x, MATRIX.astype(x.dtype)),
        lambda x: x @ MATRIX.astype(x.dtype).T,
    ),
    "expert_linear": (functools.partial(two_experts, jaxops), functools.partial(two_experts, jnp)),
    "attention": (functools.partial(attention, jaxops), functools.partial(attention, jax.nn)),
    "flex_attention": (
        lambda x: jaxops.flex_attention(
            *[x.reshape(*x.shape[:2], 2, -1)] * 3, score_mod=alibi, is_causal=True
        ),
        with_alibi,
    ),
    "linear_attention": (delta_rule, in_float32(scan_delta_rule)),
    "cross_entropy": (lambda x: jaxops.cross_entropy(x, labels_of(x)), lambda x: entropy(wide(x))),
    "linear_cross_entropy": (
        lambda x: jaxops.linear_cross_entropy(x, MATRIX.astype(x.dtype), labels_of(x)),
        lambda x: entropy(wide(x) @ MATRIX.T),
    ),
    "cumulative_sum": (
        along_rows(jaxops, "cumulative_sum"),
        in_float32(along_rows(jnp, "cumulative_sum")),
    ),
    "count_nonzero": (along_rows(jaxops, "count_nonzero"), along_rows(jnp, "count_nonzero")),
    "sort": (jaxops.sort, jnp.sort),
    "rope": (
        lambda x: jaxops.rope(x[:, :, None], np.arange(x.shape[1]))[:, :, 0],
        in_float32(rotated),
    ),
    "update_cache": (
        lambda x: jaxops.update_cache(x, -x[:, :3], 5, axis=1),
        lambda x: lax.dynamic_update_slice_in_dim(x, -x[:, :3], 5, 1),
    ),
    "write_pages": (
        lambda x: jaxops.write_pages(x, -x[0, :3], np.array([5, -1, 7])),
        lambda x: x.at[0, np.array([5, 7])].set(-x[0, :3:2]),
    ),
    "paged_attention": (functools.partial(paged, jaxops), functools.partial(paged, jax.nn)),
    "lstm": (
        lambda x: jaxops.lstm(x, jaxops.LSTMWeights(GATES[:WIDTH], GATES[WIDTH:])).hidden,
        in_float32(scan_lstm),
    ),
    "gru": (
        lambda x: jaxops.gru(x, jaxops.GRUWeights(GATES[:WIDTH, :48], GATES[WIDTH:, :48])).hidden,
        in_float32(scan_gru),
    ),
    "crf": (
        lambda x: jaxops.crf_log_likelihood(x[..., :8], 0, MATRIX[:8, :8]) / x.shape[1],
        scan_likelihood,
    ),
    "sliding_window": (
        lambda x: (
            mxnet.sldwin_atten_score(*[x[:, :, None]] * 2, [1], w=15, symmetric=False)[:, :, 0]
            / WIDTH
        ),
        in_float32(banded),
    ),
}
# XLA stores neither result for a formula: one is elementwise, and one far larger than its operands.
PRODUCERS = {
    "elementwise": (lambda a, _: jnp.tanh(a / 4), lambda b, t: [(b, t, WIDTH), (1,)]),
    "pairwise": (lambda a, b: a - b, lambda b, t: [(b, 1, WIDTH), (t, WIDTH)]),
}
# Each is lowered apart from its caller, and yet XLA may fuse the two.
HELPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda op: lambda x: jax.tree.map(lambda y: y[0], lax.map(op, x[None])),
}
# The float32 copies of the input that docs/reductions.md owns up to before jax 0.12.
EXTRA_COPIES = {"layer_norm": 2, "rms_norm": 1, "logsumexp": 1, "norminf": 1, "rope": 1}


def check_program(name, dtype, place=lambda arrays: arrays, helper=lambda op: op):
    """Checks the op `name` in a program that is drawn from a seed of its own."""
    ours, stock = map(helper, OPS[name])
    rng = np.random.default_rng(zlib.crc32(f"{name} {dtype}".encode()))
    producer, shapes = PRODUCERS[rng.choice(list(PRODUCERS))]
    batch, steps = 8 * int(rng.integers(4, 7)), int(rng.integers(257, 400))
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes(batch, steps)]
    if name == "max_with_index":  # One winner, since a tie's gradient is not the formula's.
        arrays[0] = arrays[0].clip(-1, 1)
        np.put_along_axis(arrays[0], rng.integers(WIDTH, size=(*arrays[0].shape[:2], 1)), 6, -1)
    arrays = [x.astype(dtype) for x in arrays]

    def program(op, producer, a, b):
        def loss(a, b):
            y = op(producer(a, b))
            return jnp.square(wide(jax.tree.leaves(y)[0])).sum(), y

        return jax.grad(loss, has_aux=True)(a, b)

    def compiled(function):
        # Optimized in full, since that is where XLA skips roundings and fuses multiplications.
        options = {"xla_backend_optimization_level": 3}
        return jax.jit(function, compiler_options=options).lower(*place(arrays)).compile()

    def forward(op, a, b):
        return jnp.square(wide(jax.tree.leaves(op(producer(a, b)))[0])).sum()

    def as_rounded(a, b):
        x = producer(a, b)
        return x + lax.stop_gradient(rounded - x)

    rounded = np.asarray(jax.jit(producer)(*arrays)).astype(np.float64)
    with jax.enable_x64(True):
        expected = jax.jit(functools.partial(program, OPS[name][1], as_rounded))(
            *(x.astype(float) for x in arrays)
        )
    for kind in (forward, lambda op, *xs: program(op, producer, *xs)):
        mine, theirs = (compiled(functools.partial(kind, op)) for op in (ours, stock))
        used, usual = (p.memory_analysis().temp_size_in_bytes for p in (mine, theirs))
        # Partial results may take up to a quarter of a float32 input.
        copies = 0.25 + (EXTRA_COPIES.get(name, 0) if jax.__version_info__ < (0, 12) else 0)
        copies += name == "sort"  # It sorts a copy, as integers.
        if name in ("softmax", "layer_norm", "rms_norm"):  # A kernel's input and result are stored.
            copies += jnp.dtype(dtype).itemsize / 2
        assert used <= 1.25 * usual + copies * 4 * rounded.size, (used, usual)
    assert_close(mine(*place(arrays)), expected, dtype)
