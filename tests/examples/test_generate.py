"""The demo, and the language models against tokens and logits from the transformers library."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from examples import demo

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "data/golden/reference_models.json").read_text()
)


def test_demo(capsys):
    demo.main(["--tokens", "160"])
    text = capsys.readouterr().out
    assert re.search(r"dot_product_attention +xla", text)
    errors = re.findall(r"jaxops +(\S+e-\d+)", text)
    assert len(errors) == 2
    assert all(float(error) < 1e-5 for error in errors)
    assert "jaxops 15," in text


@pytest.mark.model
@pytest.mark.parametrize("name", REFERENCE["models"])
def test_greedy_tokens_in_a_left_padded_batch(name):
    from examples import generate

    (expected,) = REFERENCE["models"][name]["prompts"]
    model = generate.load(name)
    prompt = model.tokenizer.encode(expected["prompt"], add_special_tokens=False).ids
    assert prompt == expected["token_ids"]

    tokens, logits = zip(
        *generate.generate(model, [prompt * 2, prompt, prompt[:1]], 20), strict=True
    )
    assert np.array(tokens)[:, 1].tolist() == expected["greedy_ids"]
    top = np.asarray(logits[0][1])[expected["top20_ids"]]
    np.testing.assert_allclose(top, expected["top20_logits"], rtol=2e-5)


@pytest.mark.model
def test_command_line_with_a_folder(capsys):
    from huggingface_hub import hf_hub_download

    from examples import generate

    name = "distilbert/distilgpt2"
    (expected,) = REFERENCE["models"][name]["prompts"]
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = Path(hf_hub_download(name, file)).parent
    generate.main(["--model", str(folder), "--tokens", "20", expected["prompt"], "Hello"])
    assert capsys.readouterr().out.startswith(
        f"{expected['prompt']}{expected['greedy_text']}\n\nHello"
    )
