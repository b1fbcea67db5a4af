import pytest

from segsearch.core.concepts import normalise_concept_name, read_classes, resolve_concept
from segsearch.errors import InvalidRequest, UnknownConcept

VOCABULARY = ("airplane", "dining table", "horse", "motorcycle", "sidewalk", "tv")


@pytest.mark.parametrize(
    ("raw_name", "expected"),
    [
        (" Horse ", "horse"),
        ("aeroplane", "airplane"),
        ("DiningTable", "dining table"),
        ("dining_table", "dining table"),
        ("dining \t table", "dining table"),
        ("TV monitor", "tv"),
    ],
)
def test_resolve_normalises_case_whitespace_and_voc_aliases(raw_name, expected):
    assert normalise_concept_name(raw_name) == resolve_concept(raw_name, VOCABULARY) == expected


def test_resolve_ignores_word_separators():
    assert resolve_concept("side-walk", VOCABULARY) == resolve_concept("side walk", VOCABULARY) == "sidewalk"


@pytest.mark.parametrize(("raw_name", "suggestion"), [("hrose", "horse"), ("motorbikes", "motorcycle")])
def test_unknown_concept_error_suggests_nearest_name(raw_name, suggestion):
    with pytest.raises(UnknownConcept, match=f"nearest names are: {suggestion}"):
        resolve_concept(raw_name, VOCABULARY)


def test_read_classes_handles_bom_comments_whitespace_and_aliases(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("\ufeff# My classes\r\n__background__\r\n Hand Bag \r\n\r\nsofa\r\nVoid".encode())
    assert read_classes(path) == ("background", "hand bag", "couch", "background")


def test_read_classes_rejects_list_without_concepts(tmp_path):
    (tmp_path / "classes.txt").write_text("background\n")
    with pytest.raises(InvalidRequest, match="names no concept"):
        read_classes(tmp_path / "classes.txt")
