"""Model directories, with a minimal ONNX segmenter whose three classes are the RGB channels."""

import json
import shutil

import onnx
import pytest
from PIL import Image

from segsearch.errors import ModelUnavailable
from segsearch.vision.model import load_model
from segsearch.vision.registry import find_model_directory, get_model_info
from tests.vision.samples import to_working_copy

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
colours (float[1, 3, 240, 320] image) => (float[1, 3, 240, 320] scores) { scores = Add(image, image) }
"""


def write_model(directory, classes="Tomato\nbackground\nSky\n", vectors="dinov2-small", **overrides):
    onnx.save(onnx.parser.parse_model(GRAPH), directory / "colours.onnx")
    (directory / "classes.txt").write_text(classes)
    segmenter = {"graph": "colours.onnx", "classes": "classes.txt", "size": [320, 240]} | overrides
    (directory / "model.json").write_text(json.dumps({"segmenter": segmenter, "vectors": vectors}))
    return str(directory)


@pytest.mark.parametrize(
    ("vectors", "dimensions"),
    [
        ("dinov2-small", 256),
        ({"kind": "pooled", "backbone": "dinov2-small"}, 768),
        ("resnet50", 2048),
        ("siglip2-base", 640),
    ],
)
def test_model_directory_provides_segmenter_and_classes(tmp_path, vectors, dimensions):
    model = load_model(write_model(tmp_path, vectors=vectors))
    assert (model.info.concepts, model.info.scenery) == (("tomato", "sky"), ("sky",))
    image = Image.new("RGB", (640, 480), "lime")
    image.paste("red", (160, 120, 320, 240))
    [analysis] = model.analyse_images([to_working_copy(image)])
    [region] = analysis.regions
    assert region.concept == "tomato"
    assert region.box == pytest.approx((160, 120, 320, 240), abs=4)
    assert region.vector.shape == (model.info.dimensions,) == (dimensions,)


def test_segmenter_without_embedding_splits_connected_components(tmp_path):
    model = load_model(write_model(tmp_path, classes="tomato\nobject\nsky\n"))
    assert model.info.concepts == ("tomato", "sky")
    image = Image.new("RGB", (640, 480), "lime")
    image.paste("red", (40, 40, 120, 120))
    image.paste("red", (320, 120, 480, 240))
    [analysis] = model.analyse_images([to_working_copy(image)])
    assert [region.concept for region in analysis.regions] == ["tomato", "tomato"]
    assert [region.box[0] for region in analysis.regions] == pytest.approx([320, 40], abs=4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"graph": "missing.onnx"}, "segmenter.graph: file .* does not exist"),
        ({"graph": "classes.txt"}, "cannot load"),
        ({"size": None}, 'exactly one of "size"'),
        ({"size": [100, 100]}, "does not accept the input"),
        ({"treshold": 0.4}, "segmenter.treshold"),
        ({"scenery": ["sea"]}, "missing from its class list: sea"),
        ({"thresholds": {"Sea": 0.5}}, "missing from its class list: sea"),
        ({"thresholds": {"sky": 2}}, "segmenter.thresholds.sky"),
        ({"classes": "tomato\nsky\n"}, "lists 2 classes"),
        ({"classes": ""}, "names no concept"),
        ({"vectors": {"kind": "crops", "backbone": "vgg"}}, "'vgg' is not one of"),
    ],
)
def test_invalid_model_directory_raises_with_cause(tmp_path, overrides, message):
    with pytest.raises(ModelUnavailable, match=message):
        load_model(write_model(tmp_path, **overrides))


def test_unknown_model_error_lists_available_models(tmp_path):
    with pytest.raises(ModelUnavailable, match="dinov2-small, resnet101, resnet50, siglip2-base"):
        get_model_info("resnet18")
    with pytest.raises(ModelUnavailable, match=r"model\.json"):
        get_model_info(str(tmp_path))


def test_model_id_depends_on_content_not_path(tmp_path):
    copied_directory = shutil.copytree(find_model_directory("dinov2-small"), tmp_path / "copy")
    assert get_model_info(str(copied_directory)).id == get_model_info("dinov2-small").id
    with (copied_directory / "segmenter.onnx").open("ab") as file:
        file.write(b"\0")
    names = (str(copied_directory), "dinov2-small", "resnet50", "resnet101", "siglip2-base")
    assert len({get_model_info(name).id for name in names}) == len(names)


def test_bundled_graphs_contain_no_source_paths():
    graphs = list(find_model_directory("dinov2-small").parents[1].rglob("*.onnx"))
    assert graphs
    assert [graph.name for graph in graphs if b'.py"' in graph.read_bytes()] == []
