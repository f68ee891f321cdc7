"""Tiny random models, built and saved by transformers."""

import json
import string

import numpy as np
import pytest
import tokenizers

REASON = "compares with PyTorch and transformers, which `make oracles` installs"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
torch.set_num_threads(1)

CAPITALS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
BLANK_LAST = ["|", *string.ascii_lowercase, "'", "-", "[UNK]", "[PAD]"]
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def randomised(model):
    """Biases and norms start at 0 and 1, which would hide a mistake in them."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5
            is_scale = name.endswith(("norm.weight", "original0"))
            weight.copy_(is_scale + spread * torch.randn_like(weight))
    return model.eval()


def wav2vec2(folder, kind="Wav2Vec2ForCTC", tokens=CAPITALS, dtype="float32", shards="1GB", **own):
    family = getattr(transformers, kind)
    pad = next(token for token in tokens if "pad" in token.lower())
    settings = {
        "vocab_size": len(tokens),
        "pad_token_id": tokens.index(pad),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "conv_dim": [8, 12, 10],
        "conv_kernel": [40, 10, 9],
        "conv_stride": [20, 4, 4],
        "num_conv_pos_embeddings": 6,
        "num_conv_pos_embedding_groups": 2,
        "ctc_loss_reduction": "sum",
    }
    model = randomised(family(family.config_class(**settings | own)))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shards)
    _save_processor(folder, tokens, transformers.Wav2Vec2FeatureExtractor())
    return model.float()


def w2v_bert(folder, kind="Wav2Vec2BertForCTC", **own):
    family = getattr(transformers, kind)
    settings = {
        "vocab_size": len(CAPITALS),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "conv_depthwise_kernel_size": 5,
        "left_max_position_embeddings": 6,
        "right_max_position_embeddings": 2,
    }
    model = randomised(family(family.config_class(**settings | own)))
    model.save_pretrained(folder)
    _save_processor(folder, CAPITALS, transformers.SeamlessM4TFeatureExtractor(padding_value=1))
    return model


def _save_processor(folder, tokens, extractor):
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    pad, unknown = (next(x for x in tokens if part in x.lower()) for part in ("pad", "unk"))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        str(folder / "vocab.json"), pad_token=pad, unk_token=unknown
    )
    is_raw = isinstance(extractor, transformers.Wav2Vec2FeatureExtractor)
    processor = transformers.Wav2Vec2Processor if is_raw else transformers.Wav2Vec2BertProcessor
    processor(extractor, tokenizer).save_pretrained(folder)


def whisper(folder, **own):
    """Its window is 2 s, and its pieces are single letters."""
    letters = ["Ġ", *string.ascii_letters, "'", "-", "."]
    marks = ["<|endoftext|>", *PROMPT[:2], "<|fr|>", "<|translate|>", *PROMPT[2:]]
    ids = {token: number for number, token in enumerate(letters + marks)}
    special = {
        "decoder_start_token_id": ids[PROMPT[0]],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids[marks[0]]),
    }
    settings = {
        "vocab_size": len(ids),
        "d_model": 16,
        "max_source_positions": 100,
        "max_target_positions": 40,
        "begin_suppress_tokens": None,
        **special,
    }
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    config = transformers.WhisperConfig(**settings | own)
    model = randomised(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        max_length=40,
        is_multilingual=True,
        lang_to_id={token: ids[token] for token in ("<|en|>", "<|fr|>")},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        forced_decoder_ids=[[1, None], [2, ids["<|transcribe|>"]]],
        no_timestamps_token_id=ids[PROMPT[3]],
        suppress_tokens=[ids[token] for token in (*marks[1:], ".")],
        begin_suppress_tokens=[ids["Ġ"], ids[marks[0]]],
        **special,
    )
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=marks[1:])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return model


def parakeet(folder, head="CTC", encoder=(), **own):
    """Its pieces are letters and a few pairs, and its last token is the blank."""
    merges = [("▁", "a"), ("l", "l"), ("▁a", "ll"), ("e", "e"), ("▁", "s")]
    pieces = ["<unk>", "▁", *string.ascii_lowercase, "'", *map("".join, merges)]
    marks = ["<pad>"] if head == "CTC" else ["<pad>", "<blank>"]
    size = len(pieces) + len(marks)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": own.pop("num_hidden_layers", 2),
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "conv_kernel_size": 5,
        "subsampling_conv_channels": 6,
    }
    settings = {"vocab_size": size, "pad_token_id": len(pieces)}
    if head != "CTC":
        settings |= {"blank_token_id": size - 1, "decoder_hidden_size": 12}
    family = getattr(transformers, f"ParakeetFor{head}")
    config = family.config_class(encoder_config=sizes | dict(encoder), **settings | own)
    model = randomised(family(config))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor += 0.5 * torch.rand_like(tensor) if "running" in name else 0
            tensor += 1 if ".norm_" in name and name.endswith("weight") else 0
        # Its biases would outweigh what it hears, and make every position's choice the same.
        heard = model.encoder(torch.randn(1, 400, config.encoder_config.num_mel_bins))[0][0]
        last = model.encoder.layers[-1].norm_out
        last.weight /= heard.std(dim=0)
        last.bias.copy_((last.bias - heard.mean(dim=0)) / heard.std(dim=0))
        if head != "CTC":  # So that its choices follow both its inputs, and seldom stand still.
            model.decoder.embedding.weight *= 8
            model.decoder.decoder_projector.weight *= 6
            model.joint.head.weight -= model.joint.head.weight.mean(dim=1, keepdim=True)
            model.joint.head.bias[size - 1] += 0.6
            model.joint.head.bias[size : size + 1] -= 0.5
    if head != "CTC":
        model.generation_config.decoder_start_token_id = size - 1
        durations = range(size, model.joint.head.out_features)
        model.generation_config.suppress_tokens = list(durations) or None
    model.save_pretrained(folder)
    ids = {piece: number for number, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["<unk>", *marks])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=inner, pad_token="<pad>", unk_token="<unk>"
    )
    extractor = transformers.ParakeetFeatureExtractor(config.encoder_config.num_mel_bins)
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    return model


def noise(*lengths):
    rng = np.random.default_rng(0)
    return [rng.normal(0.02, 0.1, length).astype(np.float32) for length in lengths]


def inputs(folder, clip):
    """The model's inputs by name, as transformers makes them of one clip."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return extractor(clip, sampling_rate=16_000, return_tensors="pt")


def heard_by(folder, clip):
    given = inputs(folder, clip)
    return given.get("input_values", given.get("input_features"))


def amend(folder, name, **keys):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
