"""Records tiny random models of transformers' in `architectures/`, beside this file.

For each NAME there are its `NAME.json` and `NAME.safetensors` as transformers saves them, and in
`NAME-run.safetensors` its `inputs.*`, its result `out` and each weight after one step of training.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy

FOLDER = Path(__file__).with_suffix("")
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}


def record(
    name: str, model: hf.PreTrainedModel, run: Callable[[Any], tuple[Tensor, Tensor]], **inputs: Tensor
) -> None:
    """`run` gives the result and the loss. A step subtracts the loss's gradient."""
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for key, weight in model.named_parameters():
            weight.normal_(1 if "norm.weight" in key.lower() else 0, 0.3)
        model.eval().save_pretrained(folder)
        shutil.copy(f"{folder}/config.json", FOLDER / f"{name}.json")
        shutil.copy(f"{folder}/model.safetensors", FOLDER / f"{name}.safetensors")
        with torch.enable_grad():
            out, loss = run(model)
            loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.save_pretrained(folder)
        tensors = {f"inputs.{key}": value.float() for key, value in inputs.items()} | {"out": out}
        tensors |= load_file(f"{folder}/model.safetensors")
        dense = {key: value.detach().contiguous() for key, value in tensors.items()}
        save_file(dense, FOLDER / f"{name}-run.safetensors")


def predicting(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return logits, cross_entropy(logits.flatten(0, -2), targets.flatten())


def vit() -> None:
    config = hf.ViTConfig(image_size=7, patch_size=3, num_labels=5, **BERT)
    images, labels = torch.randn(2, 3, 7, 7), torch.tensor([4, 1])
    model = hf.ViTForImageClassification(config)
    record("vit", model, lambda it: predicting(it(images).logits, labels), images=images, labels=labels)


def roberta() -> None:
    config = hf.RobertaConfig(vocab_size=11, max_position_embeddings=7, type_vocab_size=1, **BERT)
    ids = torch.tensor([[0, 5, 9, 7, 2], [0, 4, 2, 1, 1], [1, 1, 0, 10, 2]])

    def run(model: hf.RobertaModel) -> tuple[Tensor, Tensor]:
        hidden = model(ids, ids != 1).last_hidden_state * (ids != 1)[..., None]
        return hidden, hidden.sin().mean()

    record("roberta", hf.RobertaModel(config, add_pooling_layer=False), run, ids=ids)


def t5(name: str, is_gated: bool) -> None:
    config = hf.T5Config(
        vocab_size=11,
        d_model=8,
        d_kv=4,
        d_ff=12,
        num_heads=3,
        num_layers=1,
        num_decoder_layers=1 if is_gated else 2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=16,
        feed_forward_proj="gated-gelu" if is_gated else "relu",
        tie_word_embeddings=not is_gated,
    )
    model = hf.T5ForConditionalGeneration(config)
    if is_gated:
        model.lm_head.weight = torch.nn.Parameter(torch.empty(11, 8))
    source, (ids, targets) = torch.randint(1, 11, (2, 19)), torch.randint(0, 11, (2, 2, 18))
    source[1, 13:], targets[0, 15:] = 0, -100
    inputs = {"source": source, "ids": ids, "targets": targets}
    record(name, model, lambda it: predicting(it(source, source != 0, ids).logits, targets), **inputs)


def whisper() -> None:
    config = hf.WhisperConfig(
        vocab_size=11,
        d_model=8,
        num_mel_bins=16,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=12,
        decoder_layers=2,
        decoder_attention_heads=1,
        decoder_ffn_dim=6,
        max_source_positions=5,
        max_target_positions=20,
        begin_suppress_tokens=None,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    )
    # The second is quieter and ends in silence, so that its own floor applies.
    sound = torch.randn(2, 1600) * torch.stack([torch.full([1600], 0.3), (torch.arange(1600) < 700) * 0.02])
    extractor = hf.WhisperFeatureExtractor(feature_size=16)
    heard = extractor(sound.numpy(), sampling_rate=16000, max_length=1600, return_tensors="pt").input_features
    ids, targets = torch.randint(1, 11, (2, 2, 18))
    model = hf.WhisperForConditionalGeneration(config)
    inputs = {"sound": sound, "spectrogram": heard, "ids": ids, "targets": targets}
    record("whisper", model, lambda it: predicting(it(heard, None, ids).logits, targets), **inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    vit()
    roberta()
    t5("t5", is_gated=False)
    t5("flan", is_gated=True)
    whisper()
