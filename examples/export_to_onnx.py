"""Exports a model whose code branches on a tensor, and runs it with ONNX Runtime.

It needs `pip install onnxscript onnxruntime`.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.export import Dim

import magneto


@dataclass
class Prediction:
    scores: torch.Tensor
    labels: torch.Tensor


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x: torch.Tensor) -> Prediction:
        if x.abs().max() > 10:
            x = x / x.abs().max()
        scores = self.head(self.encoder(x).mean(1))
        return Prediction(scores, scores.argmax(-1))


def main() -> None:
    model = Classifier().eval()
    shapes = {"x": {0: Dim("batch"), 1: Dim("length", max=512)}}
    program = magneto.export(model, (torch.randn(2, 8, 16),), dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.onnx")
        torch.onnx.export(program, f=path, verbose=False)
        session = onnxruntime.InferenceSession(path)
    for x in (torch.randn(1, 5, 16), 100 * torch.randn(4, 30, 16)):
        scores, _ = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(scores), model(x).scores, rtol=1e-4, atol=1e-4)
        print(f"ONNX Runtime agrees with eager for an input of {tuple(x.shape)}")


if __name__ == "__main__":
    main()
