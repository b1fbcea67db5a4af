"""SigLIP 2 base (Tschannen et al., 2025), with parameters named as in the published checkpoint.

The modules are shaped for ONNX Runtime's dynamic int8 quantisation, which uses one scale per tensor.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from segsearch.vision.siglip import GRID_SIDE, MAX_TEXT_TOKENS

WIDTH = 768
HEAD_COUNT = 12
DEPTH = 12
PATCH_SIZE = 16
MERGED_TOKEN_COUNTS = {5: 32, 7: 32, 9: 32}
"""Tokens that each block removes by merging. Merging in earlier blocks loses more per millisecond saved."""


Linear = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Has the signature and result of `functional.linear`."""


def apply_scaled_linear(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Scale each token to a maximum of 1 for the product, so that outliers do not set the int8 scale."""
    scales = tokens.abs().amax(dim=-1, keepdim=True) + 1e-3
    return (tokens / scales) @ weight.T * scales + bias


def apply_unquantised_linear(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Put `weight` on the left of the product, which the quantiser then skips."""
    return (weight @ tokens.mT).mT + bias


def apply_layers(linear: Linear, tokens: Tensor, layers: Sequence[nn.Module]) -> Tensor:
    """Apply `layers` in one product, and concatenate their outputs."""
    weight, bias = map(torch.cat, zip(*(layer.parameters() for layer in layers), strict=True))
    return linear(tokens, weight, bias)


def merge_tokens(tokens: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Merge `count` even tokens into their nearest odd tokens (Bolya et al., 2023), by Ward's distance.

    `sizes` (N, 1, tokens) has each token's patch count. Return the remaining tokens, their sizes, and the
    new index of each input token.
    """
    # The division keeps squared distances within the range of fp16.
    sources, targets = tokens[:, 0::2] / 16, tokens[:, 1::2].mT / 16
    distances = sources.square().sum(2, keepdim=True) + targets.square().sum(1, keepdim=True)
    costs = (distances - 2 * (sources @ targets)) / (1 / sizes[..., 0::2].mT + 1 / sizes[..., 1::2])
    min_costs, nearest = costs.min(dim=2)
    selected = min_costs.topk(count, largest=False).indices
    positions = torch.arange(tokens.shape[1]).expand(tokens.shape[0], -1)
    destinations = positions.scatter(1, 2 * selected, 2 * nearest.gather(1, selected) + 1)
    new_indexes = ((destinations == positions).long().cumsum(1) - 1).gather(1, destinations)
    members = (torch.arange(tokens.shape[1] - count)[:, None] == new_indexes[:, None]) * sizes
    new_sizes = members.sum(2, keepdim=True)
    return members / new_sizes @ tokens, new_sizes.mT, new_indexes


def build_mlp() -> nn.ModuleDict:
    return nn.ModuleDict({"fc1": nn.Linear(WIDTH, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, WIDTH)})


class PositionEmbedding(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(length, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.weight


class Block(nn.Module):
    def __init__(self, linear: Linear = apply_scaled_linear) -> None:
        super().__init__()
        self.attention_linear = self.mlp_linear = linear
        self.layer_norm1 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.self_attn = nn.ModuleDict({f"{x}_proj": nn.Linear(WIDTH, WIDTH) for x in ("q", "k", "v", "out")})
        self.layer_norm2 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.mlp = build_mlp()

    def apply_attention(self, tokens: Tensor, sizes: Tensor | None = None) -> Tensor:
        """A token of size n receives as much attention as n copies of it."""
        *input_layers, output_layer = self.self_attn.values()
        joined = apply_layers(self.attention_linear, self.layer_norm1(tokens), input_layers)
        query, key, value = torch.unflatten(joined, 2, (3 * HEAD_COUNT, -1)).transpose(1, 2).chunk(3, dim=1)
        logits = query @ key.mT * (WIDTH // HEAD_COUNT) ** -0.5
        weights = (logits if sizes is None else logits + sizes.log()[:, None]).softmax(-1)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        return tokens + apply_layers(self.attention_linear, attended, [output_layer])

    def apply_mlp(self, tokens: Tensor) -> Tensor:
        hidden = apply_layers(self.mlp_linear, self.layer_norm2(tokens), [self.mlp["fc1"]])
        hidden = functional.gelu(hidden, approximate="tanh")
        return tokens + apply_layers(self.mlp_linear, hidden, [self.mlp["fc2"]])


class VisionEncoder(nn.Module):
    """If `is_reference`, the published network: without token merging or changes for quantisation."""

    def __init__(self, *, is_reference: bool = False) -> None:
        super().__init__()
        self.merged_token_counts = {} if is_reference else MERGED_TOKEN_COUNTS
        self.embeddings = nn.ModuleDict({"patch_embedding": nn.Conv2d(3, WIDTH, PATCH_SIZE, PATCH_SIZE)})
        self.embeddings["position_embedding"] = PositionEmbedding(GRID_SIDE**2)
        self.blocks = [Block(functional.linear) if is_reference else Block() for _ in range(DEPTH)]
        if not is_reference:
            # In int8, the first attention triples the error of images with a white background.
            self.blocks[0].attention_linear = apply_unquantised_linear
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(self.blocks)})
        self.post_layernorm = nn.LayerNorm(WIDTH, eps=1e-6)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return one token per patch, in row-major order. Merged patches share a token."""
        tokens = self.embeddings["patch_embedding"](pixels).flatten(2).mT
        tokens = self.embeddings["position_embedding"](tokens)
        # Reversing the odd rows makes even and odd tokens a checkerboard. The permutation is its own inverse.
        order = torch.tensor(
            [GRID_SIDE * y + x for y in range(GRID_SIDE) for x in range(GRID_SIDE)[:: -1 if y % 2 else 1]]
        )
        tokens, token_indexes, sizes = tokens.index_select(1, order), order.expand(pixels.shape[0], -1), None
        for depth, block in enumerate(self.blocks):
            tokens = block.apply_attention(tokens, sizes)
            if count := self.merged_token_counts.get(depth):
                sizes = torch.ones_like(tokens[..., :1].mT) if sizes is None else sizes
                tokens, sizes, new_indexes = merge_tokens(tokens, sizes, count)
                token_indexes = new_indexes.gather(1, token_indexes)
            tokens = block.apply_mlp(tokens)
        normalised: Tensor = self.post_layernorm(tokens)
        return normalised.gather(1, token_indexes[..., None].expand(-1, -1, WIDTH))


class PoolingHead(nn.Module):
    """The checkpoint's attention pooling, once per row of `log_weights`."""

    def __init__(self) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEAD_COUNT)
        self.layernorm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.mlp = build_mlp()

    def forward(self, log_weights: Tensor, logit_scales: Tensor, tokens: Tensor) -> Tensor:
        """Row m attends by `logit_scales[:, m] * logits + log_weights[:, m]`. Return (N, rows, WIDTH).

        The key and value projections are linear, so they are applied to the query and to the pooled tokens
        instead of to every token. The key bias cancels in the softmax.
        """
        query_weight, key_weight, value_weight = self.attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attention.in_proj_bias.chunk(3)
        query = functional.linear(self.probe, query_weight, query_bias).view(HEAD_COUNT, 1, -1)
        directions = (query @ key_weight.view(HEAD_COUNT, -1, WIDTH))[:, 0] * (WIDTH // HEAD_COUNT) ** -0.5
        logits = (tokens @ directions.T).mT[:, :, None] * logit_scales[:, None, :, None]
        pooled = (logits + log_weights[:, None]).softmax(-1) @ tokens[:, None]
        values = pooled @ value_weight.view(HEAD_COUNT, -1, WIDTH).mT
        attended: Tensor = self.attention.out_proj(values.transpose(1, 2).flatten(2) + value_bias)
        hidden = functional.gelu(self.mlp["fc1"](self.layernorm(attended)), approximate="tanh")
        residual: Tensor = self.mlp["fc2"](hidden)
        return attended + residual


class TextEncoder(nn.Module):
    """The text tower without its token table, which is read from disk at run time."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.ModuleDict({"position_embedding": PositionEmbedding(MAX_TEXT_TOKENS)})
        self.blocks = [Block() for _ in range(DEPTH)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(self.blocks)})
        self.final_layer_norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, token_embeddings: Tensor) -> Tensor:
        tokens = self.embeddings["position_embedding"](token_embeddings)
        for block in self.blocks:
            tokens = block.apply_attention(tokens)
            # Only the last position is pooled.
            tokens = block.apply_mlp(tokens[:, -1:] if block is self.blocks[-1] else tokens)
        return apply_layers(apply_scaled_linear, self.final_layer_norm(tokens), [self.head])[:, 0]
