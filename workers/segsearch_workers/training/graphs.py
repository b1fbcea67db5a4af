"""ONNX export of torch modules. Run as a module, it regenerates the bundled graphs."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from segsearch.vision.backbones import BACKBONES, SIGLIP_POOLING, SIGLIP_REFERENCE, SIGLIP_TEXT, SIGLIP_VISION
from segsearch.vision.siglip import GRID_SIDE, INPUT_SIZE, MAX_TEXT_TOKENS
from segsearch_workers.training import siglip
from segsearch_workers.training.dinov2 import Dinov2
from segsearch_workers.training.resnet import ResNet

ARCHITECTURES: Mapping[str, Callable[[], nn.Module]] = {
    "dinov2-small": Dinov2,
    "resnet50": partial(ResNet, 50),
    "resnet101": partial(ResNet, 101),
    "resnet50-atrous": partial(ResNet, 50, atrous=True),
    "resnet101-atrous": partial(ResNet, 101, atrous=True),
}


def write_graph(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    path: Path,
    weights: Mapping[str, Tensor] | None = None,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Export `module`, with `weights` as static inputs. By default all axes but channels are dynamic."""
    weights = weights or {}
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for name, example in inputs.items():
        axes = dynamic_axes[name] if dynamic_axes else {*range(example.ndim)} - {1}
        shapes[example] = dict.fromkeys(axes, Dim.DYNAMIC)
    examples = (*inputs.values(), *weights.values())
    # The exporter logs each missing torchvision operator, although these graphs use none.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=[*inputs, *weights],
            output_names=list(output_names),
            dynamic_shapes=shapes.dynamic_shapes(module, examples),  # type: ignore[no-untyped-call]
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # Metadata contains stack traces, which include paths on the exporting machine.
    for element in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        element.ClearField("metadata_props")
    graph.ClearField("metadata_props")
    graph.ClearField("value_info")
    onnx.save(model, path)


class WeightsAsInputs(nn.Module):
    """Wrapper that takes a module's weights after its inputs, so that the exported graph contains none."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.call = partial(torch.func.functional_call, module.eval())
        self.names = names

    def forward(self, *tensors: Tensor) -> object:
        inputs, weights = tensors[: -len(self.names)], tensors[-len(self.names) :]
        return self.call(dict(zip(self.names, weights, strict=True)), inputs)


def write_weightless_graph(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    path: Path,
    weight_prefix: str = "",
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Export `module` with one input per weight, named as in the checkpoint after `weight_prefix`."""
    state = {key: value for key, value in module.state_dict().items() if value.is_floating_point()}
    weights = {weight_prefix + key: value for key, value in state.items()}
    write_graph(WeightsAsInputs(module, list(state)), inputs, output_names, path, weights, dynamic_axes)


def write_siglip_vision_graph(encoder: siglip.VisionEncoder, path: Path) -> None:
    inputs = {"pixels": torch.zeros(2, 3, *INPUT_SIZE)}
    write_weightless_graph(encoder, inputs, ["tokens"], path, "vision_model.", {"pixels": [0]})


def write_siglip_graphs() -> None:
    write_siglip_vision_graph(siglip.VisionEncoder(), SIGLIP_VISION.graph_path)
    write_siglip_vision_graph(siglip.VisionEncoder(is_reference=True), SIGLIP_REFERENCE.graph_path)
    write_weightless_graph(
        siglip.PoolingHead(),
        {
            "log_weights": torch.zeros(2, 5, GRID_SIDE**2),
            "logit_scales": torch.zeros(2, 5),
            "tokens": torch.zeros(2, GRID_SIDE**2, siglip.WIDTH),
        },
        ["vectors"],
        SIGLIP_POOLING.graph_path,
        "vision_model.head.",
        {"log_weights": [0, 1], "logit_scales": [0, 1], "tokens": [0]},
    )
    write_weightless_graph(
        siglip.TextEncoder(),
        {"token_embeddings": torch.zeros(2, MAX_TEXT_TOKENS, siglip.WIDTH)},
        ["vector"],
        SIGLIP_TEXT.graph_path,
        "text_model.",
        {"token_embeddings": [0]},
    )


if __name__ == "__main__":
    for backbone in BACKBONES.values():
        write_weightless_graph(
            ARCHITECTURES[backbone.name](),
            {"pixels": torch.zeros(2, 3, 210, 280)},
            ["early", "deep", "summary"],
            backbone.graph_path,
        )
    write_siglip_graphs()
