"""Sharded inputs give the results of one device, and the compiled program gathers nothing."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.support import assert_close, quick_jit

BOTH, ROWS, HEADS = P("a", None, "b"), P("a"), P(None, None, "b")
QKV = {"shapes": [(4, 40, 4, 8), (4, 40, 2, 8), (4, 40, 2, 8)], "specs": [BOTH] * 3}
KEPT = {"shapes": [(4, 600, 6)], "specs": [BOTH]}


def busy_attention(q, k, v, bias, sinks, lengths, **keywords):
    options = {"sinks": sinks, "key_value_seq_lengths": (20 * lengths**2).astype(int)}
    return jaxops.dot_product_attention(q, k, v, bias, **options, is_causal=True, **keywords)


def decode(q, cache, new, position, **keywords):
    position = (10 * position**2).astype(int) % 40
    cache = jaxops.update_cache(cache, jaxops.rope(new, position[:, None]), position)
    return jaxops.dot_product_attention(
        q, cache, cache, is_causal=True, query_offset=position, **keywords
    )


def paged_step(packed, q, pool, new, scale, **keywords):
    slots, table = np.array([3, -1, 17, 38]), np.array([[2, 0, 7], [1, 4, 0], [5, 6, 3], [9, 8, 0]])
    pool = jaxops.write_pages(pool, new, slots)
    keywords |= {"key_scale": scale, "query_starts": [0, 2, 2, 3, 4] if packed else None}
    return jaxops.paged_attention(q, pool, pool, table, [12, 5, 9, 2], **keywords)


def filtered(logits, **keywords):
    return jnp.exp(jaxops.filter_logits(logits, top_k=200, top_p=0.8, **keywords))


def flex(q, k, v, table, ids, **keywords):
    def score_mod(score, b, h, t, s):
        return score + table[h, jnp.clip(s - t, -3, 3)] * (b + 1)

    def mask_mod(b, h, t, s):
        return (ids[b, t] > 1) == (ids[b, s] > 1)

    return jaxops.flex_attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, **keywords)


def labelled(loss, labels, *arrays, **keywords):
    labels = jnp.where(labels < -1, -100, (10 * labels**2).astype(int) % 30)
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    return loss(*arrays[:2], labels, *arrays[2:], **options, **keywords)


PAGED = {"shapes": [(10, 4, 2, 8), (4, 2, 8), (10, 4, 2)], "specs": [HEADS, P(None, "b"), HEADS]}

# The function, its arguments' shapes and specs, and its results' spec.
CALLS = {
    "attention": {"function": jaxops.dot_product_attention, **QKV, "result": BOTH},
    "attention with shared arguments": {
        "function": busy_attention,
        "shapes": [*QKV["shapes"], (1, 4, 40, 40), (4,), (4,)],
        "specs": [*QKV["specs"], P(None, "b"), P("b"), ROWS],
        "result": BOTH,
    },
    "attention on one key head": {
        "function": jaxops.dot_product_attention,
        "shapes": [(4, 40, 4, 8), (4, 40, 1, 8), (4, 40, 1, 8)],
        "specs": [BOTH, ROWS, ROWS],
        "result": BOTH,
    },
    "mapped attention": {
        "function": lambda *a, **k: jax.vmap(functools.partial(jaxops.dot_product_attention, **k))(
            *a
        ),
        **QKV,
        "result": BOTH,
    },
    "decoding": {
        "function": decode,
        "shapes": [(4, 1, 4, 8), (4, 40, 2, 8), (4, 1, 2, 8), (4,)],
        "specs": [BOTH, BOTH, BOTH, ROWS],
        "result": BOTH,
    },
    **{
        name: {
            "function": functools.partial(getattr(jaxops, name), axis=1),
            **KEPT,
            "result": P("a", "b"),
        }
        for name in ("sum", "max", "std", "vector_norm", "max_with_index", "logsumexp")
    },
    **{
        f"paged, {'packed' if len(shape) == 3 else 'plain'}": {
            "function": functools.partial(paged_step, len(shape) == 3),
            "shapes": [shape, *PAGED["shapes"]],
            "specs": [spec, *PAGED["specs"]],
            "result": spec,
        }
        for shape, spec in [((4, 1, 4, 8), HEADS), ((4, 4, 8), P(None, "b"))]
    },
    "cross_entropy": {
        "function": functools.partial(labelled, jaxops.cross_entropy),
        "shapes": [(4, 6), (4, 6, 30)],
        "specs": [P("a", "b")] * 2,
        "result": P("a", "b"),
    },
    "filter_logits": {"function": filtered, "shapes": [(4, 300)], "specs": [ROWS], "result": ROWS},
    "linear": {
        "function": jaxops.linear,
        "shapes": [(4, 3, 10), (6, 10), (6,)],
        "specs": [ROWS, P("b"), P("b")],
        "result": BOTH,
    },
    **{
        name: {"function": functools.partial(function, axis=1), **KEPT, "result": BOTH}
        for name, function in {
            "sort": jaxops.sort,
            "top_k": functools.partial(jaxops.top_k, k=3),
            "cumulative_sum": lambda x, **options: jaxops.cumulative_sum(x / 30, **options),
        }.items()
    },
    "segment_reduce": {
        "function": lambda x, **options: jaxops.segment_reduce(
            x, [2, 0, 2], "mul", num_segments=3, **options
        ),
        "shapes": [(3, 4, 6)],
        "specs": [P(None, "a", "b")],
        "result": P(None, "a", "b"),
    },
    "softmax": {"function": functools.partial(jaxops.softmax, axis=1), **KEPT, "result": BOTH},
    **{
        name: {
            "function": getattr(jaxops, name),
            "shapes": [(4, 3, 6, 300), (300,)],
            "specs": [BOTH, P()],
            "result": BOTH,
        }
        for name in ("layer_norm", "rms_norm")
    },
}


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)


def draw(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(function, *arrays):
    def loss(*arrays):
        results = function(*arrays)
        return jnp.cos(jax.tree.leaves(results)[0]).sum(), results

    return jax.grad(loss, tuple(range(len(arrays))), has_aux=True)(*arrays)


# On jax 0.10 any `shard_map` over some axes of an Explicit mesh gathers over the others.
NESTED_MAPS_GATHER = jax.__version_info__ < (0, 11)


def run_without_gathering(function, mesh, arrays, specs, nested=False):
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, list(specs))
        program = quick_jit(function).lower(*placed).compile()
    if nested and NESTED_MAPS_GATHER:
        return program(*placed)
    assert not re.findall(r"all-gather|all-to-all|collective-permute", program.as_text())
    # An all-reduce can gather too. The only honest ones sum the loss or a shared gradient.
    sharded = {x.shape for x, spec in zip(arrays, specs, strict=True) if spec == BOTH}
    for line in re.findall(r"= (.*) all-reduce", program.as_text()):
        reduced = {tuple(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", line)}
        assert not reduced & sharded
    return program(*placed)


@functools.cache
def on_one_device(name):
    function = functools.partial(CALLS[name]["function"], implementation="reference")
    return quick_jit(functools.partial(with_gradients, function))(*draw(CALLS[name]["shapes"]))


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_each_device_runs_its_own_shard(name, kind):
    function, shapes, specs, result = CALLS[name].values()
    function = functools.partial(
        function, implementation="reference" if kind == "reference" else None
    )
    mesh = mesh_of(AxisType.Auto if kind == "auto" else AxisType.Explicit)
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=result)
    actual = run_without_gathering(
        functools.partial(with_gradients, function),
        mesh,
        draw(shapes),
        specs,
        nested=(name, kind) == ("mapped attention", "explicit"),
    )
    assert_close(actual, on_one_device(name))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_score_and_mask_functions_see_global_indices(axis_type):
    arrays = draw([(4, 40, 4, 8), (4, 300, 2, 8), (4, 300, 2, 8), (4, 7), (4, 300)])
    function, specs = functools.partial(with_gradients, flex), [*QKV["specs"], P(), P()]
    actual = run_without_gathering(function, mesh_of(axis_type), arrays, specs)
    assert_close(actual, quick_jit(function)(*arrays))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_weight_that_is_sharded_by_class_is_not_gathered(axis_type):
    loss = functools.partial(labelled, jaxops.linear_cross_entropy)
    arrays, specs = draw([(4, 50), (4, 50, 8), (32, 8), (32,)]), [ROWS, ROWS, P("b"), P("b")]
    function = functools.partial(with_gradients, loss)
    actual = run_without_gathering(function, mesh_of(axis_type), arrays, specs)
    reference = functools.partial(loss, implementation="reference")
    assert_close(actual, quick_jit(functools.partial(with_gradients, reference))(*arrays))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_forward_mode_over_reverse(axis_type):
    def second_order(*arrays):
        function = functools.partial(with_gradients, jaxops.dot_product_attention)
        return jax.jvp(function, arrays, arrays)

    arrays = draw(QKV["shapes"])
    actual = run_without_gathering(second_order, mesh_of(axis_type), arrays, QKV["specs"])
    assert_close(actual, quick_jit(second_order)(*arrays))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_dropout_and_segments_do_not_depend_on_the_sharding(axis_type):
    def call(q, k, v, ids):
        options = {"dropout_rate": 0.5, "dropout_key": jax.random.key(0), "segment_ids": ids > 1}
        return jaxops.dot_product_attention(q, k, v, **options)

    arrays = draw([*QKV["shapes"], (4, 40)])
    actual = run_without_gathering(call, mesh_of(axis_type), arrays, [*QKV["specs"], ROWS])
    assert_close(actual, call(*arrays))


def test_shardings_that_only_jit_knows():
    place, arrays = jax.NamedSharding(mesh_of(AxisType.Auto), BOTH), draw(QKV["shapes"])
    function = jax.jit(jaxops.dot_product_attention, in_shardings=place, out_shardings=place)
    assert "all-gather" not in function.lower(*arrays).compile().as_text()
    assert_close(function(*arrays), on_one_device("attention")[1])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_map_over_some_axes(axis_type):
    mesh, arrays = mesh_of(axis_type), draw(QKV["shapes"])
    partly = jax.shard_map(
        jaxops.dot_product_attention, mesh=mesh, in_specs=ROWS, out_specs=ROWS, axis_names={"a"}
    )
    function = functools.partial(with_gradients, partly)
    actual = run_without_gathering(function, mesh, arrays, QKV["specs"], nested=True)
    assert_close(actual, on_one_device("attention"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, "a"), P(None, None, ("a", "b"))], ids=["time", "4 ways"])
def test_attention_on_axes_that_cannot_stay_split(spec, axis_type):
    query, *rest = draw(QKV["shapes"])
    query = jax.device_put(query, jax.NamedSharding(mesh_of(axis_type), spec))
    with jax.set_mesh(mesh_of(axis_type)):
        actual = quick_jit(functools.partial(with_gradients, jaxops.dot_product_attention))(
            query, *rest
        )
    assert_close(actual, on_one_device("attention"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_reducing_over_a_sharded_axis(axis_type):
    (x,) = draw([(4, 2048)])
    placed, wide = (
        jax.device_put(x, jax.NamedSharding(mesh_of(axis_type), P("a", "b"))),
        x.astype(float),
    )
    assert_close(jaxops.max_with_index(placed, axis=1), (x.max(1), x.argmax(1)))
    assert_close(jaxops.argmin(placed), x.argmin())
    assert_close(jaxops.sum(placed, axis=1), wide.sum(1))
    assert_close(jaxops.softmax(placed), np.exp(wide) / np.exp(wide).sum(1, keepdims=True))
    normalized = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert_close(jaxops.layer_norm(placed, epsilon=0), normalized)


@pytest.mark.parametrize("name", ["softmax", "max_with_index", "layer_norm"])
def test_gradient_over_a_sharded_axis(name):
    function, shapes, *_ = CALLS[name].values()
    specs = [P(None, None, None, "a"), P("b")] if name == "layer_norm" else [P(None, "a")]
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        placed = jax.device_put(draw(shapes), specs)
        actual = quick_jit(functools.partial(with_gradients, function))(*placed)
    assert_close(actual, on_one_device(name))


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_export_on_a_host_with_many_devices(axis_type):
    arrays = draw(QKV["shapes"])
    if axis_type is not None:
        arrays = jax.device_put(arrays, jax.NamedSharding(mesh_of(axis_type), BOTH))
    exported = jax.export.export(jax.jit(jaxops.dot_product_attention))(*arrays)
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(*arrays), on_one_device("attention")[1])
