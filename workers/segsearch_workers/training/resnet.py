"""ResNet-50 and ResNet-101 (He et al., 2016), with parameters named as in timm's checkpoints."""

from torch import Tensor, nn
from torch.nn import functional


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=dilation, dilation=dilation, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if in_channels != 4 * width:
            self.downsample.append(nn.Conv2d(in_channels, 4 * width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(4 * width))

    def forward(self, features: Tensor) -> Tensor:
        residual = functional.relu(self.bn1(self.conv1(features)))
        residual = functional.relu(self.bn2(self.conv2(residual)))
        return functional.relu(self.bn3(self.conv3(residual)) + self.downsample(features))


def build_stage(
    in_channels: int, width: int, block_count: int, stride: int, dilation: int = 1
) -> nn.Sequential:
    first_block = Bottleneck(in_channels, width, stride, dilation=1)
    return nn.Sequential(
        first_block, *(Bottleneck(4 * width, width, 1, dilation) for _ in range(block_count - 1))
    )


class ResNet(nn.Module):
    """With `atrous`, the last stage uses dilation instead of stride, for DeepLab's output stride of 16."""

    def __init__(self, depth: int, *, atrous: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = build_stage(64, 64, 3, stride=1)
        self.layer2 = build_stage(256, 128, 4, stride=2)
        self.layer3 = build_stage(512, 256, {50: 6, 101: 23}[depth], stride=2)
        self.layer4 = (
            build_stage(1024, 512, 3, stride=1, dilation=2) if atrous else build_stage(1024, 512, 3, stride=2)
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first stage's map, the last stage's map, and the mean of the latter."""
        stem = functional.relu(self.bn1(self.conv1(pixels)))
        early = self.layer1(functional.max_pool2d(stem, 3, 2, padding=1))
        deep = self.layer4(self.layer3(self.layer2(early)))
        return early, deep, deep.mean((2, 3))
