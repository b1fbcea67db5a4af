import numpy as np
from PIL import Image

from segsearch_workers.datasets.ground_truth import (
    QuerySplit,
    get_default_split,
    is_relevant,
    read_labelled_dataset,
    read_optional_masks,
    sample_evenly,
    split_by_fold,
    split_by_queries,
)
from tests.evaluation.dataset_fixtures import (
    make_ground_truth,
    write_annotation,
    write_lines,
    write_mask_dataset,
    write_voc_dataset,
)

VOCABULARY = ("cat", "couch", "dog", "person", "sky")


def test_voc_non_difficult_objects_are_prominent_and_share_one_box(tmp_path):
    write_voc_dataset(tmp_path, 1)
    objects = [("cat", 0, 11, 21, 30, 40), ("sofa", 0, 21, 6, 90, 35), ("dog", 1, 1, 1, 200, 200)]
    write_annotation(tmp_path, 0, [*objects, ("bus", 0, 1, 1, 200, 200)])

    dataset = read_labelled_dataset(tmp_path, "test", VOCABULARY, None)

    [ground_truth] = dataset.images
    assert dataset.concepts == {"cat", "couch", "dog", "person"}
    assert (ground_truth.prominent, ground_truth.present) == ({"cat", "couch"}, {"cat", "couch", "dog"})
    assert ground_truth.box == (10, 5, 90, 40)


def test_mask_class_under_5_percent_is_present_but_not_prominent(tmp_path):
    write_mask_dataset(tmp_path, 1)
    mask = np.full((200, 200), 2, np.uint8)
    mask[10:20] = 0
    mask[100:109] = 1
    mask[150:] = 255
    Image.fromarray(mask).save(tmp_path / "masks" / "0.png")

    [ground_truth] = read_labelled_dataset(tmp_path, "test", VOCABULARY, None).images

    assert (ground_truth.prominent, ground_truth.present, ground_truth.box) == (
        {"cat"},
        {"cat", "person"},
        (0, 10, 200, 20),
    )


def test_default_split_is_test_if_labelled(tmp_path):
    assert get_default_split(write_voc_dataset(tmp_path / "voc", 1)) == "test"
    assert get_default_split(write_mask_dataset(tmp_path / "masks", 1)) == "test"


def test_default_split_is_val_if_test_is_missing_or_unlabelled(tmp_path):
    write_voc_dataset(tmp_path, 1, split="val")
    assert get_default_split(tmp_path) == "val"
    write_lines(tmp_path / "ImageSets" / "Main" / "test.txt", ["2008_000001"])
    assert get_default_split(tmp_path) == "val"


def test_read_masks_returns_none_for_voc_split_without_masks(tmp_path):
    assert read_optional_masks(write_voc_dataset(tmp_path, 1), "test", None) is None


def test_limit_samples_evenly_across_list():
    assert sample_evenly(range(10), 4) == [0, 2, 5, 7]
    assert sample_evenly(range(3), 4) == sample_evenly(range(3), None) == [0, 1, 2]


def make_ground_truths(image_count, prominent="cat", difficult=""):
    return [make_ground_truth(f"{prominent} {i}", prominent, difficult) for i in range(image_count)]


def test_relevant_image_contains_all_confirmed_concepts():
    query = make_ground_truth("query", "horse person")
    assert is_relevant(make_ground_truth(1, "dog horse person"), query)
    assert not is_relevant(make_ground_truth(2, "horse"), query)


def test_difficult_object_counts_in_result_but_not_in_query():
    query = make_ground_truth("query", "horse", difficult="person")
    assert is_relevant(make_ground_truth(1, difficult="horse"), query)


def test_query_requires_ten_relevant_indexed_images():
    cat, dog = make_ground_truth("a", "cat"), make_ground_truth("b", "dog")
    indexed = (
        make_ground_truths(9, "cat")
        + make_ground_truths(1, "cow", difficult="cat")
        + make_ground_truths(9, "dog")
    )
    assert QuerySplit([cat, dog], indexed).list_scorable_queries() == [cat]


def test_query_with_only_difficult_objects_is_skipped():
    assert (
        QuerySplit(
            [make_ground_truth("query", difficult="cat")], make_ground_truths(20)
        ).list_scorable_queries()
        == []
    )


def test_each_image_is_query_in_exactly_one_fold():
    images = make_ground_truths(12)
    folds = [split_by_fold(images, fold) for fold in range(5)]
    assert folds[0].queries == [images[0], images[5], images[10]]
    for image in images:
        assert sum(image in fold.queries for fold in folds) == 1
        assert sum(image in fold.indexed for fold in folds) == 4


def test_query_images_are_excluded_from_index_split():
    images = make_ground_truths(5)
    assert split_by_queries(images[:2], images).indexed == images[2:]


def test_subsampled_split_indexes_percentage_and_keeps_queries():
    full_split = split_by_fold(make_ground_truths(100))
    subsampled_splits = [full_split.subsample_index(percent) for percent in (80, 70, 60)]
    assert [len(set(split.indexed)) for split in subsampled_splits] == [80, 70, 60]
    assert all(split.queries == full_split.queries for split in subsampled_splits)


def test_detection_labels_use_taxonomy_and_1_percent_threshold(tmp_path):
    write_lines(write_mask_dataset(tmp_path, 1) / "classes.txt", ["cat", "clouds", "bush", "dog"])
    mask = np.full((200, 200), 2, np.uint8)
    mask[:1], mask[1:3] = 0, 1
    Image.fromarray(mask).save(tmp_path / "masks" / "0.png")
    vocabulary = *VOCABULARY, "plant", "tree"

    [truth] = read_labelled_dataset(tmp_path, "test", vocabulary, None, for_detection=True).images

    # A bush is either a plant or a tree, so both are unknown.
    assert (truth.prominent, truth.present, truth.absent) == ({"sky"}, {"cat", "sky"}, {"dog"})
