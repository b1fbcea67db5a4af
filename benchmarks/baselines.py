"""Ingest baselines on ONNX Runtime in fp32. ResNet weights are random, which does not affect timing."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from segsearch.vision.backbones import BACKBONES, SIGLIP_POOLING, SIGLIP_REFERENCE, SIGLIP_VISION
from segsearch.vision.graph_builder import build_graph
from segsearch.vision.manifest import read_manifest
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.preprocessing import preprocess_image, select_input_size
from segsearch.vision.registry import find_model_directory, get_model_info
from segsearch.vision.siglip import GRID_SIDE, INPUT_SIZE, preprocess_siglip_image
from segsearch_workers.training.graphs import ARCHITECTURES, write_graph
from segsearch_workers.training.head import build_pointwise_conv, build_separable_conv, resize_like

import onnxruntime  # isort: skip  # After segsearch.vision, which turns off telemetry.

CORE_COUNT = os.cpu_count() or 1
SEGMENTER_SIDE_PIXELS = 513


class PaperHead(nn.Module):
    """DeepLabV3+ at its published width, in the cheaper variant with separable convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [build_pointwise_conv(2048, 256), *(build_separable_conv(2048, 256, r) for r in (6, 12, 18))]
        )
        self.image_pooling = build_pointwise_conv(2048, 256)
        self.project = build_pointwise_conv(5 * 256, 256)
        self.detail = build_pointwise_conv(256, 48)
        self.refine = nn.Sequential(
            build_separable_conv(256 + 48, 256), build_separable_conv(256, 256), nn.Conv2d(256, 21, 1)
        )

    def forward(self, early: Tensor, deep: Tensor, summary: Tensor) -> Tensor:
        scales = [branch(deep) for branch in self.branches]
        pooled = self.image_pooling(summary[:, :, None, None]).expand_as(scales[0])
        context = self.project(torch.cat([*scales, pooled], dim=1))
        logits: Tensor = self.refine(torch.cat([resize_like(context, early), self.detail(early)], dim=1))
        return logits


def measure_paper_throughput(files: Sequence[Path], directory: Path) -> float:
    """Time only the models: no decoding, masks or index. Uses 1.5 crops per image, VOC's mean class count."""
    example_inputs = {"early": torch.zeros(2, 256, 25, 33), "deep": torch.zeros(2, 2048, 7, 9)}
    write_graph(
        PaperHead(), example_inputs | {"summary": torch.zeros(2, 2048)}, ["logits"], directory / "head.onnx"
    )
    graphs = [
        write_backbone_graph("resnet101-atrous", directory),
        directory / "head.onnx",
        write_backbone_graph("resnet101", directory),
    ]
    inputs = []
    for index, file in enumerate(files[: 6 * CORE_COUNT]):
        with Image.open(file) as image:
            width, height = (round(side * SEGMENTER_SIDE_PIXELS / max(image.size)) for side in image.size)
            crops = np.stack([preprocess_image(image, (224, 224))] * (1 + index % 2))
            inputs.append((preprocess_image(image, (width, height))[None], crops))

    def process_image(sessions: Sequence[onnxruntime.InferenceSession], index: int) -> None:
        encoder, head, embedder = sessions
        pixels, crops = inputs[index]
        early, deep, summary = encoder.run(None, {"pixels": pixels})
        head.run(None, {"early": early, "deep": deep, "summary": summary})
        embedder.run(["summary"], {"pixels": crops})

    return measure_best_throughput(graphs, process_image, len(inputs))


def measure_resnet50_throughput(files: Sequence[Path], directory: Path) -> float:
    """Time decoding, resizing and embedding, as in whole-image search."""

    def process_image(sessions: Sequence[onnxruntime.InferenceSession], index: int) -> None:
        with Image.open(files[index]) as image:
            image.draft("RGB", (224, 224))
            sessions[0].run(["summary"], {"pixels": preprocess_image(image, (224, 224))[None]})

    return measure_best_throughput(
        [write_backbone_graph("resnet50", directory)], process_image, min(len(files), 50 * CORE_COUNT)
    )


def measure_siglip_throughput(files: Sequence[Path]) -> float:
    """Time decoding, resizing and embedding with SigLIP 2 as published."""
    attention_inputs = {
        "log_weights": np.zeros((1, 1, GRID_SIDE**2), np.float32),
        "logit_scales": np.ones((1, 1), np.float32),
    }

    def process_image(sessions: Sequence[onnxruntime.InferenceSession], index: int) -> None:
        with Image.open(files[index]) as image:
            image.draft("RGB", INPUT_SIZE)
            [tokens] = sessions[0].run(None, {"pixels": preprocess_siglip_image(image)[None]})
        sessions[1].run(None, attention_inputs | {"tokens": tokens})

    graphs = [Runtime().get_graph_path(network) for network in (SIGLIP_REFERENCE, SIGLIP_POOLING)]
    return measure_best_throughput(graphs, process_image, min(len(files), 25 * CORE_COUNT))


def measure_network_throughput(files: Sequence[Path], model: str) -> float:
    """Time only the segmenter of `model` and, if it has one, its SigLIP 2 vision tower."""
    segmenter = read_manifest(find_model_directory(model)).segmenter
    backbone = BACKBONES[segmenter.backbone]
    graphs = [Runtime().get_graph_path(backbone), segmenter.graph]
    if get_model_info(model).has_text_encoder:
        graphs.append(Runtime().get_graph_path(SIGLIP_VISION))
    inputs = []
    for file in files[: 25 * CORE_COUNT]:
        with Image.open(file) as image:
            pixels = preprocess_image(image, select_input_size(image.size, backbone.cell_size))
            inputs.append((pixels[None], preprocess_siglip_image(image)[None]))

    def process_image(sessions: Sequence[onnxruntime.InferenceSession], index: int) -> None:
        early, deep, summary = sessions[0].run(None, {"pixels": inputs[index][0]})
        sessions[1].run(None, {"early": early, "deep": deep, "summary": summary})
        for session in sessions[2:]:
            session.run(None, {"pixels": inputs[index][1]})

    return measure_best_throughput(graphs, process_image, len(inputs))


def measure_best_throughput(
    graphs: Sequence[Path],
    process_image: Callable[[Sequence[onnxruntime.InferenceSession], int], None],
    image_count: int,
) -> float:
    """Return images per second, with one image per core or all cores on one image, whichever is faster."""
    rates = []
    for thread_count in {1, CORE_COUNT}:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        # Stop threads spinning when their graph finishes, to free the cores for the next graph.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions = [onnxruntime.InferenceSession(graph, options) for graph in graphs]
        process_image(sessions, 0)
        start = time.perf_counter()
        with ThreadPoolExecutor(CORE_COUNT // thread_count) as pool:
            list(pool.map(process_image, [sessions] * image_count, range(image_count)))
        rates.append(image_count / (time.perf_counter() - start))
    return max(rates)


def write_backbone_graph(name: str, directory: Path) -> Path:
    weights, graph = directory / f"{name}.safetensors", directory / f"{name}.onnx"
    save_file(ARCHITECTURES[name]().state_dict(), weights)
    build_graph(BACKBONES[name].graph_path, weights, "fp32", graph)
    return graph
