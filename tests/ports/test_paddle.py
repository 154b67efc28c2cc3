import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

from jaxops.enums import KernelType
from jaxops.ports import paddle
from tests.golden import activations, assert_matches, golden_cases, widened
from tests.support import assert_close, check_transformation

VECTOR_OPERANDS = {
    **dict.fromkeys(["vmul", "vadd", "vaddrelu", "vsub"], "xy"),
    **dict.fromkeys(["vscal", "vaddbias"], "ax"),
    **dict.fromkeys(["vrelu", "videntity", "vexp", "vsigmoid", "vtanh"], "x"),
}


@golden_cases("paddle_kernel_vector")
def test_golden_vector_kernels(case, x64):
    for name, operands in VECTOR_OPERANDS.items():
        out = getattr(paddle, name)(*(case[operand] for operand in operands))
        assert out.dtype == case[name].dtype
        assert_matches(out, case[name])


@golden_cases("paddle_kernel_lstm")
def test_golden_lstm_kernels(case, x64):
    options = {"peephole": case.get("peephole"), **activations(case)}
    for name, (c, h) in {
        "lstmctht": paddle.lstmctht(case["gates"], case["c_prev"], **options),
        "lstmc1h1": paddle.lstmc1h1(case["gates"], **options),
    }.items():
        assert_matches(c, case[f"{name}_c"])
        assert_matches(h, case[f"{name}_h"])


@golden_cases("paddle_kernel_gru")
def test_golden_gru_kernels(case, x64):
    gates, h = case["gates"], case["h_prev"]
    assert_matches(paddle.gruh1(gates, **activations(case)), case["gruh1"])
    assert_matches(paddle.gruhtpart1(gates, h, act_gate=case["act_gate"]), case["gruhtpart1"])
    assert_matches(paddle.gruhtpart2(gates, h, **activations(case)), case["gruhtpart2"])


@golden_cases("paddle_kernel_crfdecoding")
def test_golden_crfdecoding(case, x64):
    alpha, track = paddle.crfdecoding(case["emission"], case["transition"])
    assert_matches(alpha, case["alpha"])
    assert_matches(track, case["track"])


@golden_cases("paddle_kernel_layernorm")
def test_golden_layernorm_kernel(case, x64):
    result = paddle.layernorm(
        case["x"], case.get("scale"), case.get("bias"), epsilon=case["epsilon"]
    )
    for name, actual in result._asdict().items():
        assert_matches(actual, case[name])


@golden_cases("paddle_layer_norm")
def test_golden_layer_norm_operator(case, x64):
    def run(a):
        rows = a["x"].reshape(len(case["mean"]), -1)
        result = paddle.layernorm(rows, a.get("scale"), a.get("bias"), epsilon=case["epsilon"])
        return result.out.reshape(a["x"].shape), result[1:]

    arrays = widened({name: case[name] for name in ("x", "scale", "bias") if name in case})
    out, pull, statistics = jax.vjp(run, arrays, has_aux=True)
    narrow = jax.tree.leaves(run(jax.tree.map(np.float32, arrays)))
    for name, a, b in zip(("out", "mean", "variance"), (out, *statistics), narrow, strict=True):
        assert_matches(a, case[name])
        assert_matches(b, case[f"{name}_f32"], 1e-3 if case["name"] == "offset" else None)
    for name, gradient in pull(widened(case["d_out"]))[0].items():
        assert_matches(gradient, case[f"d_{name}"])


def every_kernel(gates, x, y):
    """Takes gates [2, 3, 12], x [2, 3, 3] and y [5, 3]."""
    operands = {"a": y[0, 0], "x": x, "y": y[1]}
    peephole, gru = y[2:].ravel(), gates[..., :9]
    return [
        [getattr(paddle, name)(*map(operands.get, use)) for name, use in VECTOR_OPERANDS.items()],
        paddle.lstmctht(gates, x, peephole=peephole),
        paddle.lstmc1h1(gates, peephole=peephole),
        [paddle.gruh1(gru), paddle.gruhtpart1(gru, x), paddle.gruhtpart2(gru, x)],
        paddle.crfdecoding(x, y).alpha,
        paddle.layernorm(x, y[0], y[1]),
    ]


def every_formula(gates, x, y):
    a, v, relu = y[0, 0], y[1], jax.nn.relu
    z = jnp.split(gates, 4, -1)

    def lstm(c):
        c = jnp.tanh(z[0]) * sigmoid(z[1] + y[2] * c) + c * sigmoid(z[2] + y[3] * c)
        return c, jnp.tanh(c) * sigmoid(z[3] + y[4] * c)

    u, s, alpha = sigmoid(z[0]), jnp.tanh(z[2]), [y[0] + x[:, 0]]
    for t in (1, 2):
        alpha.append((alpha[-1][:, :, None] + y[2:]).max(1) + x[:, t])
    return [
        [x * v, x + v, relu(x + v), x - v, a * x, a + x, relu(x), x, jnp.exp(x), sigmoid(x)],
        [jnp.tanh(x), lstm(x), lstm(0), u * s, sigmoid(z[1]) * x, u * s + (1 - u) * x],
        [jnp.stack(alpha, 1), jax.nn.standardize(x) * y[0] + y[1], x.mean(-1), x.var(-1)],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vmap", "grad", "jvp"])
def test_transformations(rng, name):
    inputs = (rng.normal(size=s).astype(np.float32) for s in [(2, 3, 12), (2, 3, 3), (5, 3)])
    check_transformation(name, every_kernel, every_formula, *inputs)


def test_results_have_the_inputs_type():
    inputs = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(2, 3, 12), (2, 3, 3), (5, 3)])
    *results, mean, variance = jax.tree.leaves(jax.eval_shape(every_kernel, *inputs))
    assert {y.dtype.name for y in results} == {"bfloat16"}
    assert mean.dtype == variance.dtype == jnp.float32
    assert paddle.vscal(np.float32(2), np.ones(2, np.float16)).dtype == jnp.float16


def test_a_first_step_reads_no_forget_gate():
    assert_close(paddle.lstmc1h1([1.0, 0, np.nan, 0]), paddle.lstmctht([1.0, 0, 0, 0], [0.0]))


def test_activations_in_every_spelling():
    gates = np.array([2.0, 0, -3], np.float32)
    for identity in ("", "Identity", "videntity", KernelType.VIDENTITY, 8):
        assert paddle.gruh1(gates, act_gate=identity, act_cand=identity) == -6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: paddle.vadd(np.ones(2), np.ones(3)), ValueError, "x and y must broadcast"),
        (lambda: paddle.vmul(1, 2), TypeError, "floating-point"),
        (lambda: paddle.vscal(np.ones(3), 2.0), ValueError, "a must broadcast"),
        (lambda: paddle.lstmc1h1(np.ones(6)), ValueError, r"gates must have shape \[..., 4D\]"),
        (lambda: paddle.lstmctht(np.ones(8), np.ones(3)), ValueError, r"c_prev .* \[..., 2\]"),
        (lambda: paddle.lstmc1h1(np.ones(8), peephole=np.ones(2)), ValueError, "peephole must"),
        (lambda: paddle.gruh1(np.ones(3), act_cand="exp"), ValueError, "act_cand must be one of"),
        (lambda: paddle.crfdecoding(np.ones((4, 3)), np.ones((3, 3))), ValueError, r"\(5, 3\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
