"""Writes references.json and the small adapter beside it, with transformers, timm and PEFT.

python references.py
"""

import json
import wave
from pathlib import Path

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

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


def pixels() -> Tensor:
    return (torch.arange(224 * 224 * 3) ** 2 // 4099 % 256).reshape(1, 224, 224, 3) / 255


def classes(name: str) -> dict[str, object]:
    image = (pixels() - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    logits = timm.create_model(name, pretrained=True).eval()(image.movedim(-1, 1))
    return {"logits": sampled(logits, 10), "classes": logits[0].topk(5).indices.tolist()}


def vit_logits(name: str) -> dict[str, object]:
    model = AutoModelForImageClassification.from_pretrained(name).eval()
    return {"logits": sampled(model((pixels() * 2 - 1).movedim(-1, 1)).logits, 10)}


def hidden_states(name: str) -> dict[str, object]:
    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(name).eval()(**batch).last_hidden_state
    return {"ids": batch.input_ids.tolist(), "hidden": sampled(hidden, 307)}


def translations(name: str) -> dict[str, object]:
    # One is longer than the distances that T5 tells apart, and the other is padded.
    story = f"{PROMPT} the lamp cold, the window open and a letter on the table. {SENTENCES[1]} "
    texts = [f"translate English to German: {story * 4}", f"translate English to French: {story}"]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokens = model.generate(**batch, max_new_tokens=24, do_sample=False)
    logits = model(**batch, decoder_input_ids=tokens).logits
    return {"source": batch.input_ids.tolist(), "tokens": tokens.tolist(), "logits": sampled(logits, 9973)}


def transcription(name: str) -> dict[str, object]:
    """Of speech.wav, which is espeak-ng's voice in 8 bits at 16 kHz."""
    with wave.open(str(HERE / "speech.wav")) as file:
        speech = torch.tensor(list(file.readframes(file.getnframes()))) / 128 - 1
    long = torch.cat([speech, torch.zeros(26 * 16000 - len(speech)), speech])
    extract = WhisperFeatureExtractor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()
    heard, long_heard = (
        extract(sound.numpy(), sampling_rate=16000, truncation=False, return_tensors="pt").input_features
        for sound in (speech, long)
    )
    start, end = model.config.decoder_start_token_id, model.config.eos_token_id
    timed = model.generate(long_heard, language="en", return_timestamps=True)[0]
    return {
        "logits": sampled(model(heard, decoder_input_ids=torch.tensor([[start]])).logits, 499),
        "tokens": model.generate(heard, return_timestamps=False)[0].tolist(),
        "long_tokens": timed[timed < end].tolist(),
    }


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
    references |= {
        "vit": vit_logits("google/vit-base-patch16-224"),
        "roberta": hidden_states("FacebookAI/roberta-base"),
        "t5": translations("google-t5/t5-small"),
        "flan": translations("google/flan-t5-small"),
        "whisper": transcription("openai/whisper-tiny"),
    }
    lines = ",\n".join(f'"{name}": {json.dumps(values)}' for name, values in references.items())
    (HERE / "references.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
