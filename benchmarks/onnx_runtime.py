"""ONNX Runtime's own op for each case. A function takes the case's inputs, and returns the call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

Call = Callable[[], Any]
_OPSETS = {"": 21, "com.microsoft": 1}


def _one_node(
    op: str, inputs: Sequence[Any], weights: Sequence[Any] = (), domain: str = "", **attributes: Any
) -> Call:
    """The weights are constants, which it may pack beforehand. An input of None is absent."""
    fed: Mapping[str, Any] = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    constants = [numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights)]
    names = [f"x{i}" * (x is not None) for i, x in enumerate(inputs)] + [w.name for w in constants]

    def typed(name: str, x: Any, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], domain=domain, **attributes)],
        op,
        [typed(name, x, x.shape) for name, x in fed.items()],
        [typed("y", inputs[0], None)],
        constants,
    )
    opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = session_of(model.SerializeToString())
    return lambda: session.run(None, fed)[0]


def session_of(model: str | bytes) -> Any:
    """Loads a file or a serialized model, with a thread for each core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = getattr(os, "process_cpu_count", os.cpu_count)()
    # Its idle threads would else spin on, in the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def attention(query: Any, key: Any, value: Any, lengths: Any = None, *, causal: bool) -> Call:
    """It has no groups, so it gets a copy of the keys and values for each head, made beforehand."""
    heads = query.shape[2]
    arrays = [
        x.repeat(heads // x.shape[2], 2).reshape(*x.shape[:2], -1) for x in (query, key, value)
    ]
    call = _one_node(
        "MultiHeadAttention",
        [*arrays, None, lengths],
        domain="com.microsoft",
        num_heads=heads,
        unidirectional=int(causal),
    )
    return lambda: call().reshape(query.shape)


def softmax(x: Any) -> Call:
    return _one_node("Softmax", [x])


def layer_norm(x: Any, scale: Any, bias: Any) -> Call:
    return _one_node("LayerNormalization", [x], [scale, bias])


def lstm(x: Any, weight_x: Any, weight_h: Any, bias: Any) -> Call:
    """It gets its inputs with time first, as it needs them."""

    def reordered(w: Any) -> Any:  # Its gates are input, output, forget and candidate.
        return np.concatenate([np.split(w.T, 4)[i] for i in (1, 3, 2, 0)])[None]

    weights = [
        *map(reordered, (weight_x, weight_h)),
        np.pad(reordered(bias), [(0, 0), (0, len(bias))]),
    ]
    call = _one_node("LSTM", [x.swapaxes(0, 1).copy()], weights, hidden_size=len(weight_h))
    return lambda: call()[:, 0].swapaxes(0, 1)
