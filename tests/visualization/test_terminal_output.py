"""Evaluations and curvature analyses as terminal text."""

import pytest

import mnistlm
from mnistlm.visualization.curvature import print_curvature_analysis
from mnistlm.visualization.evaluation import count_confusions


@pytest.mark.parametrize(("method", "is_approximate"), [("lecun", True), ("gauss-newton", False)])
def test_only_lecun_diagonal_is_labeled_approximate(
    method, is_approximate, trained_run_directory, mnist, capsys
):
    analysis = mnistlm.load(trained_run_directory).hessian(mnist.images[:32], method=method)
    print_curvature_analysis(analysis)
    output = capsys.readouterr().out
    assert "± is sampling noise" in output
    assert ("approximation" in output.splitlines()[0]) == is_approximate
    assert ("--method gauss-newton" in output) == is_approximate
    assert ("approximate" in repr(analysis)) == is_approximate


def test_confusion_counts_match_confusion_matrix(trained_run_directory):
    evaluation = mnistlm.load(trained_run_directory).evaluate()
    off_diagonal = [
        (label, predicted, count)
        for label, counts in zip(evaluation.classes, evaluation.confusion, strict=True)
        for predicted, count in zip(evaluation.classes, counts, strict=True)
        if count
        if label != predicted
    ]
    assert off_diagonal
    assert count_confusions(evaluation) == sorted(off_diagonal, key=lambda entry: -entry[2])
