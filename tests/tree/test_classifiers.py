import numpy as np
import pytest
from sklearn.svm import SVC

from segsearch.tree.classifiers import SVM_PENALTY, list_classifier_classes, train_classifier
from segsearch.tree.inference import classify_vector
from segsearch.tree.types import ConceptSet
from tests.tree.synthetic import make_clusters, make_collection


def test_decision_boundary_is_midway_between_opposite_points():
    east = np.array([[1, 0]], np.float32)
    classifier = train_classifier({("east",): east, ("west",): -east})
    assert classifier.weights == pytest.approx(east)
    assert classifier.biases == pytest.approx([0])


@pytest.mark.parametrize("class_count", [2, 3, 6])
def test_stored_classifier_matches_scikit_learn_predictions(class_count):
    sizes = list(range(20, 20 + 5 * class_count, 5))
    vectors, labels = make_clusters(sizes, noise=0.5), np.repeat(range(class_count), sizes)
    classifier = train_classifier({(str(i),): vectors[labels == i] for i in range(class_count)})
    svm = SVC(kernel="linear", C=SVM_PENALTY, class_weight="balanced").fit(vectors, labels)
    queries = make_clusters(sizes, noise=0.5, seed=1)
    assert [int(*classify_vector(classifier, query)) for query in queries] == svm.predict(queries).tolist()


def test_single_class_classifier_needs_no_svm():
    classifier = train_classifier({("a", "b"): make_clusters([5])})
    assert len(classifier.weights) == 0
    assert classify_vector(classifier, -make_clusters([1])[0]) == ("a", "b")


def test_classifier_classes_are_combinations_per_subset_and_level():
    sets = [ConceptSet(tuple("abcd"), (tuple("abc"), ("d",))), ConceptSet(("d",), (("d",),))]
    class_groups = list_classifier_classes(make_collection(["ab", "bc", "cd"]), sets, levels=4)
    assert [["".join(x) for x in nodes] for nodes in class_groups] == [["a", "b", "c"], ["ab", "bc"], ["d"]]
