"""Small transformers models with random weights, and a tokenizer for them."""

import tokenizers
import torch
import transformers

VOCABULARY = 272  # 256 bytes, the special tokens, and padding to a multiple of 16
BOS, EOS, PAD = 256, 257, 258

# For models on the meta device.
LLAMA_3_1_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 16}
_CAUSAL = transformers.AutoModelForCausalLM
_ARCHITECTURES = {
    "llama": (_CAUSAL, _DECODER),
    "mistral": (_CAUSAL, _DECODER),
    "smollm3": (_CAUSAL, _DECODER),
    "qwen2": (_CAUSAL, _DECODER),
    "qwen3": (_CAUSAL, _DECODER),
    "gemma": (_CAUSAL, _DECODER),
    "phi3": (_CAUSAL, _DECODER),
    "mixtral": (_CAUSAL, {**_DECODER, "num_local_experts": 4}),
    "qwen3_moe": (
        _CAUSAL,
        {**_DECODER, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    ),
    "gpt_oss": (_CAUSAL, {**_DECODER, "num_local_experts": 4, "max_position_embeddings": 131072}),
    "gpt_neox": (_CAUSAL, _ENCODER),
    "opt": (_CAUSAL, {**_ENCODER, "ffn_dim": 160}),
    "gpt2": (_CAUSAL, {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "mamba": (_CAUSAL, {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4}),
    "bert": (transformers.AutoModel, _ENCODER),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2, "num_heads": 4},
    ),
}


def tiny_model(architecture="llama", *, seed=0, dtype=torch.float32, **options):
    """A model in eval mode on the CPU. `options` override its configuration."""
    auto_class, sizes = _ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **{**_TOKENS, **sizes, **options})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(config, dtype=dtype)
        # Gains of 1 and biases of 0 would hide mistakes in handling them.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def tiny_tokenizer(*, add_bos=False):
    """One token a byte, so that any text fits the tiny models' vocabulary."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "<s>", "</s>", "<pad>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if add_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def token_ids(batch=2, length=24, *, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (batch, length), generator=generator).to(device)


def error_limit(scheme, *, int8, fp8):
    """How far a scheme's output may be from the float one. 4-bit weights dominate any other."""
    return {"nf4": 0.15, "int4": 0.15, "fp4": 0.2}.get(scheme, int8 if "int8" in scheme else fp8)


def relative_error(candidate, reference):
    return ((candidate.double() - reference.double()).norm() / reference.double().norm()).item()
