"""Convolutions of published models. Batches are such that most take a few milliseconds."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Layer:
    """Each option holds for every spatial axis. If `transposed`, the stride is the input's."""

    model: str
    shape: tuple[int, ...]  # Of the input, channels-last.
    outputs: int
    taps: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    padding: int | None = None  # As PyTorch counts it. None keeps the size at a stride of 1.
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return *[self.taps] * self.rank, self.shape[-1] // self.groups, self.outputs

    @property
    def pad(self) -> int:
        return (self.taps - 1) * self.dilation // 2 if self.padding is None else self.padding

    def operations(self, result_shape: tuple[int, ...]) -> int:
        """Multiplications and additions, with padding but without the zeros between inputs."""
        pixels = math.prod((self.shape if self.transposed else result_shape)[:-1])
        return 2 * pixels * math.prod(self.kernel_shape)

    def __str__(self) -> str:
        options = {"s": self.stride, "g": self.groups, "d": self.dilation}
        words = [f"{letter}{value}" for letter, value in options.items() if value > 1]
        shape = "x".join(map(str, self.shape))
        return " ".join([self.model, shape, f"to {self.outputs} k{self.taps}", *words])


def _depthwise(model: str, shape: tuple[int, ...], taps: int, **options: int) -> Layer:
    return Layer(model, shape, shape[-1], taps, groups=shape[-1], **options)


