"""DINOv2-S (Oquab et al., 2023), with parameters named as in the published checkpoint."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HIDDEN_SIZE = 384
HEAD_COUNT = 6
BLOCK_COUNT = 12
PATCH_SIZE = 14
PRETRAINED_GRID_SIZE = 37
EARLY_DEPTH = 3


def build_resampling_matrix(length: int) -> Tensor:
    """Return the bicubic resampling matrix for one axis. ONNX Runtime's resize would add 20% to a pass."""
    identity = torch.eye(PRETRAINED_GRID_SIZE)[None, None]
    matrix: Tensor = functional.interpolate(identity, size=(length, PRETRAINED_GRID_SIZE), mode="bicubic")
    return matrix[0, 0]


class Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, HIDDEN_SIZE))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID_SIZE**2, HIDDEN_SIZE))
        self.patch_embeddings = nn.ModuleDict(
            {"projection": nn.Conv2d(3, HIDDEN_SIZE, PATCH_SIZE, PATCH_SIZE)}
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token (N, 1, C) and the patches (N, C, rows, columns)."""
        patches = self.patch_embeddings["projection"](pixels)
        grid = self.position_embeddings[:, 1:].mT.reshape(
            1, HIDDEN_SIZE, PRETRAINED_GRID_SIZE, PRETRAINED_GRID_SIZE
        )
        # `grid` is the left operand because the quantiser treats a constant right operand as layer weights.
        positions = build_resampling_matrix(patches.shape[2]) @ (
            grid @ build_resampling_matrix(patches.shape[3]).mT
        )
        token = self.cls_token + self.position_embeddings[:, :1]
        return token.expand(pixels.shape[0], -1, -1), patches + positions


def apply_scaled_linear(layer: nn.Module, tokens: Tensor, scale: Tensor) -> Tensor:
    """Apply `layer` with `scale` folded into its weights, so a runtime scales once for all images."""
    weight, bias = layer.parameters()
    return functional.linear(tokens, weight * scale[:, None], bias * scale)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {name: nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for name in ("query", "key", "value")}
        )
        self.output = nn.ModuleDict({"dense": nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)})

    def forward(self, tokens: Tensor, scale: Tensor) -> Tensor:
        weights, biases = zip(*(layer.parameters() for layer in self.attention.values()), strict=True)
        qkv = functional.linear(tokens, torch.cat(weights), torch.cat(biases))
        query, key, value = torch.unflatten(qkv, 2, (3 * HEAD_COUNT, -1)).transpose(1, 2).chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return apply_scaled_linear(self.output["dense"], attended.transpose(1, 2).flatten(2), scale)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(HIDDEN_SIZE, eps=1e-6)
        self.attention = Attention()
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(HIDDEN_SIZE)})
        self.norm2 = nn.LayerNorm(HIDDEN_SIZE, eps=1e-6)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE), "fc2": nn.Linear(4 * HIDDEN_SIZE, HIDDEN_SIZE)}
        )
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(HIDDEN_SIZE)})

    def forward(self, tokens: Tensor) -> Tensor:
        attended: Tensor = self.attention(self.norm1(tokens), self.layer_scale1["lambda1"])
        tokens = tokens + attended
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens + apply_scaled_linear(self.mlp["fc2"], hidden, self.layer_scale2["lambda1"])


class Dinov2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = nn.ModuleDict({"layer": nn.Sequential(*(Block() for _ in range(BLOCK_COUNT)))})
        self.layernorm = nn.LayerNorm(HIDDEN_SIZE, eps=1e-6)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return an early block's patches, the last block's patches, and the class token."""
        token, patches = self.embeddings(pixels)
        tokens = torch.cat([token, patches.flatten(2).mT], dim=1)
        for depth, block in enumerate(self.encoder["layer"].children(), start=1):
            tokens = block(tokens)
            if depth == EARLY_DEPTH:
                early = tokens
        deep = self.layernorm(tokens)
        return early[:, 1:].mT.reshape(patches.shape), deep[:, 1:].mT.reshape(patches.shape), deep[:, 0]
