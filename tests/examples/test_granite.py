"""The examples on a tiny random mixture of experts, in Granite's architecture."""

import numpy as np
import pytest

import jaxops
from tests.examples.test_checkpoints import LLAMA, save_tokenizer

pytestmark = [pytest.mark.model, pytest.mark.torch]

GRANITE = LLAMA | {
    "model_type": "granitemoe",
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
}
PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the folder, and a function that gives transformers' logits."""
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    torch.manual_seed(0)
    folder, config = (
        tmp_path_factory.mktemp("granite"),
        transformers.AutoConfig.for_model(**GRANITE),
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    theirs.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder), lambda tokens: theirs(torch.tensor([tokens])).logits[0].detach().numpy()


def three_steps(model):
    from examples import generate

    tokens, logits = zip(*generate.generate(model, [PROMPT], 3), strict=True)
    return [int(t[0]) for t in tokens], np.concatenate(logits)


def test_logits_equal_those_of_transformers(saved):
    from examples.lm import checkpoints

    tokens, logits = three_steps(checkpoints.load(saved[0]))
    np.testing.assert_allclose(logits, saved[1](PROMPT + tokens[:-1])[-3:], atol=2e-4)


def test_experts_are_quantized_and_the_router_is_not(saved):
    from examples.lm import checkpoints

    model = checkpoints.load(saved[0], "int4")
    assert [model.layers[0][f"{name}.weight"].bits for name in ("up", "down")] == [4, 4]
    assert model.layers[0]["router.weight"].dtype == np.float32
    weights, *layers = (
        {
            key: x.dequantize() if isinstance(x, jaxops.QuantizedWeight) else x
            for key, x in w.items()
        }
        for w in (model.weights, *model.layers)
    )
    expected = three_steps(model._replace(weights=weights, layers=layers))[1]
    np.testing.assert_allclose(three_steps(model)[1], expected, atol=2e-3)
