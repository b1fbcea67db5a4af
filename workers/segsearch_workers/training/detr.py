"""DETR (Carion et al., 2020) for inference, with parameters named as in its Hugging Face checkpoint."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from segsearch_workers.training.resnet import ResNet

HIDDEN_SIZE = 256
HEAD_COUNT = 8
LAYER_COUNT = 6
QUERY_COUNT = 100
CLASS_COUNT = 92
"""COCO's category ids, then "no object"."""

KEY_PREFIX_MAP = {
    "model.backbone.conv_encoder.model.": "resnet.",
    "model.encoder.layers.": "encoder.",
    "model.decoder.layers.": "decoder.",
    "model.decoder.": "",
    "model.": "",
    "bbox_predictor.layers.": "box_layers.",
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for _ in range(4)
        )

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        projections = self.q_proj(queries), self.k_proj(keys), self.v_proj(values)
        q, k, v = (projection.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for projection in projections)
        attended = functional.scaled_dot_product_attention(q, k, v)
        result: Tensor = self.out_proj(attended.transpose(1, 2).flatten(2))
        return result


class TransformerLayer(nn.Module):
    """Adds position embeddings to queries and keys only. A decoder layer also attends to `memory`."""

    def __init__(self, *, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(HIDDEN_SIZE)
        if is_decoder:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(HIDDEN_SIZE)
        self.fc1, self.fc2 = nn.Linear(HIDDEN_SIZE, 2048), nn.Linear(2048, HIDDEN_SIZE)
        self.final_layer_norm = nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, tokens: Tensor, position_embeddings: Tensor, *memory: Tensor) -> Tensor:
        tokens = self.self_attn_layer_norm(
            tokens + self.self_attn(tokens + position_embeddings, tokens + position_embeddings, tokens)
        )
        if memory:
            tokens = self.encoder_attn_layer_norm(
                tokens + self.encoder_attn(tokens + position_embeddings, *memory)
            )
        result: Tensor = self.final_layer_norm(tokens + self.fc2(self.fc1(tokens).relu()))
        return result


class Detr(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNet(50)
        self.input_projection = nn.Conv2d(2048, HIDDEN_SIZE, 1)
        self.encoder = nn.ModuleList(TransformerLayer(is_decoder=False) for _ in range(LAYER_COUNT))
        self.decoder = nn.ModuleList(TransformerLayer(is_decoder=True) for _ in range(LAYER_COUNT))
        self.query_position_embeddings = nn.Embedding(QUERY_COUNT, HIDDEN_SIZE)
        self.layernorm = nn.LayerNorm(HIDDEN_SIZE)
        self.class_labels_classifier = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)
        self.box_layers = nn.ModuleList(
            nn.Linear(HIDDEN_SIZE, outputs) for outputs in (HIDDEN_SIZE, HIDDEN_SIZE, 4)
        )

    @classmethod
    def from_pretrained(cls, checkpoint: Mapping[str, Tensor]) -> Self:
        def rename_key(name: str) -> str:
            prefix = next((prefix for prefix in KEY_PREFIX_MAP if name.startswith(prefix)), "")
            return KEY_PREFIX_MAP.get(prefix, "") + name.removeprefix(prefix)

        detr = cls()
        detr.load_state_dict({rename_key(name): tensor for name, tensor in checkpoint.items()})
        return detr.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's class probabilities and its box (x0, y0, x1, y1), normalised to 0-1."""
        features = self.input_projection(self.resnet(pixels)[1])
        memory, position_embeddings = (
            features.flatten(2).transpose(1, 2).float(),
            build_position_embeddings(*features.shape[2:]),
        )
        for layer in self.encoder:
            memory = layer(memory, position_embeddings)
        hidden = torch.zeros(len(pixels), QUERY_COUNT, HIDDEN_SIZE)
        for layer in self.decoder:
            hidden = layer(
                hidden, self.query_position_embeddings.weight, memory + position_embeddings, memory
            )
        hidden = self.layernorm(hidden)
        fc1, fc2, fc3 = self.box_layers
        centres, sizes = fc3(fc2(fc1(hidden).relu()).relu()).float().sigmoid().chunk(2, dim=2)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=2).clamp(0, 1)
        return self.class_labels_classifier(hidden).float().softmax(2), boxes


def build_position_embeddings(rows: int, columns: int) -> Tensor:
    """Return (cells, HIDDEN_SIZE) sines and cosines of each cell's row, then of its column."""
    y, x = (torch.arange(1, count + 1) * 2 * math.pi / count for count in (rows, columns))
    angles = torch.cartesian_prod(y, x)[..., None] / 10000 ** torch.arange(0, 1, 4 / HIDDEN_SIZE)
    return torch.stack([angles.sin(), angles.cos()], dim=3).flatten(1)
