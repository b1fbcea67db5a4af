"""BoSL and BoSW signatures with the paper's classical detectors and descriptors. Requires OpenCV."""

from collections.abc import Callable, Sequence
from io import BytesIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.core.concepts import BACKGROUND
from segsearch.core.search_methods import Descriptor, Detector, Features
from segsearch.core.types import OBJECT, Analysis, Vector, WorkingCopy
from segsearch.core.vectors import l2_normalise
from segsearch.vision.preprocessing import Floats
from segsearch.vision.signatures import (
    FRACTION_EXPONENT,
    compute_bosl,
    compute_bosw,
    detect_corners,
    sample_probabilities,
)

GreyPixels = NDArray[np.uint8]

MAX_KEYPOINTS = 500
MIN_IMAGE_SIDE = 32
"""In pixels. OpenCV rejects some smaller images, so they are upscaled."""
MAX_KEYPOINT_SIZE = 24
"""In pixels. Descriptor time is quadratic in keypoint size, and an MSER keypoint can span the image."""
HOG_WINDOW_SIZE = 32
WORD_DIMENSIONS = 256
"""Descriptors are tiled to this length, which reduces random correlation between classes."""

_DETECTORS: dict[Detector, Callable[[], cv2.Feature2D]] = {
    "sift": cv2.SIFT.create,
    "kaze": cv2.xfeatures2d.KAZE.create,
    "harris": lambda: cv2.GFTTDetector.create(useHarrisDetector=True),
    "fast": cv2.FastFeatureDetector.create,
    "mineigen": cv2.GFTTDetector.create,
    "mser": cv2.MSER.create,
}


def compute_opencv_signatures(
    features: Features, working_copy: WorkingCopy, analysis: Analysis, concepts: Sequence[str]
) -> dict[str, Vector]:
    """Compute each signature in `features.non_default_methods` from the stored label map."""
    cv2.setNumThreads(1)  # Images are already processed in parallel, one per core.
    image = Image.open(BytesIO(working_copy.jpeg), formats=["JPEG"]).convert("L")
    image = image.resize((max(image.width, MIN_IMAGE_SIDE), max(image.height, MIN_IMAGE_SIDE)))
    grey_pixels, keypoints = np.asarray(image), detect_keypoints(features.detector, image)
    classes = [BACKGROUND, OBJECT, *concepts]
    class_indexes = np.array([0, *(classes.index(region.concept) for region in analysis.regions)])
    probabilities = np.equal.outer(np.arange(len(classes)), class_indexes[analysis.labels]).astype(np.float32)

    signatures = {}
    if "bosl" in features.non_default_methods:
        signatures["bosl"] = compute_bosl(probabilities, _normalise_keypoints(keypoints, image))
    if "bosw" in features.non_default_methods:
        keypoints, descriptors = compute_descriptors(features.descriptor, grey_pixels, keypoints)
        words = {
            name: in_class.mean() ** FRACTION_EXPONENT
            * l2_normalise(np.resize(descriptors[in_class].mean(axis=0), WORD_DIMENSIONS))
            for name, in_class in zip(
                classes,
                sample_probabilities(probabilities, _normalise_keypoints(keypoints, image)) > 0,
                strict=True,
            )
            if in_class.any()
        }
        # All images without descriptors get the same signature.
        nonzero_words = {name: word for name, word in words.items() if word.any()}
        signatures["bosw"] = compute_bosw(nonzero_words or {"": np.ones(WORD_DIMENSIONS, np.float32)})
    return signatures


def detect_keypoints(detector: Detector, image: Image.Image) -> Sequence[cv2.KeyPoint]:
    """Return up to `MAX_KEYPOINTS` of the strongest keypoints of a greyscale image."""
    if detector == "corners":
        return [cv2.KeyPoint(x, y, 4) for x, y in (detect_corners(image) * image.size).tolist()]
    keypoints = _DETECTORS[detector]().detect(np.asarray(image))
    return sorted(keypoints, key=lambda keypoint: -keypoint.response)[:MAX_KEYPOINTS]


def compute_descriptors(
    descriptor: Descriptor, grey_pixels: GreyPixels, keypoints: Sequence[cv2.KeyPoint]
) -> tuple[Sequence[cv2.KeyPoint], Floats]:
    """Return the keypoints that have a descriptor, and one descriptor row for each."""
    if not keypoints:
        return [], np.empty((0, WORD_DIMENSIONS), np.float32)
    if descriptor == "hog":
        padding = HOG_WINDOW_SIZE // 2
        window = HOG_WINDOW_SIZE, HOG_WINDOW_SIZE
        hog = cv2.HOGDescriptor(window, window, window, (HOG_WINDOW_SIZE // 4, HOG_WINDOW_SIZE // 4), 9)
        # After padding, a keypoint's coordinates are the top-left corner of its window.
        locations = [(int(keypoint.pt[0]), int(keypoint.pt[1])) for keypoint in keypoints]
        descriptors = np.asarray(
            hog.compute(np.pad(grey_pixels, padding, "edge"), locations=locations), np.float32
        )
        return keypoints, descriptors.reshape(len(locations), -1)
    # KAZE reads the pyramid level from `class_id`, and SIFT from `octave`. Other detectors set neither.
    clamped_keypoints = [
        cv2.KeyPoint(
            k.pt[0], k.pt[1], min(k.size, MAX_KEYPOINT_SIZE), max(k.angle, 0), class_id=max(k.class_id, 1)
        )
        for k in keypoints
    ]
    valid_keypoints, raw_descriptors = _DETECTORS["sift" if descriptor == "sift" else "kaze"]().compute(
        grey_pixels, clamped_keypoints
    )
    return valid_keypoints, np.nan_to_num(np.asarray(raw_descriptors, np.float32))


def _normalise_keypoints(keypoints: Sequence[cv2.KeyPoint], image: Image.Image) -> Floats:
    return np.asarray(np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) / image.size, np.float32)
