"""The examples' loader on small checkpoints: each setting works, or is refused by name."""

import functools
import hashlib
import http.server
import json
import threading

import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.model

LLAMA = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 8,
    "n_embd": 16,
    "n_head": 2,
    "n_layer": 3,
    "n_positions": 64,
}


@pytest.fixture
def generate():
    from examples import generate

    return generate


def save_tokenizer(folder, template=None):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate("usabcdef")}, "u"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["s"])
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("s", 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))


def save_llama(folder, tensors=(), **settings):
    from safetensors.numpy import save_file

    shapes = {"model.embed_tokens": (8, 16), "model.norm": (16,)}
    layer = {f"self_attn.{x}_proj": (n, 16) for x, n in zip("qkvo", (16, 8, 8, 16), strict=True)}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    arrays = {
        f"{name}.weight": rng.normal(size=shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(arrays | dict(tensors), folder / "model.safetensors")
    # As Windows saves it.
    (folder / "config.json").write_text(json.dumps(LLAMA | settings), encoding="utf-8-sig")
    save_tokenizer(folder)
    return str(folder)


@pytest.mark.torch
@pytest.mark.parametrize(
    "settings",
    [
        GPT2 | {"tie_word_embeddings": False, "activation_function": "relu"},
        GPT2 | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"},
        GPT2 | {"scale_attn_weights": False, "n_inner": 20},
        LLAMA | {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": False},
        LLAMA
        | {
            "attention_bias": True,
            "head_dim": 8,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        },
    ],
)
def test_logits_equal_those_of_transformers(settings, tmp_path, generate):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings)
    ).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    theirs.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    prompt = [3, 1, 4, 1, 5]
    tokens, logits = zip(*generate.generate(generate.load(str(tmp_path)), [prompt], 3), strict=True)
    expected = theirs(torch.tensor([prompt + [int(t[0]) for t in tokens[:-1]]])).logits[0, -3:]
    np.testing.assert_allclose(np.concatenate(logits), expected.detach(), atol=2e-4)


def test_weights_keep_their_type(tmp_path, generate):
    model = generate.load(save_llama(tmp_path))
    assert {x.dtype.name for w in (model.weights, *model.layers) for x in w.values()} == {
        "bfloat16"
    }


@pytest.mark.parametrize("template", [None, "s $A"])
@pytest.mark.parametrize("asked", [False, True])
def test_the_start_token_comes_once(template, asked, tmp_path, generate):
    folder = save_llama(tmp_path)
    save_tokenizer(tmp_path, template)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": asked}))
    assert generate.load(folder).encode("a b") == [1] * bool(template or asked) + [2, 3]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_of_a_list_of_end_tokens_stops_it(file, tmp_path, generate, capsys):
    folder = save_llama(tmp_path, eos_token_id=99)
    generate.main(["--model", folder, "--tokens", "5", "a b"])
    printed = capsys.readouterr()
    assert printed.out.strip() != "a b"
    assert "tokens a second" in printed.err
    (tmp_path / file).write_text(json.dumps(LLAMA | {"eos_token_id": list(range(8))}))
    generate.main(["--model", folder, "--tokens", "5", "a b"])
    assert capsys.readouterr().out == "a b\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"mlp_bias": True}, "no tensor layers.0.mlp.gate_proj.bias"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"num_hidden_layers": 1}, "holds layers.1"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type 'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "sets quantization_config"),
        (
            {"tensors": {"model.layers.0.mlp.up_proj.bias": np.ones(24)}},
            "holds layers.0.mlp.up_proj.bias",
        ),
    ],
)
def test_what_cannot_be_run_is_named(settings, message, tmp_path, generate, capsys):
    with pytest.raises(SystemExit):
        generate.main(["--model", save_llama(tmp_path, **settings), "a"])
    assert message in capsys.readouterr().err


