"""DeepLabV3+ (Chen et al., 2018) on a frozen backbone, with branches for presence and for instances."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT_CHANNELS = 192
BRANCH_CHANNELS = 64
BOTTLENECK_CHANNELS = 32
DECODER_CHANNELS = 64
DETAIL_CHANNELS = 16
DILATION_RATES = (2, 4, 6)
"""The paper's rates of 6, 12 and 18 are for a 33x33 feature map. This one is about 17x17."""
UPSAMPLING_FACTOR = 3
EMBEDDING_SIZE = 16
CALIBRATION_FEATURE_COUNT = 3
OUTPUT_NAMES = ("logits", "presence", "objectness", "embedding")


def enable_autocast() -> torch.autocast:
    """Return a bfloat16 context, active only with CPU support: emulation is far slower than float32."""
    return torch.autocast(
        "cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    )


def build_pointwise_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.ReLU(inplace=True))


def build_separable_conv(in_channels: int, out_channels: int, dilation: int = 1) -> nn.Sequential:
    depthwise = nn.Conv2d(
        in_channels, in_channels, 3, padding=dilation, dilation=dilation, groups=in_channels, bias=False
    )
    return nn.Sequential(depthwise, *build_pointwise_conv(in_channels, out_channels))


def build_atrous_conv(in_channels: int, out_channels: int, dilation: int) -> nn.Sequential:
    """Return a narrow dense convolution. A wide separable one trains several times slower on a CPU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation), nn.ReLU(inplace=True)
    )


def normalise_channels(features: Tensor) -> Tensor:
    """Apply layer norm. Batch statistics would leak the dataset, because images are batched by shape."""
    return functional.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    result: Tensor = functional.interpolate(features, size=reference.shape[2:], mode="bilinear")
    return result


class Aspp(nn.Module):
    """Atrous spatial pyramid pooling: context at several scales and from the whole image."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.Dropout2d(0.1), *build_pointwise_conv(channels, CONTEXT_CHANNELS))
        self.bottleneck = build_pointwise_conv(CONTEXT_CHANNELS, BRANCH_CHANNELS)
        self.branches = nn.ModuleList(
            build_atrous_conv(BRANCH_CHANNELS, BOTTLENECK_CHANNELS, dilation) for dilation in DILATION_RATES
        )
        self.image_pooling = nn.Sequential(
            nn.Dropout2d(0.3),
            *build_pointwise_conv(2 * channels, BRANCH_CHANNELS),
            nn.Conv2d(BRANCH_CHANNELS, CONTEXT_CHANNELS, 1),
        )
        self.project = nn.Conv2d(
            BRANCH_CHANNELS + len(DILATION_RATES) * BOTTLENECK_CHANNELS, CONTEXT_CHANNELS, 1
        )

    def forward(self, deep: Tensor, global_features: Tensor) -> Tensor:
        reduced: Tensor = self.reduce(deep)
        bottleneck = self.bottleneck(reduced)
        scales = torch.cat([bottleneck, *(branch(bottleneck) for branch in self.branches)], dim=1)
        return reduced + functional.relu(self.project(scales) + self.image_pooling(global_features))


class Decoder(nn.Module):
    """Restores edges from the backbone's early features, which are finer than its deep features."""

    def __init__(self, early_channels: int, upscale_factor: int) -> None:
        super().__init__()
        self.detail = nn.Sequential(
            *build_pointwise_conv(early_channels, DETAIL_CHANNELS * upscale_factor**2),
            nn.PixelShuffle(upscale_factor),
        )
        self.bottleneck = nn.Conv2d(CONTEXT_CHANNELS, DECODER_CHANNELS, 1)
        self.refinement_input = nn.Conv2d(CONTEXT_CHANNELS, BOTTLENECK_CHANNELS, 1)
        self.refine = nn.Sequential(
            build_separable_conv(BOTTLENECK_CHANNELS + DETAIL_CHANNELS, BOTTLENECK_CHANNELS),
            build_separable_conv(BOTTLENECK_CHANNELS, DECODER_CHANNELS),
        )

    def forward(self, context: Tensor, early: Tensor) -> Tensor:
        detail = self.detail(early)
        residual: Tensor = self.refine(
            torch.cat([resize_like(self.refinement_input(context), detail), detail], dim=1)
        )
        return resize_like(self.bottleneck(context), detail) + residual


