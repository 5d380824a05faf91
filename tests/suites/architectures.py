"""Small `transformers` models of many architectures, with random weights, and inputs for them."""

import torch

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": 99, "intermediate_size": 48, "pad_token_id": 0}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_BART = {"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
_T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
_PATCHES = _LAYERS | {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVE = _LAYERS | {"intermediate_size": 48, "conv_dim": (8, 8), "conv_stride": (4, 4)}
_WAVE |= {"conv_kernel": (8, 8), "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def _text():
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, int(torch.randint(4, 8, ())) :] = 0
    return {"input_ids": torch.randint(3, 99, (2, 8)), "attention_mask": mask}


def _targets():
    return {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def _text_pair():
    return _text() | _targets()


def _image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def _wave():
    return {"input_values": torch.randn(2, 400)}


def _speech():
    return {"input_features": torch.randn(2, 8, 20)} | _targets()


def _spectrogram():
    return {"input_values": torch.randn(2, 32, 32)}


def _each(names, settings, inputs):
    return dict.fromkeys(names.split(), (settings, inputs))


# By model type: the settings that make it small, and the maker of its inputs.
ARCHITECTURES = {
    **_each("bert roberta xlm-roberta electra albert deberta deberta-v2", _TEXT, _text),
    **_each("distilbert mpnet ernie roformer convbert megatron-bert layoutlm", _TEXT, _text),
    **_each("gpt2 gpt_neox gpt_bigcode opt bloom falcon phi biogpt", _TEXT, _text),
    **_each("llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3", _DECODER, _text),
    **_each("olmo olmo2 granite cohere starcoder2 stablelm", _DECODER, _text),
    **_each("gptj", _TEXT | {"rotary_dim": 4}, _text),
    **_each("mamba", _TEXT | {"state_size": 4}, _text),
    **_each("mixtral granitemoe", _EXPERTS | {"num_local_experts": 4}, _text),
    **_each("qwen3_moe olmoe", _EXPERTS | {"num_experts": 4}, _text),
    **_each("bart mbart marian pegasus blenderbot m2m_100", _BART, _text_pair),
    **_each("t5 mt5", _T5, _text_pair),
    **_each("vit deit beit dinov2 clip_vision_model siglip_vision_model", _PATCHES, _image),
    **_each("resnet", _STAGES | {"embedding_size": 8}, _image),
    **_each("convnext convnextv2", _STAGES | {"num_stages": 2}, _image),
    **_each("mobilenet_v2", {"depth_multiplier": 0.25, "image_size": 32}, _image),
    **_each(
        "swin",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        _image,
    ),
    **_each("wav2vec2 hubert wavlm", _WAVE, _wave),
    **_each("whisper", _BART | {"num_mel_bins": 8, "max_source_positions": 10}, _speech),
    **_each(
        "audio-spectrogram-transformer",
        _LAYERS | {"intermediate_size": 48, "max_length": 32, "num_mel_bins": 32},
        _spectrogram,
    ),
}


def build(name):
    """The model, in eval mode, and a function that gives new keyword arguments for it."""
    import transformers

    settings, inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModel.from_config(config).eval(), inputs
