"""Writes references.json and the small adapter beside it, with transformers, timm and PEFT.

python references.py
"""

import json
from pathlib import Path

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "When the lighthouse keeper climbed the stairs that night, he found"
SENTENCES = [
    "Short one.",
    "A much longer sentence, so that the others in its batch are padded.",
    "Crème brûlée",
]


def sampled(values: Tensor, stride: int) -> list[float]:
    return [float(f"{value:.7g}") for value in values.flatten()[::stride].tolist()]


def continuation(model: nn.Module, name: str) -> dict[str, object]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    first = model.eval()(ids, labels=ids)
    written = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
    return {
        "prompt": PROMPT,
        "logits": sampled(first.logits[0, -1], 499),
        "loss": first.loss.item(),
        "text": tokenizer.decode(written, skip_special_tokens=True),
    }


def embeddings(name: str) -> dict[str, object]:
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(name).eval()(**batch).last_hidden_state
    vectors = nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1), dim=-1)
    return {"sentences": SENTENCES, "vectors": sampled(vectors, 11)}


def classes(name: str) -> dict[str, object]:
    pixels = (torch.arange(224 * 224 * 3) ** 2 // 4099 % 256).reshape(1, 224, 224, 3) / 255
    image = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    logits = timm.create_model(name, pretrained=True).eval()(image.movedim(-1, 1))
    return {"logits": sampled(logits, 10), "classes": logits[0].topk(5).indices.tolist()}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    gpt2 = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    smollm2 = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    references = {
        "gpt2": continuation(gpt2, "openai-community/gpt2"),
        "smollm2": continuation(smollm2, SMOLLM2),
        "minilm": embeddings("sentence-transformers/all-MiniLM-L6-v2"),
        "resnet18": classes("resnet18.a1_in1k"),
    }
    settings = {"r": 2, "lora_alpha": 24, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [20]}
    adapted = get_peft_model(smollm2, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings))
    references["adapted"] = continuation(adapted, SMOLLM2)
    adapted.save_pretrained(HERE / "adapter")
    (HERE / "adapter/README.md").unlink()
    lines = ",\n".join(f'"{name}": {json.dumps(values)}' for name, values in references.items())
    (HERE / "references.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