class Embedder(nn.Module):
    """Instance embedding: cells of one object are close together, and those of two objects far apart.

    Each cell's position is added to two dimensions, because convolutions cannot tell identical objects apart.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.deep_projection = nn.Conv2d(channels, BOTTLENECK_CHANNELS, 1)
        self.context_projection = nn.Conv2d(CONTEXT_CHANNELS, BOTTLENECK_CHANNELS, 1)
        self.atrous_layers = nn.ModuleList(
            build_atrous_conv(BOTTLENECK_CHANNELS, BOTTLENECK_CHANNELS, dilation) for dilation in (1, 2, 4)
        )
        self.output_projection = nn.Conv2d(BOTTLENECK_CHANNELS, EMBEDDING_SIZE, 1)

    def forward(self, deep: Tensor, context: Tensor) -> Tensor:
        features = self.deep_projection(deep) + self.context_projection(context)
        for layer in self.atrous_layers:
            features = features + layer(features)
        embedding: Tensor = self.output_projection(features).float()
        ones = torch.ones_like(embedding[:, :1])
        coordinates = torch.cat([ones.cumsum(2), ones.cumsum(3)], dim=1) / 4
        return embedding + functional.pad(coordinates, (0, 0, 0, 0, 0, EMBEDDING_SIZE - 2))


class Head(nn.Module):
    def __init__(self, backbone: str, class_count: int) -> None:
        super().__init__()
        # A ResNet's early map has enough resolution. A transformer's has one cell per patch and is upscaled.
        early_channels, upscale_factor, deep_channels = (
            (384, UPSAMPLING_FACTOR, 384) if backbone == "dinov2-small" else (256, 1, 2048)
        )
        self.aspp = Aspp(deep_channels)
        self.decoder = Decoder(early_channels, upscale_factor)
        self.embedder = Embedder(deep_channels)
        self.classify = nn.Conv2d(DECODER_CHANNELS, class_count, 1)
        self.objectness = nn.Conv2d(DECODER_CHANNELS, 1, 1)
        self.local_presence = nn.Conv2d(CONTEXT_CHANNELS, class_count, 1)
        self.global_presence = nn.Sequential(nn.Dropout2d(0.3), nn.Conv2d(2 * deep_channels, class_count, 1))
        self.calibration: Tensor
        self.register_buffer(
            "calibration", torch.eye(CALIBRATION_FEATURE_COUNT + 1)[0].repeat(class_count, 1)
        )
        for layer in (*self.aspp.modules(), *self.decoder.refine.modules()):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    def compute_features(self, early: Tensor, deep: Tensor, summary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return per-pixel features, class presence logits (N, K) and per-cell embeddings."""
        deep = normalise_channels(deep)
        global_features = torch.cat([normalise_channels(summary), deep.mean((2, 3))], dim=1)[:, :, None, None]
        context = self.aspp(deep, global_features)
        presence = (
            self.local_presence(context).flatten(2).float().logsumexp(2)
            + self.global_presence(global_features).flatten(1)
            - 8
        )
        return self.decoder(context, normalise_channels(early)), presence, self.embedder(deep, context)

    def forward(self, early: Tensor, deep: Tensor, summary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tensors of `OUTPUT_NAMES`. Presence and objectness are probabilities."""
        pixel_features, presence, embedding = self.compute_features(early, deep, summary)
        logits = self.classify(pixel_features)
        confidence = (compute_calibration_features(logits, presence) * self.calibration).sum(2).sigmoid()
        return logits, confidence, self.objectness(pixel_features)[:, 0].sigmoid(), embedding


def compute_calibration_features(logits: Tensor, presence: Tensor) -> Tensor:
    """Return (N, K, 4) features: the presence logit, the mask's peak and area, and a constant 1."""
    # A stride of 2 is as informative and takes a quarter of the time.
    probabilities = logits[:, :, ::2, ::2].flatten(2).softmax(1)
    peak = probabilities.amax(2).clamp(1e-4, 1 - 1e-4)
    area = probabilities.mean(2) + 1e-4
    return torch.stack([presence, (peak / (1 - peak)).log(), area.log(), torch.ones_like(area)], dim=2)
