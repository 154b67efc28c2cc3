"""What is tuned for a CPU does not shape a GPU's program."""

import re

import jax
import jax.numpy as jnp

import jaxops

SHAPES = [(32, 256, 256), (256, 1024), (256, 1024), (1024,)]


def ours(x, *weights):
    return jaxops.lstm(x, jaxops.LSTMWeights(*weights)).hidden


def plain_scan(x, weight_x, weight_h, bias):
    def step(state, x):
        zc, zi, zf, zo = jnp.split(x @ weight_x + state[0] @ weight_h + bias, 4, 1)
        c = jnp.tanh(zc) * jax.nn.sigmoid(zi) + state[1] * jax.nn.sigmoid(zf)
        h = jnp.tanh(c) * jax.nn.sigmoid(zo)
        return (h, c), h

    return jax.lax.scan(step, (jnp.zeros((32, 256)),) * 2, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def launches_in_a_step(hlo):
    (body,) = re.findall(r"while\(.*body=(%[\w.]+)", hlo)
    (text,) = re.findall(rf"^{re.escape(body)} .*?^}}", hlo, re.DOTALL | re.MULTILINE)
    return len(re.findall(r" (?:fusion|custom-call|copy)\(", text))


def test_an_lstm_step_launches_no_more_than_a_plain_scan(compile_for):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in SHAPES]
    mine, plain = (
        launches_in_a_step(compile_for("H100", f, *arguments).hlo) for f in (ours, plain_scan)
    )
    assert 0 < mine <= plain
