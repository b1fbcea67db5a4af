"""Small datasets in VOC and mask layouts. Each image has a real cat on the left and real sky on the right."""

import numpy as np
from PIL import Image

from tests.vision.samples import load_image

ANNOTATION_TEMPLATE = """<annotation>
<object><name>cat</name><difficult>0</difficult>
  <bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{edge}.0</xmax><ymax>240</ymax></bndbox>
  <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>
</object>
<object><name>tvmonitor</name><difficult>1</difficult>
  <bndbox><xmin>311</xmin><ymin>231</ymin><xmax>320</xmax><ymax>240</ymax></bndbox>
</object>
</annotation>"""


def make_scene(cat_width):
    image = load_image("rocket").crop((0, 0, 640, 330)).resize((320, 240))
    image.paste(load_image("cat").crop((50, 0, 350, 300)).resize((cat_width, 240)))
    return image


def make_mask(cat_width, left_class, right_class):
    return Image.fromarray(
        np.tile(np.where(np.arange(320) < cat_width, left_class, right_class).astype(np.uint8), (240, 1))
    )


def write_mask_dataset(directory, image_count):
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    for i in range(image_count):
        make_scene(140 + 10 * i).save(directory / "images" / f"{i}.jpg")
        make_mask(140 + 10 * i, left_class=1, right_class=0).save(directory / "masks" / f"{i}.png")
    (directory / "classes.txt").write_text("Sky\nCat\n")
    (directory / "train.txt").write_text("".join(f"{i}\n" for i in range(image_count)))
    return directory


def write_voc_dataset(directory, image_count):
    """Write a VOC dataset in which only the first image has a mask."""
    for subdirectory in (
        "Annotations",
        "JPEGImages",
        "SegmentationClass",
        "ImageSets/Main",
        "ImageSets/Segmentation",
    ):
        (directory / subdirectory).mkdir(parents=True)
    stems = [f"2012_{i}" for i in range(image_count)]
    for i, stem in enumerate(stems):
        make_scene(160 + i).save(directory / "JPEGImages" / f"{stem}.jpg")
        (directory / "Annotations" / f"{stem}.xml").write_text(ANNOTATION_TEMPLATE.format(edge=160 + i))
    make_mask(160, left_class=8, right_class=0).convert("P").save(
        directory / "SegmentationClass" / f"{stems[0]}.png"
    )
    (directory / "ImageSets/Main/trainval.txt").write_text("\n".join(stems))
    (directory / "ImageSets/Segmentation/trainval.txt").write_text(stems[0])
    return directory
