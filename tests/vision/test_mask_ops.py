import numpy as np
import pytest
from scipy import ndimage

from segsearch.vision.mask_ops import label_components, reduce_3x3, resize_masks
from segsearch.vision.preprocessing import resize_map

SHAPES = [(1, 1), (3, 1), (1, 4), (2, 5), (45, 60), (69, 39)]


def make_random_masks(shape):
    rng = np.random.default_rng(0)
    return [rng.random(shape) < density for density in np.linspace(0, 1, 30)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("connectivity", "structure"), [(4, None), (8, np.ones((3, 3)))])
def test_connected_components_match_scipy_labels(shape, connectivity, structure):
    for mask in make_random_masks(shape):
        for layout in mask, mask.T:
            assert np.array_equal(label_components(layout, connectivity), ndimage.label(layout, structure)[0])


@pytest.mark.parametrize("shape", SHAPES)
def test_reduce_3x3_matches_scipy_filters(shape):
    masks = np.array(make_random_masks(shape))
    values = masks.astype(np.float32)
    assert np.allclose(reduce_3x3(np.add, values) / 9, ndimage.uniform_filter(values, (1, 3, 3)), atol=1e-6)
    assert np.array_equal(
        reduce_3x3(np.logical_or, masks), ndimage.binary_dilation(masks, np.ones((1, 3, 3)))
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_batch_mask_resize_matches_single_resize(shape):
    masks = make_random_masks(shape)
    assert np.allclose(
        resize_masks(masks, (20, 15)), [resize_map(mask, (20, 15)) for mask in masks], atol=1e-6
    )
