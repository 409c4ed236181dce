"""Records tiny random decoders of transformers' in `families/`, beside this file.

Each has a folder NAME as transformers saves it. The safetensors file NAME.run has a prompt with its
greedy continuation as `ids`, and the `logits` after each of those.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

FOLDER = Path(__file__).with_suffix("")
# The continuation crosses the end of the first page.
PROMPT, CONTINUATION = 58, 12
SIZES: dict[str, Any] = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TWO = SIZES | {"num_hidden_layers": 2}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GRANITE = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2,
}
GEMMA = TWO | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 9}
DELTA = TWO | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EYES = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
}


def rope(kind: str, **settings: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def configs() -> dict[str, hf.PreTrainedConfig]:
    first = {"original_max_position_embeddings": 128}
    llama3 = rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=8.0, **first)
    longrope = rope(
        "longrope", short_factor=[1.0, 1.5, 3.0], long_factor=[2.0, 4.0, 8.0], partial_rotary_factor=0.75
    )
    gemma3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return {
        "llama": hf.LlamaConfig(**SIZES, **llama3, attention_bias=True, mlp_bias=True),
        "mistral": hf.MistralConfig(**SIZES, sliding_window=7, head_dim=12),
        "qwen2": hf.Qwen2Config(**TWO, use_sliding_window=True, sliding_window=5, max_window_layers=1),
        "qwen3": hf.Qwen3Config(
            **SIZES, **rope("yarn", factor=4.0, **first), head_dim=16, tie_word_embeddings=True
        ),
        "gemma2": hf.Gemma2Config(**GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
        "gemma3": hf.Gemma3Config(text_config=gemma3, vision_config=EYES, mm_tokens_per_image=1),
        "phi3": hf.Phi3Config(**SIZES, **longrope, **first, sliding_window=20),
        "smollm3": hf.SmolLM3Config(**TWO, no_rope_layer_interval=2),
        "granite": hf.GraniteConfig(**SIZES, **GRANITE),
        "mixtral": hf.MixtralConfig(**SIZES, num_local_experts=3),
        "qwen2_moe": hf.Qwen2MoeConfig(**SIZES, **ROUTED, shared_expert_intermediate_size=12),
        "qwen3_moe": hf.Qwen3MoeConfig(**TWO, **ROUTED, norm_topk_prob=True, mlp_only_layers=[0]),
        "granitemoe": hf.GraniteMoeConfig(**SIZES, **GRANITE, num_local_experts=3, tie_word_embeddings=True),
        "qwen3_5": hf.Qwen3_5TextConfig(**DELTA),
        "qwen3_5_moe": hf.Qwen3_5MoeTextConfig(**DELTA, **ROUTED, shared_expert_intermediate_size=12),
    }


@torch.no_grad()
def record(name: str, config: hf.PreTrainedConfig) -> None:
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for key, weight in model.named_parameters():
        weight.add_(torch.randn_like(weight) * (0.3 if "embed_tokens" not in key else 0.15))
    model.to(torch.bfloat16).save_pretrained(
        FOLDER / name, max_shard_size="6KB" if name == "mixtral" else "1GB"
    )
    (FOLDER / name / "generation_config.json").unlink()
    # Only the weights were to be rounded, and not the rotary frequencies.
    model = hf.AutoModelForCausalLM.from_pretrained(
        FOLDER / name, dtype=torch.float32, attn_implementation="eager"
    )
    ids = torch.randint(0, SIZES["vocab_size"], (1, PROMPT))
    for _ in range(CONTINUATION):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    save_file(
        {"ids": ids[0].float(), "logits": model(ids, use_cache=False).logits[0]}, FOLDER / f"{name}.run"
    )
    settings = FOLDER / name / "config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text())) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for family, own in configs().items():
        record(family, own)
