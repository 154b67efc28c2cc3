"""`rnn` against PyTorch's documented formulas, and against its modules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

from jaxops import RNNWeights, rnn
from tests.support import assert_close, check_transformation

LENGTHS = np.array([19, 0, 7])


def draw(rng, cell, projected=False, steps=40):
    """Returns x, the state dictionary of two layers in both directions, and an initial state."""
    gates, width = 5 * (4 if cell == "lstm" else 3), 2 if projected else 5
    arrays = {}
    for end, inputs in [("l0", 3), ("l0_reverse", 3), ("l1", 2 * width), ("l1_reverse", 2 * width)]:
        shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, width)}
        shapes |= {"bias_ih": gates, "bias_hh": gates} | (
            {"weight_hr": (2, 5)} if projected else {}
        )
        arrays |= {f"{k}_{end}": rng.normal(size=s).astype("f") / 2 for k, s in shapes.items()}
    x, h, c = (rng.normal(size=s).astype("f") for s in [(3, steps, 3), (4, 3, width), (4, 3, 5)])
    return x, arrays, (h, c) if cell == "lstm" else h


def by_formula(x, arrays, state):
    def step(w, state, now):
        live, h = (now[1] < LENGTHS)[:, None], state[0]
        zx, zh = now[0] @ w("weight_ih").T + w("bias_ih"), h @ w("weight_hh").T + w("bias_hh")
        if len(state) == 2:
            i, f, g, o = jnp.split(zx + zh, 4, 1)
            c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
            h = sigmoid(o) * jnp.tanh(c)
            new = [h if w("weight_hr") is None else h @ w("weight_hr").T, c]
        else:
            (xr, xz, xn), (hr, hz, hn) = jnp.split(zx, 3, 1), jnp.split(zh, 3, 1)
            z = sigmoid(xz + hz)
            new = [(1 - z) * jnp.tanh(xn + sigmoid(xr + hr) * hn) + z * h]
        return jax.tree.map(functools.partial(jnp.where, live), new, state), live * new[0]

    x, last = x.swapaxes(0, 1), []
    for layer in range(2):
        outputs = []
        for end in (f"_l{layer}", f"_l{layer}_reverse"):
            own = functools.partial(step, lambda name, end=end: arrays.get(name + end))
            first = [s[len(last)] for s in jax.tree.leaves(state)]
            new, y = jax.lax.scan(own, first, (x, np.arange(len(x))), reverse="reverse" in end)
            outputs.append(y)
            last.append(new)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1), [jnp.stack(s) for s in zip(*last, strict=True)]


@pytest.mark.parametrize(
    ("cell", "projected", "name", "implementation"),
    [
        ("lstm", True, "grad", "xla"),
        ("gru", False, "jit", "xla"),
        ("lstm", True, "jit", "reference"),
        *(
            pytest.param(*case, "xla", marks=pytest.mark.slow)
            for case in [
                ("gru", False, "vmap_grad"),
                ("lstm", False, "vmap"),
                ("lstm", True, "jvp"),
            ]
        ),
    ],
)
def test_against_the_formulas(cell, projected, name, implementation, rng):
    def ours(x, arrays, state):
        x += np.where(np.arange(40) < LENGTHS[:, None], 0, np.nan)[..., None].astype("f")
        options = {"lengths": LENGTHS, "initial_state": state, "implementation": implementation}
        return rnn(x, RNNWeights.from_torch(arrays), **options)

    check_transformation(name, ours, by_formula, *draw(rng, cell, projected))


@pytest.mark.parametrize(("cell", "projected"), [("lstm", True), ("lstm", False), ("gru", False)])
def test_the_state_dictionary_comes_back_unchanged(cell, projected, rng):
    _, arrays, _ = draw(rng, cell, projected)
    weights = RNNWeights.from_torch(arrays)
    assert weights.cell == cell
    np.testing.assert_equal(weights.to_torch(), arrays)


def test_dropout_acts_between_layers_and_keeps_the_mean():
    ones = {"weight_ih": np.eye(3 * 64, 64, -128, "f") / 100, "weight_hh": np.zeros((192, 64), "f")}
    layers = [{f"{name}_l{i}": x for name, x in ones.items()} for i in range(2)]
    x, options = jnp.ones((99, 1, 64)), {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    one, two = RNNWeights.from_torch(layers[0]), RNNWeights.from_torch(layers[0] | layers[1])
    assert_close(rnn(x, one, **options), rnn(x, one))
    dropped, whole = rnn(x, two, **options), rnn(x, two)
    assert float((dropped.hidden == 0).mean()) == pytest.approx(0.25, abs=0.02)
    assert float(dropped.hidden.mean() / whole.hidden.mean()) == pytest.approx(1, rel=0.03)
    assert_close(dropped.state[0], whole.state[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {f"encoder.{k}": x for k, x in d.items()}, "no weight_hh_l0.*no prefix"),
        (lambda d: d | {"fc.weight": np.ones(2)}, "holds fc.weight"),
        (lambda d: {k: x for k, x in d.items() if k != "bias_hh_l1"}, "has no bias_hh_l1"),
        (lambda d: d | {"weight_ih_l1": np.ones((15, 5))}, "weight_ih_l1 must have shape"),
        (lambda d: d | {"weight_hh_l0": np.ones((5, 5))}, r"\[4D, D\] for an LSTM or"),
    ],
)
def test_what_cannot_be_loaded_is_named(change, message, rng):
    with pytest.raises(ValueError, match=message):
        RNNWeights.from_torch(change(draw(rng, "gru")[1]))


@pytest.mark.flax
def test_the_weights_serialize():
    from flax import serialization

    ours, other = (RNNWeights.init(jax.random.key(i), "gru", 2, 3, num_layers=2) for i in (0, 1))
    restored = serialization.from_bytes(other, serialization.to_bytes(ours))
    np.testing.assert_equal(restored.to_torch(), ours.to_torch())


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        ("LSTM", {"bias": False}),
        ("GRU", {"num_layers": 3, "bidirectional": True}),
    ],
)
def test_against_pytorch_both_ways_on_packed_sequences(kind, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(3, 5, batch_first=True, **options)
    x, lengths, packing = torch.randn(3, 40, 3), [7, 33, 1], torch.nn.utils.rnn

    def check(weights):
        hidden, state = module(packing.pack_padded_sequence(x, lengths, True, False))
        expected = packing.pad_packed_sequence(hidden, True, total_length=40)[0], state
        actual = rnn(x.numpy(), weights, lengths=lengths)
        assert_close(actual, jax.tree.map(lambda y: y.detach().numpy(), expected))

    weights = RNNWeights.from_torch(module.state_dict())
    check(weights)
    changed = jax.tree.map(jnp.sin, jax.tree.map(lambda w: 9 * w, weights))
    module.load_state_dict({k: torch.from_numpy(w) for k, w in changed.to_torch().items()})
    check(changed)
