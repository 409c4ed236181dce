"""The networks of the sweep, with random weights: small ones to compare, or full-sized ones to time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers


@dataclass
class Input:
    """A size is a number, or the name of one that each call chooses."""

    shape: tuple[int | str, ...]
    kind: str = "floats"

    def sample(self, sizes: dict[str, int]) -> torch.Tensor:
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        if self.kind == "ids":
            return torch.randint(3, 200, shape)
        if self.kind == "zeros":
            return torch.zeros(shape, dtype=torch.int64)
        if self.kind == "mask":
            # Each sequence is one shorter than the last.
            return (torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None] % shape[1]).long()
        return torch.randn(shape)


@dataclass
class Network:
    module: torch.nn.Module
    inputs: dict[str, Input]


class FirstResult(torch.nn.Module):
    """Takes a model's keyword arguments in order, and keeps its main result."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs)))[0]


FULL_CALL = {"B": 32, "T": 128}
Make = Callable[[bool], Network]
TEXT = {"input_ids": Input(("B", "T"), "ids"), "attention_mask": Input(("B", "T"), "mask")}
SMALL_TEXT = dict(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)


def from_timm(name: str, side: int = 64, **small: object) -> Make:
    def make(full: bool) -> Network:
        model = timm.create_model(name, **({} if full else small))
        return Network(model, {"x": Input(("B", 3) + ((224, 224) if full else (side, side)))})

    return make


def from_torchvision(name: str) -> Make:
    def make(full: bool) -> Network:
        side = 224 if full else 64
        return Network(torchvision.models.get_model(name), {"x": Input(("B", 3, side, side))})

    return make


def from_transformers(
    name: str, small: dict[str, Any], inputs: dict[str, Input] = TEXT, **both: object
) -> Make:
    def make(full: bool) -> Network:
        kind = getattr(transformers, name)
        model = kind(
            kind.config_class(**{"use_cache": False, **both, **(SMALL_TEXT | small if not full else {})})
        )
        return Network(FirstResult(model, list(inputs)), inputs)

    return make


def whisper_encoder(full: bool) -> Network:
    small = dict(d_model=48, encoder_layers=2, encoder_ffn_dim=96, max_source_positions=40)
    config = transformers.WhisperConfig(**({} if full else small))
    inputs = {"input_features": Input(("B", 80, 2 * config.max_source_positions))}
    return Network(FirstResult(transformers.WhisperModel(config).encoder, list(inputs)), inputs)


def recurrent(kind: type[torch.nn.RNNBase]) -> Make:
    def make(full: bool) -> Network:
        width = 512 if full else 24
        inputs = {"input": Input(("B", "T", width))}
        return Network(
            FirstResult(kind(width, width, 2, batch_first=True, bidirectional=True), ["input"]), inputs
        )

    return make


DECODER: dict[str, Any] = dict(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=9
)
DEBERTA_BASE: dict[str, Any] = dict(
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
    relative_attention=True,
    pos_att_type=["p2c", "c2p"],
)
NETWORKS: dict[str, Make] = {
    "resnet": from_torchvision("resnet18"),
    "mobilenet_v2": from_torchvision("mobilenet_v2"),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "densenet": from_timm("densenet121", block_config=(2, 2, 2, 2), growth_rate=8),
    "efficientnet": from_timm("tf_efficientnet_b0"),
    "regnet": from_timm("regnety_002"),
    "convnext": from_timm("convnext_tiny", depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)),
    "vit": from_timm("vit_small_patch16_224", img_size=64, embed_dim=96, depth=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=24,
        depths=(2, 2),
        num_heads=(3, 6),
    ),
    "mixer": from_timm("mixer_s16_224", img_size=64),
    "poolformer": from_timm("poolformer_s12"),
    "bert": from_transformers("BertModel", {}),
    "roberta": from_transformers("RobertaModel", {}, max_position_embeddings=514),
    "distilbert": from_transformers("DistilBertModel", dict(hidden_dim=128)),
    "deberta": from_transformers("DebertaV2Model", {}, **DEBERTA_BASE),
    "gpt2": from_transformers("GPT2Model", {}),
    "llama": from_transformers("LlamaModel", dict(num_key_value_heads=2), num_key_value_heads=3, **DECODER),
    "qwen3": from_transformers(
        "Qwen3Model", dict(num_key_value_heads=2, head_dim=16), num_key_value_heads=3, **DECODER
    ),
    "t5_encoder": from_transformers("T5EncoderModel", dict(d_kv=16, d_ff=128)),
    "clip_text": from_transformers("CLIPTextModel", {}, max_position_embeddings=128),
    "whisper_encoder": whisper_encoder,
    "lstm": recurrent(torch.nn.LSTM),
    "gru": recurrent(torch.nn.GRU),
}
# The architectures of published files, for torch.compile.
TWINS: dict[str, Make] = {
    "minilm": from_transformers("BertModel", {}, hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
}
