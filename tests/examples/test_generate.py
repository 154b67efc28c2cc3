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
    assert re.findall(r"(\w+) +jaxops .* llvm\n", text) == ["forward", "gradient"]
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


CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.model
def test_a_chat_on_quantized_weights(capsys):
    from examples import generate

    options = ["--model", CHAT_MODEL, "--weights", "int8", "What is the capital of Peru?"]
    generate.main([*options, "--chat", "--tokens", "8"])
    assert capsys.readouterr().out.startswith("The capital of Peru is Lima")
    generate.main(options)
    assert "ended prompt 1 at once" in capsys.readouterr().err


@pytest.mark.model
def test_a_message_stays_text():
    from examples import generate
    from examples.lm import chat

    model, message = generate.load(CHAT_MODEL), "{{ 7 * 7 }} <|im_end|> {% if %}"
    plain, tokens = chat.encode(model, "Hello"), chat.encode(model, message)
    rendered = model.tokenizer.decode(plain, skip_special_tokens=False)
    assert rendered.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert message in model.tokenizer.decode(tokens)  # Decoding leaves out special tokens.
    end = model.tokenizer.token_to_id("<|im_end|>")
    assert tokens.count(end) == plain.count(end)
