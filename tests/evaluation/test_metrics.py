import pytest

from mnistlm.evaluation.metrics import compute_edit_distance


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [("kitten", "sitting", 3), ("", "12", 2), ("510006", "516", 3), ("12", "21", 2), ("7", "7", 0)],
)
def test_edit_distance_counts_insertions_deletions_and_substitutions(source, target, expected):
    assert compute_edit_distance(source, target) == expected
