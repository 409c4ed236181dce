"""Records the tiny random chat model in `model/`, beside this file, and what transformers makes of it."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FOLDER = Path(__file__).with_name("model")
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if loop.first and message.role == 'assistant' %}
        {{ raise_exception('the assistant cannot begin') }}
    {% endif %}
{{ message.role.upper() }}: {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{{ mood }}{% endif %}"""
STORY = "Down by the river, where the naïve heron stood, nothing at all happened for a very long time. " * 2
PROMPTS = ["", "The moon", STORY, STORY + "Then", STORY[:128] + "☃", STORY[:62]]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why? "}]


def tokenizer() -> hf.TokenizersBackend:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    own.add_special_tokens(["<s>", "</s>", "<turn>"])
    own.add_tokens(["<img src=x onerror=alert(1)>"])
    own.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return hf.TokenizersBackend(
        tokenizer_object=own, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    # It has more rows than the tokenizer has tokens, as published models do.
    sizes = {
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    model = hf.Qwen3ForCausalLM(
        hf.Qwen3Config(**sizes, **heads, initializer_range=0.3, eos_token_id=[257, 258])
    )
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    words = tokenizer()
    words.save_pretrained(FOLDER)
    model = hf.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)

    def run(prompt: list[int]) -> dict[str, Any]:
        ids, logprobs = list(prompt), []
        for _ in range(80):
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
            ids.append(int(best.indices))
            logprobs.append(round(float(best.values), 5))
        answer = ids[len(prompt) :]
        text = words.decode(answer, skip_special_tokens=True)
        return {"ids": prompt, "answer": answer, "logprobs": logprobs, "text": text}

    chat = words.apply_chat_template(MESSAGES, add_generation_prompt=True, mood="!")["input_ids"]
    runs = [run(words.encode(prompt)) | {"prompt": prompt} for prompt in PROMPTS]
    FOLDER.with_suffix(".json").write_text(json.dumps([*runs, run(chat) | {"messages": MESSAGES}]) + "\n")
    (FOLDER / "tokenizer.json").write_text(
        json.dumps(json.loads((FOLDER / "tokenizer.json").read_text())) + "\n"
    )


if __name__ == "__main__":
    main()
