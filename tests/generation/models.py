"""Tiny seeded language models, and what transformers makes of them."""

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ bos_token }}{{ message.role }}:"
    "{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
CHAT_ML = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n"
    "{% if each.content is string %}{{ each.content }}"
    "{% else %}{% for part in each.content %}{{ part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>"
)


def byte_tokenizer():
    """A token for each byte, so that most characters span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate(["<s>", "</s>", *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def chat_ml():
    """It lowers capitals, and has added tokens of every kind."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<|im_end|>", "<think>", "<|fim|>", "<b>", "wgtorch"])
    tokenizer.chat_template = CHAT_ML
    return tokenizer


def pieces_tokenizer(**options):
    words = [(f"▁{word}", -1.0) for word in ("", "cat", "dog", ",", ".")]
    special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    return transformers.T5Tokenizer(vocab=special + words, extra_ids=0, **options)


def decoder(layers=2):
    """With grouped queries, biases and a sliding window."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=258,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_sliding_window=True,
        sliding_window=9,
        max_window_layers=1,
        initializer_range=0.3,
        eos_token_id=1,
    )
    return transformers.Qwen2ForCausalLM(config).eval()


def hybrid():
    """A gated delta rule with its convolution, and then attention."""
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
        **dict.fromkeys(("num_attention_heads", "linear_num_value_heads"), 2),
        **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 1),
        vocab_size=258,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        initializer_range=0.3,
        eos_token_id=1,
    )
    return transformers.Qwen3_5ForCausalLM(config).eval()


def with_rope(kind, **rope):
    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes |= {key: value for key, value in rope.items() if key.startswith("original")}
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        initializer_range=0.3,
        rope_parameters={"rope_theta": 1e4, **rope},
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_longrope(kind):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 5.0, 9.0, 30.0]}
    return with_rope(kind, rope_type="longrope", original_max_position_embeddings=16, **factors)


def encoder_decoder(**own):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=258,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        initializer_factor=3.0,
        decoder_start_token_id=0,
        **own,
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper(vocabulary, positions):
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=vocabulary,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=positions,
        max_target_positions=32,
        init_std=0.5,
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def greedy(model, prompt, **settings):
    (ids,) = model.generate(torch.tensor([prompt]), do_sample=False, **settings).tolist()
    return ids[1 if model.config.is_encoder_decoder else len(prompt) :]
