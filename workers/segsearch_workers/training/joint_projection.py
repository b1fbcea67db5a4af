"""Fit the projection of `siglip2-base`. It needs unlabelled images only.

python -m segsearch_workers.training.joint_projection OUTPUT_FILE IMAGE...
"""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from rich.progress import track
from scipy.linalg import eigh
from scipy.stats import ortho_group

from segsearch.imaging.working_copy import create_working_copy
from segsearch.vision.image_batch import ImageBatch
from segsearch.vision.model import load_model
from segsearch.vision.preprocessing import Floats
from segsearch.vision.projection import OFFSET_COMPONENT, JointProjection
from segsearch.vision.region_embedding import JointEmbedder

SIGLIP_DIMENSIONS = 448
"""Of 768. The dropped components hold 1% of the variance of text-to-image scores."""
LOOK_ALIKE_DIMENSIONS = 190
"""With the offset and padding axes, vectors have 640 dimensions: 2.5 times those of `dinov2-small`."""
SIGLIP_WEIGHT = 0.65
"""Mean squared length of the SigLIP 2 block. More favours product matching; less favours scene search."""
WHITENING_EXPONENT = 0.15
"""Applied to the SigLIP 2 block of images, and inverted for texts so that their scores do not change."""
TEXT_COVARIANCE_WEIGHT = 0.4
"""Weight of the texts in the choice of components, beside 1 for the images."""
TEXT_CENTRING = 0.6
"""Fraction of the mean text that is subtracted from a query, which demotes images that match any text."""
TEXTS_PATH = Path(__file__).with_name("texts.txt")


def fit_joint_projection(
    siglip_rows: Sequence[Floats], look_alike_rows: Sequence[Floats], text_rows: Floats
) -> JointProjection:
    """`siglip_rows` and `look_alike_rows` have one array per image: the whole image, then its regions."""
    images, regions = _split_rows(siglip_rows)
    image_mean, region_mean = images.mean(axis=0), regions.mean(axis=0)
    text_mean = TEXT_CENTRING * text_rows.mean(axis=0)
    covariance = (_compute_moments(images - image_mean) + _compute_moments(regions - region_mean)) / 2
    text_moments = _compute_moments(text_rows - text_mean)
    covariance += text_moments * (TEXT_COVARIANCE_WEIGHT * np.trace(covariance) / np.trace(text_moments))
    variances, components = (x[..., -SIGLIP_DIMENSIONS:] for x in eigh(covariance))
    scales = (variances + variances.mean()) ** -WHITENING_EXPONENT
    mean_weight = np.square((images - image_mean) @ components * scales).sum(axis=1).mean()
    scales *= np.sqrt(SIGLIP_WEIGHT / mean_weight)

    # Look-alike vectors mostly serve to compare regions, so regions weigh more in their components.
    image_moments, region_moments = map(_compute_moments, _split_rows(look_alike_rows))
    look_alike_components = eigh(0.3 * image_moments + 0.7 * region_moments)[1][:, -LOOK_ALIKE_DIMENSIONS:]

    # A random rotation spreads the variance evenly over the dimensions, as int8 storage requires.
    rotation = ortho_group.rvs(SIGLIP_DIMENSIONS + LOOK_ALIKE_DIMENSIONS + 2, random_state=0)
    siglip_axes, look_alike_axes, (offset_axis, padding_axis) = np.vsplit(rotation, [SIGLIP_DIMENSIONS, -2])
    offset_matrix = np.outer((image_mean + region_mean) / 2, offset_axis / OFFSET_COMPONENT)
    return JointProjection(
        image_mean=image_mean,
        region_mean=region_mean,
        siglip_matrix=components * scales @ siglip_axes,
        look_alike_matrix=look_alike_components @ look_alike_axes,
        text_mean=text_mean,
        text_matrix=components / scales @ siglip_axes + offset_matrix,
        offset_axis=offset_axis,
        padding_axis=padding_axis,
    )


def _split_rows(rows_by_image: Sequence[Floats]) -> tuple[Floats, Floats]:
    return np.stack([rows[0] for rows in rows_by_image]), np.vstack([rows[1:] for rows in rows_by_image])


def _compute_moments(rows: Floats) -> Floats:
    return np.asarray(rows.T @ rows / len(rows))


def write_joint_projection(output_file: Path, images: list[Path]) -> None:
    model = load_model("siglip2-base")
    assert isinstance(model.embedder, JointEmbedder)
    siglip_rows, look_alike_rows = [], []
    for path in track(images, "Encoding images"):
        batch = ImageBatch([Image.open(BytesIO(create_working_copy(path.read_bytes()).jpeg))])
        regions = model.extract_regions(batch.images[0], model.segmenter.segment_images(batch)[0])
        [siglip], [look_alike] = model.embedder.compute_inputs(batch, [[region.mask for region in regions]])
        siglip_rows.append(siglip)
        look_alike_rows.append(look_alike)
    text_rows = model.embedder.text_encoder.encode_texts(TEXTS_PATH.read_text("utf-8").splitlines())
    fit_joint_projection(siglip_rows, look_alike_rows, text_rows).write_file(output_file)


if __name__ == "__main__":
    typer.run(write_joint_projection)
