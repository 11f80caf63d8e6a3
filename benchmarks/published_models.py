"""Compares compiled published models with PyTorch: `python -m benchmarks.published_models`.

The weights come from the Hugging Face hub, and need the `examples` extra.
"""

import argparse
import time
from collections import OrderedDict

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

import rushlight

Case = tuple[nn.Module, list[tuple[Tensor, ...]]]
TOLERANCE = 1e-3


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def resnet18(name: str) -> Case:
    """Built here under timm's names, since timm itself would bring in torchvision."""
    layers: dict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for number, width in enumerate((64, 128, 256, 512), 1):
        blocks = BasicBlock(max(width // 2, 64), width), BasicBlock(width, width)
        layers[f"layer{number}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    module = nn.Sequential(layers)
    module.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return module, [(torch.randn(1, 3, 224, 224),) for _ in range(2)]


def text_encoder(name: str) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A rushlight is the cheapest kind of torch.", "It burns for twenty minutes."]
    calls = [tokenizer(t, padding="max_length", max_length=32, return_tensors="pt") for t in texts]
    module = transformers.AutoModel.from_pretrained(name)
    return module, [(call["input_ids"], call["attention_mask"]) for call in calls]


def whisper_encoder(name: str) -> Case:
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    sweep = torch.sin(torch.linspace(0, 200, 80_000) ** 2).numpy()
    spectrogram = features(sweep, sampling_rate=16_000, return_tensors="pt").input_features
    return transformers.WhisperModel.from_pretrained(name).encoder, [(spectrogram,)]


MODELS = {
    "timm/resnet18.a1_in1k": resnet18,
    "distilbert/distilbert-base-uncased": text_encoder,
    "openai/whisper-tiny": whisper_encoder,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    for name in parser.parse_args().names or MODELS:
        torch.manual_seed(0)
        module, calls = MODELS[name](name)
        start = time.perf_counter()
        model = rushlight.compile(module.eval(), calls[0])
        seconds = time.perf_counter() - start
        errors = rushlight.verify(model, module, calls, rtol=TOLERANCE, atol=TOLERANCE)
        print(f"{name}: compiled in {seconds:.0f} s, and matches PyTorch\n{errors}")


if __name__ == "__main__":
    main()
