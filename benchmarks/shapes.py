"""Parameter shapes of real models."""


def gpt2(width=768, layers=12):
    block = [(width,)] * 4
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(rows * width, columns * width), (columns * width,)]
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


def resnet50():
    def convolution(outputs, inputs, side):
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(4 * width, inputs, 1)
        for _ in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


SHAPES = {
    "GPT-2": gpt2(),
    "ResNet-50": resnet50(),
    "LoRA": [(8, 768), (768, 8)] * 96,
    "1,000 small": [(256,)] * 1000,
    "5k network": [(48, 64), (48,), (32, 48), (32,), (10, 32), (10,)],
}

MIXED = [(1237, 771), (771,), (97, 65, 3, 3), (97,), (3001, 129), (13,)] * 8
"""48 tensors of odd sizes, 11M weights."""

NARROW = [(97, 71), (71,), (13, 11, 3, 3), (13,), (131, 33), (7,)] * 16
"""96 tensors of odd sizes, 200k weights."""
