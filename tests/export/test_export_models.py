"""Real models go through a file into a process that has neither Magneto nor their library."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import magneto
from support import run_python

transformers = pytest.importorskip("transformers")

BATCH, LENGTH = Dim("batch"), Dim("length", max=512)
CLEAN_PROCESS = """
    import sys
    from pathlib import Path

    sys.modules["magneto"] = sys.modules["transformers"] = None  # so that importing one fails
    import torch

    folder = Path(__file__).parent
    module = torch.export.load(folder / "program.pt2").module()
    with torch.no_grad():
        results = [module(**inputs) for inputs in torch.load(folder / "inputs.pt")]
    torch.save(results, folder / "results.pt")
"""


def plain(value):
    if isinstance(value, transformers.DynamicCache):
        return {"layers": [{"keys": each.keys, "values": each.values} for each in value.layers]}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return value


def check_in_a_clean_process(model, example, shapes, others, folder):
    program = magneto.export(model, (), example, dynamic_shapes=shapes)
    torch.export.save(program, folder / "program.pt2")
    torch.save(list(map(plain, others)), folder / "inputs.pt")
    done = run_python(CLEAN_PROCESS, folder)
    assert done.returncode == 0, done.stderr
    (folder / "program.pt2").unlink()
    for inputs, got in zip(others, torch.load(folder / "results.pt"), strict=True):
        with torch.no_grad():
            want = model(**copy.deepcopy(inputs))
        assert list(got) == list(want)
        for key, expected in plain(want).items():
            if not isinstance(expected, transformers.Cache):
                torch.testing.assert_close(got[key], expected, rtol=1e-3, atol=1e-3)
    return program


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - 2 :] = 0
    return {"input_ids": torch.randint(5, 1000, (batch, length)), "attention_mask": mask}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "vit", "resnet"])
def test_the_benchmarks_models(name, tmp_path):
    zoo = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "zoo.py"))
    model, example = zoo["load"](name, "cpu")
    if "pixel_values" in example:
        shapes = {"pixel_values": {0: BATCH}}
        others = [{"pixel_values": torch.randn(batch, 3, 224, 224)} for batch in (1, 3)]
    else:
        shapes = {key: {0: BATCH, 1: LENGTH} for key in example}
        others = [tokens(1, 9), tokens(3, 21)]
    if "decoder_input_ids" in example:
        shapes["decoder_input_ids"] = {0: BATCH, 1: Dim("targets", max=512)}
        others = [each | {"decoder_input_ids": each["input_ids"][:, 4:]} for each in others]
    check_in_a_clean_process(model, example, shapes, others, tmp_path)


@pytest.mark.slow
def test_a_pretrained_encoder(tmp_path):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    shapes = {key: {0: BATCH, 1: LENGTH} for key in ("input_ids", "attention_mask")}
    check_in_a_clean_process(model, tokens(2, 8), shapes, [tokens(1, 5), tokens(4, 33)], tmp_path)


@pytest.mark.slow
def test_a_pretrained_speech_encoder(tmp_path):
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    example, *others = ({"input_features": torch.randn(size, 80, 3000)} for size in (2, 1, 3))
    check_in_a_clean_process(model, example, {"input_features": {0: BATCH}}, others, tmp_path)


def small_decoder():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=1000)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained_decoder():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.mark.parametrize(
    "load", [small_decoder, pytest.param(pretrained_decoder, marks=pytest.mark.slow)]
)
def test_a_decode_step_with_its_cache(load, tmp_path):
    model = load()

    def step(batch, past):
        ids = torch.randint(5, 1000, (batch, past + 1))
        with torch.no_grad():
            cache = model(ids[:, :-1]).past_key_values
        mask = torch.ones_like(ids)
        mask[0, 0] = 0
        return {"input_ids": ids[:, -1:], "attention_mask": mask, "past_key_values": cache}

    past = Dim("past", max=1023)
    shapes = {
        "input_ids": {0: BATCH},
        "attention_mask": {0: BATCH, 1: past + 1},
        "past_key_values": {0: BATCH, 2: past},
    }
    example, others = step(2, 6), [step(1, 3), step(3, 11), step(2, 1)]
    program = check_in_a_clean_process(model, example, shapes, others, tmp_path)
    assert example["past_key_values"].get_seq_length() == 6
    result = program.module()(**others[0])
    assert type(result.past_key_values) is transformers.DynamicCache
    assert result.past_key_values.get_seq_length() == 4
    assert pytree.tree_leaves(result)[0] is result.logits
