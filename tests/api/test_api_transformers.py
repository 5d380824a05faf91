"""Unmodified Hugging Face models: tiny random ones, and two pretrained ones on real text."""

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, check

transformers = pytest.importorskip("transformers")

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
MODELS = {
    "bert": ("AutoModel", ENCODER | TOKENS),
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 2} | TOKENS),
    "llama": ("AutoModelForCausalLM", ENCODER | TOKENS | {"num_key_value_heads": 1}),
    "t5": ("AutoModelForSeq2SeqLM", T5 | TOKENS | {"decoder_start_token_id": 0}),
    "vit": ("AutoModel", ENCODER | {"image_size": 16, "patch_size": 8}),
    "resnet": ("AutoModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
SENTENCES = [
    "A magneto makes its own spark, so the engine needs no battery.",
    "The harbour froze early that winter.",
]


def tiny(kind):
    head, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, head).from_config(config).eval()


def inputs_for(kind):
    if kind in ("vit", "resnet"):
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    ids = torch.randint(3, 64, (2, 6))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inputs | {"decoder_input_ids": ids[:, :3].clone()} if kind == "t5" else inputs


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_one_graph_and_eagers_outputs(kind):
    check(tiny(kind), kwargs=inputs_for(kind), fullgraph=True)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
@torch.no_grad()
def test_padding_that_the_recording_did_not_see(kind):
    model = tiny(kind)
    compiled = magneto.compile(model, backend="eager")
    compiled(**inputs_for(kind))
    padded = inputs_for(kind)
    padded["attention_mask"][0, -2:] = 0
    assert_same(compiled(**padded)[0], model(**padded)[0])
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).replays) == (1, 1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_gradients(backend):
    model, counter = tiny("llama"), CountingBackend(backend)
    compiled = magneto.compile(model, backend=counter)
    for _ in range(3):
        inputs = inputs_for("llama")
        got, want = (
            torch.autograd.grad(
                each(**inputs, labels=inputs["input_ids"], use_cache=False).loss,
                list(model.parameters()),
            )
            for each in (compiled, model)
        )
        assert_same(got, want, loose=True)
    assert counter.runs >= 2 and magneto.stats(compiled).recordings == 1


def assert_generates_alike(model, inputs):
    compiled = magneto.compile(model, backend="eager")
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    want = model.generate(**inputs, **settings)
    for _ in range(3):
        before = magneto.stats(compiled)
        got = compiled.generate(**inputs, **settings)
        assert_same([got.sequences, got.logits], [want.sequences, want.logits], loose=True)
    after = magneto.stats(compiled)
    assert (after.calls, after.recordings) == (12, before.recordings)
    assert after.graph_runs >= before.graph_runs + 4


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_generate_uses_the_compiled_forward(kind):
    assert_generates_alike(tiny(kind), inputs_for("gpt2"))


def test_save_pretrained_writes_the_plain_model(tmp_path):
    model = tiny("gpt2")
    magneto.compile(model, backend="eager").save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
@torch.no_grad()
def test_pretrained_model_on_real_text(name, head, backend):
    model = getattr(transformers, head).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    compiled = magneto.compile(model, backend=backend, fullgraph=True)
    for text in [*SENTENCES, SENTENCES[0]]:
        inputs = tokenizer(text, padding="max_length", max_length=24, return_tensors="pt")
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)
        magneto.wait()
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.graphs) == (1, 1) and stats.graph_runs >= 2


@pytest.mark.slow
def test_pretrained_model_generates_eagers_text():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_generates_alike(model, tokenizer(SENTENCES[0], return_tensors="pt"))
