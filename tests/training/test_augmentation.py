import numpy as np
from PIL import Image

from segsearch_workers.datasets.taxonomy import Vocabulary
from segsearch_workers.training.annotations import read_annotations
from segsearch_workers.training.augmentation import generate_augmented_samples

VOCABULARY = Vocabulary(("background", "tomato", "sky"))


def write_rectangle_dataset(directory):
    """Write red rectangles on blue, so that each pixel's colour gives its true class."""
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir()
    for i, box in enumerate([(40, 30, 120, 90), (200, 100, 260, 220)]):
        image, mask = Image.new("RGB", (320, 240), "blue"), Image.new("L", (320, 240), 1)
        image.paste("red", box)
        mask.paste(0, box)
        image.save(directory / "images" / f"{i}.png")
        mask.save(directory / "masks" / f"{i}.png")
    (directory / "classes.txt").write_text("tomato\nsky\n")
    (directory / "train.txt").write_text("0\n1\n")
    return read_annotations(directory, "train", VOCABULARY)


def test_augmented_labels_align_with_pixels(tmp_path):
    samples = list(generate_augmented_samples(write_rectangle_dataset(tmp_path), tmp_path / "made"))
    assert {sample.source for sample in samples} == {"windows", "cut-outs"}
    for sample in samples:
        rendered = sample.view.apply_to(Image.open(sample.view.image_path))
        red, green, _ = np.asarray(rendered.resize(sample.labels.shape[::-1], Image.Resampling.NEAREST)).T
        is_tomato = sample.allowed_classes[sample.labels, 1]
        assert (is_tomato == ((red > 160) & (green < 90)).T).mean() > 0.9
        assert (sample.objectness[sample.labels] == is_tomato).all()
        assert sample.present[1] == 1 or is_tomato.mean() < 0.02


def test_augmentation_cache_keys_are_deterministic(tmp_path):
    annotations = write_rectangle_dataset(tmp_path)
    first, second = (
        [e.view.cache_key for e in generate_augmented_samples(annotations, tmp_path / name)] for name in "ab"
    )
    assert first == second
