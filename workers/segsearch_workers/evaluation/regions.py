"""`segsearch eval --regions`: a model's detection scores by concept and by object instance."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import product
from statistics import fmean

from msgspec import Struct, field

from segsearch.core.types import OBJECT, Region
from segsearch_workers.datasets import voc
from segsearch_workers.datasets.ground_truth import GroundTruth, get_default_split, read_labelled_dataset
from segsearch_workers.datasets.voc import VocObject
from segsearch_workers.evaluation import EvaluationContext
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from segsearch_workers.evaluation.metrics import compute_box_iou, compute_intersection_area

MATCH_IOU_THRESHOLD = 0.5


class InstanceScores(Struct, frozen=True):
    """Match rates, excluding difficult objects. A fraction is None if its denominator is 0."""

    object_count: int = field(name="objects")
    match_rate: float | None = field(name="matched")
    multi_instance_match_rate: float | None = field(name="matched_in_company")
    """Match rate of objects whose image has another object of the same concept."""
    split_rate: float | None = field(name="split")
    """Fraction of the remaining objects that are split into two or more regions."""


class ConceptCounts(Struct, frozen=True):
    """Image counts for one concept."""

    concept: str
    correct_count: int = field(name="right")
    predicted_count: int = field(name="offered")
    """The denominator of precision. It excludes images whose label for the concept is unknown."""
    recalled_count: int = field(name="found")
    prominent_count: int = field(name="plain")
    """The denominator of recall."""


class RegionReport(Struct, frozen=True):
    model: str
    split: str
    image_count: int = field(name="photos")
    regions_per_image: float = field(name="regions_per_photo")
    unnamed_per_image: float = field(name="unnamed_per_photo")
    concepts: list[ConceptCounts]
    instances: InstanceScores | None
    """None if the dataset has no bounding boxes."""


def evaluate_regions(context: EvaluationContext, split: str | None) -> RegionReport:
    analyser, directory = CachedAnalyser.from_context(context), context.dataset_directory
    model, split = analyser.model.info, split or get_default_split(directory)
    truths = read_labelled_dataset(directory, split, model.concepts, context.limit, for_detection=True).images
    analyses = context.map_with_progress("Analysing", analyser.analyse_image, [t.path for t in truths])
    regions_by_image = [analysis.regions for analysis in analyses]
    predictions = [{region.concept for region in regions} for regions in regions_by_image]
    concept_counts = [count_concept_predictions(name, predictions, truths) for name in sorted(model.concepts)]
    instances = None
    if voc.is_voc_layout(directory):
        objects_by_image = map(voc.VocDataset(directory).read_objects, (truth.path.stem for truth in truths))
        instances = score_instances(zip(regions_by_image, objects_by_image, strict=True))
    return RegionReport(
        model=model.name,
        split=split,
        image_count=len(truths),
        regions_per_image=fmean(map(len, regions_by_image)),
        unnamed_per_image=fmean(sum(r.concept == OBJECT for r in regions) for regions in regions_by_image),
        concepts=[counts for counts in concept_counts if counts.predicted_count or counts.prominent_count],
        instances=instances,
    )


def count_concept_predictions(
    concept: str, predictions: Sequence[Set[str]], truths: Sequence[GroundTruth]
) -> ConceptCounts:
    predicted = [truth for concepts, truth in zip(predictions, truths, strict=True) if concept in concepts]
    correct_count = sum(concept in truth.present for truth in predicted)
    return ConceptCounts(
        concept,
        correct_count,
        predicted_count=correct_count + sum(concept in truth.absent for truth in predicted),
        recalled_count=sum(concept in truth.prominent for truth in predicted),
        prominent_count=sum(concept in truth.prominent for truth in truths),
    )


def score_instances(images: Iterable[tuple[Sequence[Region], Sequence[VocObject]]]) -> InstanceScores:
    single_matches, multiple_matches, split_flags = [], [], []
    for regions, objects in images:
        matched_indexes = _match_objects(regions, objects)
        counts = Counter(voc_object.concept for voc_object in objects)
        for object_index, voc_object in enumerate(objects):
            if voc_object.difficult:
                continue
            if counts[voc_object.concept] > 1:
                multiple_matches.append(object_index in matched_indexes)
            else:
                single_matches.append(object_index in matched_indexes)
                split_flags.append(sum(_is_part_of(region, voc_object) for region in regions) > 1)
    all_matches = [*single_matches, *multiple_matches]
    rates = (fmean(flags) if flags else None for flags in (all_matches, multiple_matches, split_flags))
    return InstanceScores(len(all_matches), *rates)


def _is_part_of(region: Region, voc_object: VocObject) -> bool:
    """Return whether `region` has the object's concept, and over half of its box is in the object's."""
    overlap, area = (compute_intersection_area(region.box, box) for box in (voc_object.box, region.box))
    return region.concept == voc_object.concept and 2 * overlap > area


def _match_objects(regions: Sequence[Region], objects: Sequence[VocObject]) -> set[int]:
    """Return the indexes of objects matched one-to-one to a same-concept region, greedily by IoU."""
    pairs = [
        (compute_box_iou(region.box, obj.box), i, j)
        for (i, region), (j, obj) in product(enumerate(regions), enumerate(objects))
        if region.concept == obj.concept
    ]
    assignments: dict[int, int] = {}
    for iou, i, j in sorted(pairs, reverse=True):
        if iou >= MATCH_IOU_THRESHOLD and i not in assignments.values():
            assignments.setdefault(j, i)
    return set(assignments)
