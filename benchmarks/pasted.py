"""Recall of box queries for objects pasted into other images. See docs/look-alikes.md."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from rich.progress import track

from benchmarks.ingest import VOC_IMAGE_DIRECTORY
from segsearch.core.concurrency import map_ordered
from segsearch.core.types import OBJECT, Analysis, Box
from segsearch.errors import InvalidRequest
from segsearch.imaging.working_copy import create_working_copy
from segsearch.schemas import SearchOptions
from segsearch.vision.model import load_model
from segsearch.vision.preprocessing import resize_map
from segsearch.vision.prompt_masks import compute_mask_iou
from segsearch.vision.region_extraction import Mask, compute_bounding_box
from segsearch.vision.registry import DEFAULT_MODEL
from segsearch_workers.datasets.copy_paste import Cutout, paste_cutouts
from segsearch_workers.datasets.masks import UNLABELLED
from segsearch_workers.datasets.voc import VocDataset
from segsearch_workers.evaluation.temporary_collection import open_temporary_collection

MIN_AREA_FRACTION = 0.05
BOX_OPTIONS = SearchOptions(concepts=[OBJECT], limit=10)
WHOLE_IMAGE_OPTIONS = SearchOptions(method="whole", limit=10)

Metrics = dict[str, dict[str, float]]


@dataclass(frozen=True, eq=False)
class ObjectInstance:
    """One object in one image."""

    image_path: Path
    mask: Mask

    @property
    def box(self) -> Box:
        return compute_bounding_box(self.mask, (self.mask.shape[1], self.mask.shape[0]))


@dataclass(frozen=True)
class InstancePair:
    original: ObjectInstance
    pasted: ObjectInstance


def run(
    folder: Path = VOC_IMAGE_DIRECTORY.parent,
    split: str = "test",
    others: int = 1000,
    model: str = DEFAULT_MODEL,
    peer: str = "resnet50",
    seed: int = 0,
) -> dict[str, object]:
    """Measure `model` and the baseline model `peer` ("" for none) among `others` distractor images."""
    dataset, rng = VocDataset(folder), np.random.default_rng(seed)
    cutouts = list(iter_ground_truth_cutouts(dataset, split, MIN_AREA_FRACTION))
    source_paths = {cutout.image_path for cutout in cutouts}
    other_paths = [
        path for path in map(dataset.get_image_path, dataset.read_stems(split)) if path not in source_paths
    ]
    other_paths = [other_paths[index] for index in rng.permutation(len(other_paths))]
    distractors, backgrounds = other_paths[:others], other_paths[others:]
    if not cutouts or not backgrounds:
        raise SystemExit(f"{folder} needs instance masks, and over {others:,} other images in {split}.")
    with TemporaryDirectory() as directory:
        pairs = list(_generate_pairs(cutouts, backgrounds, Path(directory), rng))
        metrics = {name: _measure_model(name, pairs, distractors) for name in (model, peer) if name}
    return {"objects": len(pairs), "other_photos": len(distractors), **metrics}


def iter_ground_truth_cutouts(dataset: VocDataset, split: str, min_area_fraction: float) -> Iterator[Cutout]:
    """Yield the objects whose instance mask covers at least `min_area_fraction` of the image."""
    for stem in dataset.read_stems(split, "Segmentation"):
        path = dataset.root / "SegmentationObject" / f"{stem}.png"
        try:
            with Image.open(path) as file:
                instance_map = np.array(file)
        except OSError as error:
            raise InvalidRequest(f"Cannot read the instance mask {path}: {error}") from error
        for instance_id in np.setdiff1d(instance_map, [0, UNLABELLED]):
            mask = instance_map == instance_id
            if mask.mean() >= min_area_fraction:
                yield Cutout(dataset.get_image_path(stem), mask)


def _generate_pairs(
    cutouts: Sequence[Cutout], backgrounds: Sequence[Path], directory: Path, rng: np.random.Generator
) -> Iterator[InstancePair]:
    for index, cutout in enumerate(cutouts):
        composite = paste_cutouts([cutout], backgrounds[index % len(backgrounds)], rng)
        path = directory / f"{index}.jpg"
        path.write_bytes(composite.jpeg)
        yield InstancePair(
            ObjectInstance(cutout.image_path, cutout.mask), ObjectInstance(path, composite.masks[0])
        )


def _measure_model(
    model_name: str, pairs: Sequence[InstancePair], distractors: Sequence[Path]
) -> dict[str, Metrics]:
    model = load_model(model_name)

    def analyse_image(task: tuple[Path, Box | None]) -> Analysis:
        return model.analyse_images([replace(create_working_copy(task[0].read_bytes()), focus=task[1])])[0]

    originals, pasted = [pair.original for pair in pairs], [pair.pasted for pair in pairs]
    instances = [*originals, *pasted]
    tasks = [
        *((instance.image_path, instance.box) for instance in instances),
        *((path, None) for path in distractors),
    ]
    analyses = list(
        track(map_ordered(analyse_image, tasks, os.process_cpu_count() or 1), model_name, total=len(tasks))
    )
    analyses_by_instance = dict(zip(instances, analyses[: len(instances)], strict=True))
    distractor_analyses = dict(zip(distractors, analyses[len(instances) :], strict=True))
    largest_pairs = {
        pair.original.image_path: pair for pair in sorted(pairs, key=lambda pair: pair.original.mask.sum())
    }
    is_largest = np.array([pair in largest_pairs.values() for pair in pairs])
    return {
        "pasted_finds_original": _measure_recalls(
            model_name, pasted, originals, is_largest, analyses_by_instance, distractor_analyses
        ),
        "original_finds_pasted": _measure_recalls(
            model_name, originals, pasted, is_largest, analyses_by_instance, distractor_analyses
        ),
    }


def _measure_recalls(
    model_name: str,
    queries: Sequence[ObjectInstance],
    targets: Sequence[ObjectInstance],
    is_largest: Mask,
    analyses: Mapping[ObjectInstance, Analysis],
    distractor_analyses: Mapping[Path, Analysis],
) -> Metrics:
    indexed_analyses = {
        **distractor_analyses,
        **{target.image_path: replace(analyses[target], focus=None) for target in targets},
    }
    with open_temporary_collection(model_name, indexed_analyses, with_tree=True) as collection:
        box_pages = [collection.search_images(analyses[query], BOX_OPTIONS) for query in queries]
        whole_image_pages = [
            collection.search_images(replace(analyses[query], focus=None), WHOLE_IMAGE_OPTIONS)
            for query in queries
        ]

    def compute_recall(pages: Sequence[list[Path]], selection: Sequence[bool] | Mask) -> dict[str, float]:
        cases = [
            (t.image_path, page)
            for t, page, selected in zip(targets, pages, selection, strict=True)
            if selected
        ]
        return {"queries": len(cases)} | {
            f"r@{k}": round(fmean(path in page[:k] for path, page in cases), 3) for k in (1, 10) if cases
        }

    all_selected = [True] * len(queries)
    return {
        "by_box": compute_recall(box_pages, all_selected),
        "by_box_largest_of_each_photo": compute_recall(box_pages, is_largest),
        "by_box_where_the_target_is_a_region": compute_recall(
            box_pages, [_has_matching_region(t, analyses[t]) for t in targets]
        ),
        "whole_image": compute_recall(whole_image_pages, all_selected),
    }


def _has_matching_region(instance: ObjectInstance, analysis: Analysis) -> bool:
    true_mask = resize_map(instance.mask, (analysis.labels.shape[1], analysis.labels.shape[0])) >= 0.5
    return any(
        compute_mask_iou(true_mask, analysis.labels == n + 1) >= 0.5 for n in range(len(analysis.regions))
    )
