"""The manual's recipes give the results and gradients of transformers' layers."""

import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.backends import on
from tests.support import assert_close, quick_jit

pytestmark = [pytest.mark.torch, on("llvm", "xla")]


@pytest.fixture
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def recipe(page, name):
    """Runs the page's first example, which defines its recipes."""
    text, namespace = (Path(__file__).parents[2] / "docs" / page).read_text(), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    return namespace[name]


def compare(torch, ours, theirs, arrays):
    """Both return a tuple. The gradients are those of the sum of its sines."""
    arrays = [x.astype(np.float32) for x in arrays]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = theirs(*tensors)
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), tensors)

    def loss(arrays):
        results = ours(*arrays)
        return sum(jax.numpy.sin(y).sum() for y in results), results

    actual = quick_jit(jax.grad(loss, has_aux=True))(arrays)
    assert_close(actual, [y.detach().numpy() for y in (*gradients, *results)])


@pytest.mark.parametrize(
    ("model", "function", "key_heads", "decay"),
    [
        ("qwen3_next", "torch_recurrent_gated_delta_rule", 2, (2, 70, 4)),
        ("kimi_linear", "recurrent_kimi_delta_attention", 4, (2, 70, 4, 8)),
    ],
)
def test_the_gated_delta_rule(model, function, key_heads, decay, torch, rng):
    def theirs(*arrays):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return getattr(modeling(model), function)(*arrays[:5], initial_state=arrays[5], **options)

    arrays = [*rng.normal(size=(2, 2, 70, key_heads, 8)), rng.normal(size=(2, 70, 4, 12))]
    arrays += [-rng.exponential(0.2, decay), rng.random((2, 70, 4)), rng.normal(size=(2, 4, 8, 12))]
    compare(torch, recipe("linear-attention.md", "gated_delta_rule"), theirs, arrays)


def test_mamba2(torch, rng):
    def theirs(x, dt, a, b, c, d, state):
        y, state = modeling("mamba2").mamba2_chunk_scan(
            x, dt, a, b, c, chunk_size=16, D=d, initial_states=state.mT, return_final_states=True
        )
        return y, state.mT

    arrays = [rng.normal(size=(2, 70, 4, 12)), rng.exponential(0.1, (2, 70, 4)), -rng.random(4) * 4]
    arrays += [*rng.normal(size=(2, 2, 70, 2, 8)), rng.normal(size=4)]
    arrays += [rng.normal(size=(2, 4, 8, 12))]
    compare(torch, recipe("linear-attention.md", "mamba2"), theirs, arrays)


def test_mixtral(torch, rng):
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_local_experts": 6}
    config = modeling("mixtral").MixtralConfig(**sizes, experts_implementation="eager")
    block, names = modeling("mixtral").MixtralSparseMoeBlock(config), ("gate_up_proj", "down_proj")

    def theirs(x, router, *weights):
        named = {f"experts.{name}": weight for name, weight in zip(names, weights, strict=True)}
        return (torch.func.functional_call(block, named | {"gate.weight": router}, x),)

    ours, shapes = (
        recipe("experts.md", "expert_block"),
        [(2, 30, 24), (6, 24), (6, 40, 24), (6, 24, 20)],
    )
    compare(torch, lambda *xs: (ours(*xs),), theirs, [rng.normal(size=s) / 2 for s in shapes])
