"""Exports the tiny networks that the tests open, and records PyTorch's results in expected.json."""

import json
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional

HERE = Path(__file__).parent
WIDTH, HEADS, POSITIONS, WORDS = 32, 2, 24, 20


def waves(*shape: int) -> torch.Tensor:
    """The tests make the same numbers."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 101 / 50 - 1).reshape(shape)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 5, stride=8, padding=2)
        self.norm = nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(4, 8, 3)
        self.fc = nn.Linear(32, 5)
        nn.init.normal_(self.norm.running_mean)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def features(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv(functional.max_pool2d(self.norm(self.stem(x).relu()), 2))
        return functional.avg_pool2d(x, 6).view(x.size(0), -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(self.features(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.randn(POSITIONS, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, 4)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        batch, length = ids.shape
        x = self.words(ids) + self.positions[:length]
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, (ids != 0)[:, None, None, :])
        return self.out(functional.gelu(x + seen.transpose(1, 2).reshape(batch, length, WIDTH)))


def fine_tune(classifier: Classifier, x: torch.Tensor) -> list[float]:
    head = nn.Linear(32, 3, bias=False)
    head.weight.data = waves(3, 32)
    classifier.stem.bias.requires_grad = False
    optimizer = torch.optim.SGD([*classifier.parameters(), head.weight], lr=0.02)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = functional.cross_entropy(head(classifier.features(x)), torch.tensor([2, 0]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def drop_stack_traces(file: Path) -> None:
    model = onnx.load(file, load_external_data=False)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    file.write_bytes(model.SerializeToString())


def main() -> None:
    torch.manual_seed(0)
    classifier, encoder, x = Classifier().eval(), Encoder().eval(), waves(2, 3, 224, 224)
    ids = [torch.arange(1, b * t + 1).reshape(b, t) * 7 % WORDS for b, t in [(3, 17), (1, 1)]]
    sizes = {0: "batch", 1: "length"}

    script = {"dynamo": False, "input_names": ["x"], "opset_version": 14}
    torch.onnx.export(classifier, (x,), HERE / "model.onnx", dynamic_axes={"x": {0: "batch"}}, **script)
    torch.onnx.export(encoder, (ids[0],), HERE / "traced.onnx", dynamic_axes={"x": sizes}, **script)
    torch.onnx.export(encoder, (ids[0],), HERE / "dynamo.onnx", dynamic_shapes=(sizes,), dynamo=True)
    drop_stack_traces(HERE / "dynamo.onnx")

    results = {
        "logits": classifier(x).flatten().tolist(),
        "long": encoder(ids[0]).flatten().tolist(),
        "short": encoder(ids[1]).flatten().tolist(),
        "losses": fine_tune(classifier, x),
    }
    rounded = {name: [round(value, 7) for value in values] for name, values in results.items()}
    (HERE / "expected.json").write_text(json.dumps(rounded) + "\n")


if __name__ == "__main__":
    main()