def save_layout(folder, layout):
    """Saves a checkpoint whose final norm is 1, among files in which it is 2."""
    from safetensors.numpy import load_file, save_file

    save_llama(folder, **{"transformers_weights": "own.safetensors"} if layout == "named" else {})
    rest = load_file(folder / "model.safetensors")
    right, wrong = ({"model.norm.weight": np.full(16, x, jnp.bfloat16)} for x in (1, 2))
    del rest["model.norm.weight"]
    files = dict.fromkeys(["model.fp16", "model-00003-of-00003"], rest | wrong)
    files |= {"a": rest, "b": right if layout == "index" else wrong}
    files |= {
        "single": {"model": rest | right},
        "named": {"model": wrong, "own": rest | right},
    }.get(layout, {})
    (folder / "model.safetensors").unlink()
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
    shards = {key: f"{name}.safetensors" for name in "ab" for key in files[name]}
    index = json.dumps({"metadata": {}, "weight_map": shards})
    (folder / "model.safetensors.index.json").write_text(index)
    return str(folder)


@pytest.mark.parametrize("layout", ["single", "index", "named"])
def test_variants_and_stale_shards_are_not_read(layout, tmp_path):
    from examples.lm import checkpoints

    checkpoints.save(checkpoints.load(save_layout(tmp_path, layout)), tmp_path / "saved")
    assert (checkpoints.load(str(tmp_path / "saved")).weights["norm.weight"] == 1).all()


@pytest.mark.torch
@pytest.mark.parametrize("layout", ["single", "index", "named"])
def test_transformers_reads_the_same_files(layout, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = tmp_path / "config.json"
    save_layout(tmp_path, layout)
    config.write_text(config.read_text("utf-8-sig"))
    assert (transformers.AutoModel.from_pretrained(tmp_path).norm.weight == 1).all()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("b.safetensors", "b.safetensors, which is missing"),
        ("model.safetensors.index.json", "neither"),
    ],
)
def test_no_other_file_stands_in_for_a_missing_one(file, message, tmp_path, generate):
    save_layout(tmp_path, "index")
    (tmp_path / file).unlink()
    with pytest.raises(ValueError, match=message):
        generate.load(str(tmp_path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a sharded model as `our/model`, and as `our/flaky`, which cuts off each shard."""
    from examples.lm import files

    (source := tmp_path / "source").mkdir()
    save_layout(source, "index")
    stored, commit, fetched = {f.name: f.read_bytes() for f in source.iterdir()}, "0" * 40, set()
    tags = {name: hashlib.sha1(body).hexdigest() for name, body in stored.items()}
    tree = [{"type": "file", "path": n, "size": len(stored[n]), "oid": tags[n]} for n in stored]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, known = self.path.rpartition("/")[2], "/our/" in self.path
            listing = tree if "/tree/" in self.path else {"id": "our/model", "sha": commit}
            body = stored.get(name, json.dumps(listing).encode())
            self.send_response(200 if known else 404)
            headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": tags.get(name)}
            for header in (headers if known else {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                fetched.add(name)
                drops = "flaky" in self.path and name.endswith(".safetensors")
                self.wfile.write(body[: 0 if drops else None])

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between the client's retries.
    monkeypatch.chdir(tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        local = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "hub",
        }
        download = functools.partial(files.snapshot_download, token=False, **local)
        monkeypatch.setattr(files, "snapshot_download", download)
        yield fetched
        server.shutdown()


def test_only_the_listed_shards_are_downloaded(hub, generate):
    assert (generate.load("our/model").weights["norm.weight"] == 1).all()
    assert {n for n in hub if n.endswith(".safetensors")} == {"a.safetensors", "b.safetensors"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./sorce", "is not a folder (did you mean source?)"),
        ("sorce", "(did you mean source?), and Hugging Face has no public model"),
        ("/no/such/folder", "is not a folder, and it is no name"),
        ("source/config.json", "is a file; pass the folder"),
        ("our/flaky", "its download failed"),
    ],
)
def test_a_model_that_cannot_be_fetched(name, message, hub, generate, capsys):
    with pytest.raises(SystemExit):
        generate.main(["--model", name, "a"])
    assert message in capsys.readouterr().err
