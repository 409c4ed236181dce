#!/usr/bin/env python3
"""Times transformers' continuous batching on the loads of `llm_load.py`, without HTTP.

The model has Qwen3-8B's shape, and random bf16 weights that are made on the device. Each round is one call of
`generate_batch`, whose cache and graphs are kept from a first call that is not timed.
"""

from typing import Any

import torch
import transformers as hf
from llm_load import parser

QWEN3_8B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "head_dim": 8,
    "vocab_size": 32000,
}


def main() -> None:
    own = parser(__doc__)
    own.add_argument("--device", default="cuda")
    own.add_argument(
        "--attention", default="paged|sdpa", help="or paged|flash_attention_3, if it is installed"
    )
    own.add_argument(
        "--graphs", action="store_true", help="forces CUDA graphs; otherwise transformers decides"
    )
    own.add_argument("--tiny", action="store_true", help="a small model, to try this script")
    options = own.parse_args()
    with torch.device(options.device):
        config = hf.Qwen3Config(**QWEN3_8B | (TINY if options.tiny else {}))
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.set_attn_implementation(options.attention)
    draws = {"do_sample": True, "temperature": options.temperature, "top_k": 0} if options.temperature else {}

    for load in options.loads:
        blocks = (load.prompt + load.answer) // 256 + 1
        batching = hf.ContinuousBatchingConfig(
            block_size=256,
            num_blocks=(load.clients + 1) * (blocks + 1) * 5 // 4,
            max_blocks_per_request=blocks,
            max_batch_tokens=2048,
            use_cuda_graph=options.graphs or None,
        )
        generation = hf.GenerationConfig(max_new_tokens=load.answer, eos_token_id=-1, **draws)
        seconds, firsts = 0.0, []
        for turn in range(1 + options.rounds):
            prompts = load.prompts(load.clients, options.vocab)
            length = load.answer if turn else min(load.answer, 32)
            answers = model.generate_batch(
                prompts,
                generation,
                batching,
                record_timestamps=True,
                persistent_manager=True,
                max_new_tokens=length,
            ).values()
            if [len(answer.generated_tokens) for answer in answers] != [length] * load.clients:
                raise SystemExit(f"an answer does not have {length} tokens: {[own.error for own in answers]}")
            if turn:
                # Starting and stopping its thread is no part of serving.
                start = min(answer.created_time for answer in answers)
                seconds += max(answer.timestamps[-1] for answer in answers) - start
                firsts += [answer.timestamps[0] - start for answer in answers]
        model.destroy_cached_continuous_batching_manager()
        print(load.report(seconds, firsts), flush=True)


if __name__ == "__main__":
    main()
