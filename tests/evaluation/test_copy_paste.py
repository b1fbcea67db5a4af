from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image

from benchmarks import pasted
from segsearch.errors import InvalidRequest
from segsearch_workers.datasets.copy_paste import Cutout, paste_cutouts
from segsearch_workers.datasets.voc import VocDataset
from tests.evaluation.dataset_fixtures import MODEL, write_lines
from tests.vision.samples import load_image


def write_instance_dataset(directory):
    """Write a VOC dataset in which the cat and motorcycle masks each have a second, tiny instance."""
    for subdirectory in (
        "Annotations",
        "JPEGImages",
        "SegmentationObject",
        "ImageSets/Main",
        "ImageSets/Segmentation",
    ):
        (directory / subdirectory).mkdir(parents=True)
    boxes = {"cat": (30, 5, 300, 235), "motorcycle": (45, 35, 300, 220)}
    names = [*boxes, "coffee", "person", "rocket"]
    for name in names:
        load_image(name).resize((320, 240)).save(directory / "JPEGImages" / f"{name}.jpg")
    for name, box in boxes.items():
        instance_mask = Image.new("L", (320, 240))
        instance_mask.paste(255, (0, 0, 20, 240))
        instance_mask.paste(2, (310, 0, 320, 10))
        instance_mask.paste(1, box)
        instance_mask.save(directory / "SegmentationObject" / f"{name}.png")
    write_lines(directory / "ImageSets/Main/test.txt", names)
    write_lines(directory / "ImageSets/Segmentation/test.txt", boxes)
    return directory


def test_composite_pixels_match_cutout_masks(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("red", "lime", "blue"):
        Image.new("RGB", tuple(rng.integers(100, 300, 2)), name).save(tmp_path / f"{name}.png")
    triangle_mask = np.tri(45, 60, dtype=bool)
    for _ in range(20):
        cutouts = [Cutout(tmp_path / "red.png", triangle_mask), Cutout(tmp_path / "lime.png", ~triangle_mask)]
        composite = paste_cutouts(cutouts, tmp_path / "blue.png", rng)
        channels = np.asarray(Image.open(BytesIO(composite.jpeg))).argmax(axis=2)
        expected = np.select(composite.masks, [0, 1], 2)
        assert composite.masks[1].any()
        assert (channels == expected).mean() > 0.97


def test_paste_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (200, 100)).save(path := tmp_path / "rotated.jpg", exif=exif)
    composite = paste_cutouts([Cutout(path, np.ones((20, 10), bool))], path, np.random.default_rng(0))
    assert Image.open(BytesIO(composite.jpeg)).size == (100, 200)


def test_cutouts_exclude_tiny_instances_and_unlabelled_pixels(tmp_path):
    dataset = VocDataset(write_instance_dataset(tmp_path))
    assert [cutout.image_path.stem for cutout in pasted.iter_ground_truth_cutouts(dataset, "test", 0.05)] == [
        "cat",
        "motorcycle",
    ]
    (tmp_path / "SegmentationObject" / "cat.png").unlink()
    with pytest.raises(InvalidRequest, match=r"cat\.png"):
        list(pasted.iter_ground_truth_cutouts(dataset, "test", 0.05))


def test_benchmark_retrieves_pasted_objects_in_both_directions(tmp_path):
    report = pasted.run(write_instance_dataset(tmp_path), others=2, model=MODEL, peer="")
    assert (report["objects"], report["other_photos"]) == (2, 2)
    for direction in report[MODEL].values():
        assert direction["by_box"] == {"queries": 2, "r@1": 1, "r@10": 1}
    with pytest.raises(SystemExit, match="over 3 other images"):
        pasted.run(tmp_path, others=3)