def _transposed(
    model: str, shape: tuple[int, ...], outputs: int, taps: int, stride: int, groups: int = 1
) -> Layer:
    return Layer(model, shape, outputs, taps, stride, groups, 1, (taps - stride) // 2, True)


KINDS = {
    "stems": [
        Layer("ResNet", (4, 224, 224, 3), 64, 7, 2),
        Layer("MobileNetV2", (8, 224, 224, 3), 32, 3, 2),
        Layer("ShuffleNetV2", (8, 224, 224, 3), 24, 3, 2),
        Layer("VGG", (1, 224, 224, 3), 64, 3),
        Layer("AlexNet", (4, 224, 224, 3), 64, 11, 4, padding=2),
        Layer("ConvNeXt", (8, 224, 224, 3), 96, 4, 4, padding=0),
        Layer("ViT-B/16", (1, 224, 224, 3), 768, 16, 16, padding=0),
        Layer("ViT-B/32", (4, 224, 224, 3), 768, 32, 32, padding=0),
    ],
    "1x1": [
        Layer("ResNet-50", (4, 56, 56, 64), 256, 1),
        Layer("ResNet-50", (4, 56, 56, 256), 64, 1),
        Layer("ResNet-50", (4, 56, 56, 256), 512, 1, 2),
        Layer("ResNet-50", (8, 14, 14, 1024), 256, 1),
        Layer("ResNet-50", (8, 7, 7, 512), 2048, 1),
        Layer("ResNet-50", (1, 7, 7, 2048), 512, 1),
        Layer("MobileNetV2", (2, 112, 112, 16), 96, 1),
        Layer("MobileNetV2", (4, 56, 56, 144), 24, 1),
        Layer("MobileNetV2", (8, 14, 14, 96), 576, 1),
        Layer("ShuffleNetV2", (8, 28, 28, 58), 58, 1),
        Layer("EfficientNet-B0", (8, 1, 1, 1152), 48, 1),
    ],
    "3x3": [
        Layer("ResNet", (4, 56, 56, 64), 64, 3),
        Layer("ResNet", (4, 56, 56, 128), 128, 3, 2),
        Layer("ResNet", (4, 28, 28, 128), 128, 3),
        Layer("ResNet", (4, 14, 14, 256), 256, 3),
        Layer("ResNet", (8, 7, 7, 512), 512, 3),
        Layer("ResNet", (1, 7, 7, 512), 512, 3),
        Layer("HRNet-W48", (4, 64, 48, 48), 48, 3),
        Layer("DenseNet", (4, 28, 28, 128), 32, 3),
        Layer("U-Net", (1, 256, 256, 32), 32, 3),
        Layer("GoogLeNet", (8, 28, 28, 16), 32, 5),
        Layer("ConvNeXt", (4, 56, 56, 96), 192, 2, 2, padding=0),
    ],
    "depthwise": [
        _depthwise("MobileNetV2", (4, 112, 112, 32), 3),
        _depthwise("MobileNetV2", (2, 112, 112, 96), 3, stride=2),
        _depthwise("MobileNetV2", (16, 56, 56, 144), 3),
        _depthwise("MobileNetV2", (8, 14, 14, 576), 3),
        _depthwise("MobileNetV2", (8, 7, 7, 960), 3),
        _depthwise("EfficientNet-B0", (4, 56, 56, 144), 5, stride=2),
        _depthwise("EfficientNet-B0", (8, 14, 14, 672), 5),
        _depthwise("ConvNeXt", (4, 56, 56, 96), 7),
        _depthwise("ConvNeXt", (8, 7, 7, 768), 7),
        _depthwise("ConvMixer", (1, 32, 32, 768), 9),
        _depthwise("RepLKNet", (2, 7, 7, 1024), 13),
        _depthwise("RepLKNet", (1, 14, 14, 512), 27),
        _depthwise("RepLKNet", (1, 56, 56, 128), 31),
    ],
    "groups": [
        Layer("ResNeXt-50", (4, 56, 56, 128), 128, 3, groups=32),
        Layer("ResNeXt-50", (4, 28, 28, 256), 256, 3, groups=32),
        Layer("ResNeXt-50", (4, 56, 56, 256), 256, 3, 2, groups=32),
        Layer("ResNeXt-50", (8, 14, 14, 512), 512, 3, groups=32),
        Layer("RegNetY-400MF", (8, 14, 14, 208), 208, 3, groups=26),
        Layer("RegNetX-1.6GF", (4, 28, 28, 168), 168, 3, groups=7),
        Layer("RegNetX-1.6GF", (8, 14, 14, 408), 408, 3, groups=17),
        Layer("ShuffleNet", (8, 28, 28, 240), 60, 1, groups=3),
        Layer("ShuffleNet", (8, 28, 28, 96), 384, 1, groups=8),
        Layer("FastViT", (4, 64, 64, 48), 96, 7, 2, groups=48),
        Layer("BiSeNetV2", (4, 64, 64, 32), 192, 3, groups=32),
    ],
    "few outputs": [
        Layer("EDSR", (1, 192, 192, 64), 3, 3),
        Layer("SRResNet", (1, 96, 96, 64), 3, 9),
        Layer("ESPCN", (1, 128, 128, 32), 9, 3),
        Layer("U-Net", (1, 256, 256, 64), 2, 1),
    ],
    "dilated": [
        Layer("DeepLabV3", (1, 33, 33, 512), 512, 3, dilation=2),
        Layer("DeepLabV3", (1, 33, 33, 1024), 256, 3, dilation=12),
        _depthwise("DeepLabV3+", (2, 33, 33, 960), 3, dilation=6),
        _depthwise("VAN", (4, 56, 56, 64), 7, dilation=3),
    ],
    "transposed": [
        _transposed("U-Net", (1, 64, 64, 256), 128, 2, 2),
        _transposed("DCGAN", (16, 8, 8, 256), 128, 4, 2),
        _transposed("DCGAN", (16, 32, 32, 64), 3, 4, 2),
        _transposed("FCN-8s", (1, 32, 32, 21), 21, 16, 8),
        _transposed("DLA", (4, 32, 32, 64), 64, 4, 2, groups=64),
        _transposed("HiFi-GAN", (1, 256, 256), 128, 16, 8),
        _transposed("3-D U-Net", (1, 16, 16, 16, 128), 64, 2, 2),
    ],
    "audio": [
        Layer("wav2vec 2.0", (1, 32000, 1), 512, 10, 5, padding=0),
        Layer("wav2vec 2.0", (1, 1599, 512), 512, 3, 2, padding=0),
        Layer("Whisper", (1, 3000, 80), 384, 3),
        Layer("WaveNet", (1, 16000, 64), 128, 2, dilation=256),
        Layer("HiFi-GAN", (1, 8192, 64), 64, 7, dilation=3),
        Layer("HiFi-GAN", (1, 32768, 32), 1, 7),
        Layer("MelGAN", (4, 2048, 64), 256, 41, 4, groups=16),
        _depthwise("Conformer", (8, 500, 256), 31),
    ],
    "3-D": [
        Layer("3-D U-Net", (1, 48, 48, 48, 1), 32, 3),
        Layer("3-D U-Net", (1, 24, 24, 24, 32), 32, 3),
        Layer("3-D U-Net", (1, 16, 16, 16, 64), 128, 3, 2),
        Layer("I3D", (1, 8, 112, 112, 3), 64, 7, 2),
        _depthwise("X3D", (1, 13, 40, 40, 54), 3),
    ],
}
