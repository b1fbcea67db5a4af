"""Run ONNX graphs on a device. Only this module selects providers, threads, precision and batching."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from segsearch.errors import ModelUnavailable
from segsearch.settings import Device
from segsearch.vision.backbones import Network
from segsearch.vision.graph_cache import Precision, get_or_build_graph
from segsearch.vision.preprocessing import Floats

Arrays = Mapping[str, Floats]

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
GPU_BATCH_SIZE = 32


class OnnxSession:
    """A loaded ONNX graph. Thread-safe."""

    def __init__(self, session: onnxruntime.InferenceSession, batch_size: int) -> None:
        self._session = session
        self.input_names: list[str] = [argument.name for argument in session.get_inputs()]
        self.output_names: list[str] = [argument.name for argument in session.get_outputs()]
        supports_batching = all(argument.shape[:1] != [1] for argument in session.get_inputs())
        self._batch_size = batch_size if supports_batching else 1

    def run(self, samples: Sequence[Arrays], output_names: Sequence[str] = ()) -> list[Arrays]:
        """Return each sample's outputs, batching by shape. Samples and outputs have no batch axis."""
        output_names = output_names or self.output_names
        indexes_by_shape = defaultdict(list)
        for index, sample in enumerate(samples):
            indexes_by_shape[sample[self.input_names[0]].shape].append(index)
        results: dict[int, Arrays] = {}
        for indexes in indexes_by_shape.values():
            for start in range(0, len(indexes), self._batch_size):
                batch = indexes[start : start + self._batch_size]
                feed = {
                    name: _stack_arrays([samples[index][name] for index in batch])
                    for name in self.input_names
                }
                for index, *arrays in zip(batch, *self._session.run(output_names, feed), strict=True):
                    results[index] = dict(zip(output_names, arrays, strict=True))
        return [results[index] for index in range(len(samples))]


def _stack_arrays(arrays: Sequence[Floats]) -> Floats:
    """Stack `arrays` into a batch, without copying if there is only one."""
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


@dataclass(frozen=True)
class Runtime:
    device: Device = "cpu"
    threads: int = 1
    weights_directory: Path | None = None
    """Directory of pretrained weights. If None, they are downloaded from the hub."""

    def __post_init__(self) -> None:
        if PROVIDERS[self.device] not in onnxruntime.get_available_providers():
            raise ModelUnavailable(
                "device=cuda requires CUDAExecutionProvider, which this ONNX Runtime build lacks. "
                "Replace the onnxruntime package with onnxruntime-gpu, or use device=cpu."
            )
        if self.device == "cuda":
            # The dynamic loader does not search the directories where pip installs CUDA and cuDNN.
            onnxruntime.preload_dlls()

    def load_graph(self, graph_path: Path) -> OnnxSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        # Spin-waiting threads starve other work on a machine with few cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        provider = PROVIDERS[self.device]
        try:
            session = onnxruntime.InferenceSession(
                graph_path, options, providers=[provider], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise ModelUnavailable(f"ONNX Runtime cannot load {graph_path}: {error}") from error
        if provider not in session.get_providers():
            raise ModelUnavailable(
                f"{provider} failed to initialise. Check the GPU driver, CUDA and cuDNN, or use device=cpu."
            )
        # Batching is no faster on a CPU, and int8 would share one quantisation scale across the batch.
        return OnnxSession(session, batch_size=GPU_BATCH_SIZE if self.device == "cuda" else 1)

    def load_network(self, network: Network) -> OnnxSession:
        return self.load_graph(self.get_graph_path(network))

    def get_graph_path(self, network: Network) -> Path:
        cpu_precision: Precision = "int8" if network.is_quantised else "fp32"
        precision = "fp16" if self.device == "cuda" else cpu_precision
        return get_or_build_graph(network, precision, self.weights_directory)
