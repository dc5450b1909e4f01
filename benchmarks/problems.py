"""Small, real training problems: a model, a batch's loss, and a validation loss."""

import gzip
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Problem(NamedTuple):
    model: nn.Module
    batch_loss: Callable
    validation_loss: Callable


@cache
def fashion_mnist(split):
    """Zalando Research's Fashion-MNIST, as Debian's dataset-fashion-mnist installs it."""

    def read(kind, header):
        data = gzip.decompress((FASHION_MNIST / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return images, read("labels-idx1", 8).long()


def _problem(model, seed, train, validation, batch):
    """`train` and `validation` are pairs of inputs and targets."""
    generator = torch.Generator().manual_seed(seed)

    def loss(inputs, targets):
        if inputs.is_floating_point():
            inputs = inputs.to(next(model.parameters()).dtype)
        return cross_entropy(model(inputs).float().flatten(0, -2), targets.flatten())

    def batch_loss():
        chosen = torch.randint(len(train[0]), (batch,), generator=generator)
        return loss(train[0][chosen], train[1][chosen])

    @torch.no_grad()
    def validation_loss():
        parts = zip(*(x.chunk(10) for x in validation), strict=True)
        return float(np.mean([loss(*part).item() for part in parts]))

    return Problem(model, batch_loss, validation_loss)


class _LanguageModel(nn.Module):
    def __init__(self, context, width=64):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], dtype=x.dtype)
        return self.head(self.layers(x, mask, is_causal=True))


def _reference_manual():
    return "\n".join(dict.fromkeys(topics.values()))


def _pairs(*texts, context):
    """Inputs and targets: every window of the first text, and the second cut into windows."""
    windows = (
        text.unfold(0, context + 1, hop) for text, hop in zip(texts, (1, context), strict=True)
    )
    return [(x[:, :-1], x[:, 1:]) for x in windows]


def transformer(seed, context=64):
    """A byte-level language model of Python's reference manual, which ships with Python."""
    torch.manual_seed(seed)
    text = torch.tensor(list(_reference_manual().encode()))
    pairs = _pairs(*text.tensor_split([len(text) * 9 // 10]), context=context)
    return _problem(_LanguageModel(context), seed, *pairs, batch=16)


@cache
def _standard_library():
    """Its top-level modules, as text to train on and text to hold out."""
    paths = sorted(Path(os.__file__).parent.glob("*.py"))
    text = torch.from_numpy(
        np.frombuffer(b"".join(map(Path.read_bytes, paths)), np.uint8).astype(int)
    )
    pages = text[: len(text) // 1024 * 1024].view(-1, 1024)
    held_out = torch.arange(len(pages)) % 64 == 0
    return pages[~held_out].flatten(), pages[held_out].flatten()


def from_scratch(seed, context=64):
    """The same model on Python's standard library, which is too long for it to learn by heart."""
    torch.manual_seed(seed)
    pairs = _pairs(*_standard_library(), context=context)
    return _problem(_LanguageModel(context), seed, *pairs, batch=16)


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


def fine_tuning(seed, context=64, name="distilbert/distilgpt2"):
    """distilgpt2, without dropout, on Python's reference manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(_reference_manual(), verbose=False)["input_ids"]
    pages = torch.tensor(tokens[: len(tokens) // 256 * 256]).view(-1, 256)
    held_out = torch.arange(len(pages)) % 64 == 32
    pairs = _pairs(pages[~held_out].flatten(), pages[held_out].flatten(), context=context)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return _problem(_Logits(model), seed, *pairs, batch=2)


def _images(model, seed):
    return _problem(model, seed, fashion_mnist("train"), fashion_mnist("t10k"), batch=64)


def relu_network(seed):
    """Three layers on Fashion-MNIST. Under Adam at lr 3e-3, many of their units die."""
    torch.manual_seed(seed)
    hidden = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return _images(nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10)), seed)


def wide_network(seed):
    """2.4M weights on random data: a model whose step is a large part of its training."""
    torch.manual_seed(seed)
    hidden = nn.Linear(1024, 1152), nn.GELU(), nn.Linear(1152, 1024), nn.GELU()
    data = torch.randn(4096, 1024), torch.randint(10, (4096,))
    return _problem(nn.Sequential(*hidden, nn.Linear(1024, 10)), seed, data, data, batch=32)


def cnn(seed):
    torch.manual_seed(seed)
    features = nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, 10)
    return _images(nn.Sequential(*features, *head), seed)
