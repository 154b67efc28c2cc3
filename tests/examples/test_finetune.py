"""The fine-tuning example, and T5's attention from its checkpoint."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.examples.test_checkpoints import GPT2, save_llama, save_tokenizer
from tests.support import assert_close
from tests.test_docs import PAGES

pytestmark = pytest.mark.model
TEXT = "a b c d e f a b\n\nf e d\nc b\n\n\n  \nc c a\n"


def save_gpt2(folder):
    from safetensors.numpy import save_file

    layer = {"ln_1": (16,), "ln_2": (16,), "attn.c_attn": (16, 48), "attn.c_proj": (16, 16)}
    layer |= {"mlp.c_fc": (16, 20), "mlp.c_proj": (20, 16)}
    shapes = {f"h.{i}.{name}": shape for i in range(3) for name, shape in layer.items()}
    shapes["ln_f"] = (16,)
    shapes = {
        f"{k}.{part}": s[-n:] for k, s in shapes.items() for part, n in [("weight", 2), ("bias", 1)]
    }
    shapes |= {"wte.weight": (8, 16), "wpe.weight": (64, 16)}
    rng = np.random.default_rng(0)
    arrays = {f"transformer.{k}": rng.normal(size=s).astype("f") / 2 for k, s in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    settings = GPT2 | {"scale_attn_by_inverse_layer_idx": True}
    (folder / "config.json").write_text(json.dumps(settings))
    save_tokenizer(folder)
    return str(folder)


either = pytest.mark.parametrize("save", [save_llama, save_gpt2])


def finetune(folder, data, *options):
    from examples import finetune

    (folder / "text").write_bytes(data)
    settings = ["--length", "6", "--batch", "2", "--steps", "8", "--learning-rate", "0.01"]
    finetune.main([str(folder / "text"), "--model", str(folder), *settings, *options])


def test_packing():
    from examples.lm.training import pack

    batch = pack([[1, 2, 3], [9], [4, 5, 6, 7, 8]], 4)
    assert batch.tokens.tolist() == [[1, 2, 4, 5], [6, 7, 0, 0]]
    assert batch.labels.tolist() == [[2, 3, 5, 6], [7, 8, -100, -100]]
    assert batch.positions.tolist() == [[0, 1, 0, 1], [0, 1, 0, 1]]
    assert batch.segment_ids.tolist() == [[0, 0, 1, 1], [1, 1, 2, 2]]


@either
def test_packed_documents_have_the_loss_that_each_has_alone(save, tmp_path):
    from examples import generate
    from examples.lm import training

    model, documents = generate.load(save(tmp_path)), [[3, 1, 4], [1, 5, 2, 6]]
    prefixes = [(ids[:n], ids[n]) for ids in documents for n in range(1, len(ids))]
    _, logits = next(generate.generate(model, [prefix for prefix, _ in prefixes], 1))
    expected = -jax.nn.log_softmax(logits)[np.arange(5), np.array([label for _, label in prefixes])]
    parameters, batch = training.parameters_of(model), training.pack(documents, 8)
    assert_close(training.mean_loss(model.network, parameters, batch), expected.mean())


@either
def test_the_loss_falls_as_in_stock_jax_and_the_result_loads(save, tmp_path, capsys):
    from safetensors.numpy import load_file

    save(tmp_path)
    finetune(tmp_path, TEXT.encode(), "--output", str(tmp_path / "tuned"))
    printed = capsys.readouterr().out
    pairs = np.float64(re.findall(r"loss (\S+) in .* stock JAX (\S+)", printed))
    assert pairs.shape == (3, 2)
    np.testing.assert_allclose(*pairs.T, rtol=1e-4, atol=1e-4)
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.", printed).groups())
    assert last < 0.8 * first
    assert printed.count("MiB at the peak") == 2

    old, new = (load_file(f / "model.safetensors") for f in (tmp_path, tmp_path / "tuned"))
    assert jax.tree.map(np.shape, old) == jax.tree.map(np.shape, new)
    finetune(tmp_path / "tuned", TEXT.encode(), "--steps", "1", "--compare", "0")
    again = re.search(r"from (\S+)", capsys.readouterr().out)[1]
    assert float(again) == pytest.approx(last, abs=1e-4)


def test_a_file_as_windows_saves_it(tmp_path):
    from examples.finetune import read_documents

    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_documents([tmp_path / "text"]) == ["a b c d e f a b", "f e d\nc b", "c c a"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEXT.encode("utf-16"), [], "is not UTF-8"),
        (b" \n", [], "no text to train on"),
        (b"a b", ["--length", "65"], "takes at most 64"),
        (b"a b", ["--steps", "0"], "must be positive"),
        (b"a b", ["--output", "."], "is not empty"),
    ],
)
def test_what_cannot_be_trained_is_named(data, options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(save_llama(tmp_path))
    with pytest.raises(SystemExit):
        finetune(tmp_path, data, *options)
    assert message in capsys.readouterr().err


def test_a_step_of_smollm2_on_8192_tokens_has_under_1400_mib_of_temporaries():
    from examples.lm import checkpoints, training

    model = checkpoints.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    optimizer, parameters = training.make_optimizer(1e-4), training.parameters_of(model)
    state = jax.eval_shape(lambda p: (p, optimizer.init(p)), parameters)
    batch = training.Batch(*[jax.ShapeDtypeStruct((4, 2048), jnp.int32)] * 4)
    program = training.step.lower(model.network, optimizer, state, batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1400 * 2**20


@pytest.mark.torch
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_the_manuals_recipe_is_t5s_attention_layer(stack, rng):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    model = transformers.T5Model.from_pretrained("google-t5/t5-small")
    layer = getattr(model, stack).block[0].layer[0].SelfAttention
    x = rng.normal(size=(2, 300, 512)).astype("f") / 8
    causal = stack == "decoder"
    mask = torch.full((1, 1, 300, 300), -torch.inf).triu(1) if causal else None
    expected = layer(torch.tensor(x), mask=mask)[0]
    expected.square().sum().backward()

    manual = {}
    exec("".join(PAGES["training.md"]), manual)
    w = {name: y.detach().numpy() for name, y in layer.state_dict().items()}

    def attend(table):
        q, k, v = ((x @ w[f"{name}.weight"].T).reshape(2, 300, 8, 64) for name in "qkv")
        y = manual["t5_attention"](q, k, v, table, causal).reshape(x.shape) @ w["o.weight"].T
        return jnp.square(y).sum(), y

    gradient, actual = jax.grad(attend, has_aux=True)(
        jnp.asarray(w["relative_attention_bias.weight"])
    )
    assert_close(actual, expected.detach().numpy())
    assert_close(gradient, layer.relative_attention_bias.weight.grad.numpy())
