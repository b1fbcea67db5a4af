"""Build a runnable ONNX model from a network's graph and weights.

`graph_cache` runs this module in a subprocess, so that a server retains neither its imports nor its
memory.
"""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors import safe_open


def build_graph(graph_path: Path, weights_path: Path, precision: str, output_path: Path) -> None:
    """Write a runnable model to `output_path` atomically. `precision` is "fp32", "fp16" or "int8"."""
    with TemporaryDirectory(dir=output_path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / "draft.onnx"
        _fold_constants(_embed_weights(graph_path, weights_path), temporary_path)
        if precision == "int8":
            # 7-bit weights cannot saturate on a CPU without VNNI, so all CPUs give the same vectors.
            quantize_dynamic(
                onnx.load(temporary_path),
                temporary_path,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,
            )
        elif precision == "fp16":
            onnx.save(convert_float_to_float16(onnx.load(temporary_path), keep_io_types=True), temporary_path)
        temporary_path.replace(output_path)


def _embed_weights(graph_path: Path, weights_path: Path) -> onnx.ModelProto:
    """Replace each graph input that has a dot in its name with the checkpoint tensor of that name."""
    model = onnx.load(graph_path)
    with safe_open(weights_path, "numpy") as weights:
        shapes = {name: tuple(weights.get_slice(name).get_shape()) for name in weights.offset_keys()}
        for graph_input in [item for item in model.graph.input if "." in item.name]:
            shape = tuple(axis.dim_value for axis in graph_input.type.tensor_type.shape.dim)
            if shapes.get(graph_input.name) != shape:
                raise ValueError(f"the file has no tensor {graph_input.name} of shape {shape}")
            tensor = weights.get_tensor(graph_input.name).astype("float32", copy=False)
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor, graph_input.name))
            model.graph.input.remove(graph_input)
    return model


def _fold_constants(model: onnx.ModelProto, output_path: Path) -> None:
    """Optimise `model` at the basic level, which emits only standard operators and suits any provider."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output_path)
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    build_graph(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
