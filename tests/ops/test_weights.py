"""What all the weight classes share: no weight is dropped, and no absurd size is drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import GRUWeights, LSTMWeights, MultiHeadAttnWeights, RNNWeights

INITS = {
    LSTMWeights: {"input_size": 2, "hidden_size": 2},
    GRUWeights: {"input_size": 2, "hidden_size": 2},
    RNNWeights: {"cell": "gru", "input_size": 2, "hidden_size": 2, "num_layers": 2},
    MultiHeadAttnWeights: dict.fromkeys(
        ["embed_dim", "num_heads", "head_dim", "key_dim", "value_dim", "out_dim"], 2
    ),
}


@pytest.mark.parametrize("size", [2 * 10**9, 2**70])
@pytest.mark.parametrize(
    ("cls", "name"), [(cls, name) for cls in INITS for name in INITS[cls] if name != "cell"]
)
def test_an_absurd_size_is_named(cls, name, size):
    with pytest.raises(ValueError, match=rf"{name}(=| must be at most \d+, got ){size}"):
        jax.eval_shape(lambda: cls.init(jax.random.key(0), **INITS[cls] | {name: size}))


def test_the_widest_layers_in_use_are_drawn():
    weights = jax.eval_shape(lambda: MultiHeadAttnWeights.init(jax.random.key(0), 20480, 160))
    assert weights.q_weights.shape == (160, 128, 20480)


def cell(gates, end=""):
    shapes = {"weight_ih": (gates, 1), "weight_hh": (gates, 1), "bias_ih": gates, "bias_hh": gates}
    return {name + end: np.ones(shape, "f") for name, shape in shapes.items()}


ATTENTION = {"in_proj_weight": (3, 1), "in_proj_bias": 3, "out_proj.weight": (1, 1)}
LOADERS = {
    "lstm": (lambda state: LSTMWeights.from_torch(**state), cell(4)),
    "gru": (lambda state: GRUWeights.from_torch(**state), cell(3)),
    "rnn": (RNNWeights.from_torch, cell(3, "_l0") | cell(3, "_l1")),
    "attention": (
        lambda state: MultiHeadAttnWeights.from_torch(state, 1),
        {name: np.ones(shape, "f") for name, shape in (ATTENTION | {"out_proj.bias": 1}).items()},
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_misspelt_or_unused_key_raises_with_a_remedy(kind):
    load, state = LOADERS[kind]
    load(state)
    with pytest.raises((TypeError, ValueError), match=r"q_proj_weight.*; (correct|pass)"):
        load(state | {"q_proj_weight": np.ones((1, 1))})
    for wrong in state:
        with pytest.raises((TypeError, ValueError), match=rf"{wrong}.*(spelling|[Pp]ass )"):
            load({name + "s" * (name == wrong): x for name, x in state.items()})


@pytest.mark.parametrize(
    ("dtype", "stored"), [("bfloat16", "float32"), ("float8_e5m2", "float32"), ("float16",) * 2]
)
def test_to_torch_gives_numpys_own_types(dtype, stored):
    state = {name: (0.3 * x).astype(jnp.dtype(dtype)) for name, x in cell(3, "_l0").items()}
    for name, x in RNNWeights.from_torch(state).to_torch().items():
        np.testing.assert_array_equal(x, state[name].astype(stored), strict=True)


@pytest.mark.torch
def test_bfloat16_weights_return_to_pytorch_unchanged():
    torch = pytest.importorskip("torch")
    module, other = (torch.nn.LSTM(3, 5, dtype=torch.bfloat16) for _ in range(2))
    state = RNNWeights.from_torch(module.state_dict()).to_torch()
    other.load_state_dict({name: torch.from_numpy(x) for name, x in state.items()})
    torch.testing.assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)
