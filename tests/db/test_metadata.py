import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.core.metadata import apply_merge_patch, extract_attributes, parse_filter
from segsearch.errors import InvalidRequest
from tests.support.synthetic import insert_analyses, make_analysis

number_values = (
    st.integers(-(2**70), 2**70)
    | st.integers(2**60, 2**60 + 3)
    | st.floats(allow_nan=False, allow_infinity=False)
)
text_values = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)
COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def matches_filter(value, filter_value):
    [(_, encoded_value)], [condition] = extract_attributes({"x": value}), parse_filter({"x": filter_value})
    return (
        condition.low <= encoded_value < condition.high
        if condition.choices is None
        else encoded_value in condition.choices
    )


@given(
    st.tuples(number_values, number_values) | st.tuples(text_values, text_values),
    st.sampled_from(list(COMPARISONS)),
)
def test_range_and_equality_filters_match_python_comparisons(pair, operator_name):
    value, other_value = pair
    assert matches_filter(value, {operator_name: other_value}) == COMPARISONS[operator_name](
        value, other_value
    )
    assert matches_filter(value, {operator_name: value}) == operator_name.endswith("e")
    assert matches_filter(value, other_value) == (value == other_value)


@pytest.mark.parametrize(
    ("value", "filter_value"),
    [(1, True), (0, False), (1, "1"), (None, 0), ("5", {"gte": 1}), (5, {"gte": ""}), (2**60, 2**60 + 1)],
)
def test_different_types_and_adjacent_large_integers_do_not_match(value, filter_value):
    assert not matches_filter(value, filter_value)


@pytest.mark.parametrize(
    "filter_value",
    [{}, {"gte": 1, "lte": "z"}, {"gte": True}, {"gte": None}, [[1]], float("nan"), "\ud800"],
    ids=ascii,
)
def test_invalid_filter_is_rejected(filter_value):
    with pytest.raises(InvalidRequest):
        parse_filter({"x": filter_value})


def test_patch_merges_objects_and_replaces_other_values():
    assert apply_merge_patch({"a": {"b": 1, "c": 2}, "d": [1], "e": 1}, {"a": {"b": None}, "d": [2]}) == {
        "a": {"c": 2},
        "d": [2],
        "e": 1,
    }


def test_filter_matches_lists_nested_fields_dates_and_long_text(repositories):
    long_text = "".join(map(chr, np.random.default_rng(0).integers(0x4E00, 0x9000, 3000)))
    metadata_by_id = {
        "a": {
            "tags": ["red", "red", "sale"],
            "size": {"width": -2.5},
            "day": "2024-03-01",
            "note": long_text,
        },
        "b": {"tags": ["Red"], "size": {"width": 10}, "day": "2025-01-01", "note": long_text + "!"},
    }
    insert_analyses(
        repositories,
        dict.fromkeys(metadata_by_id, make_analysis(np.random.default_rng(0))),
        metadata_by_id.get,
    )

    def find_matching_keys(metadata_filter):
        return sorted(
            repositories.images.find_matching_keys(
                repositories.collections.get("default"), *parse_filter(metadata_filter)
            )
        )

    assert (
        find_matching_keys({"tags": "red"})
        == find_matching_keys({"size.width": {"lt": 0}})
        == find_matching_keys({"note": long_text})
        == [1]
    )
    assert find_matching_keys({"day": {"gt": "2024-12-31"}}) == [2]
    assert find_matching_keys({"tags": []}) == []
