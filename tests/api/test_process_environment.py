"""Models in other programs' processes: pickling, copying and forking."""

import copy
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import mnistlm
from mnistlm.engine.runtime.executor import Program

TIMEOUT_SECONDS = 60


@pytest.mark.parametrize("member_count", [1, 2])
def test_used_model_can_be_pickled_and_copied(trained_run_directory, mnist, member_count):
    model = mnistlm.load(*[trained_run_directory] * member_count)
    batches = mnist.images[:1], mnist.images[:20]
    expected = [model.predict(batch).scores for batch in batches]
    for clone in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        np.testing.assert_equal([clone.predict(batch).scores for batch in batches], expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_child_forked_during_another_threads_prediction_can_predict(
    trained_run_directory, mnist, monkeypatch
):
    model = mnistlm.load(trained_run_directory)
    images = mnist.images[:300]
    expected = model.predict(images).scores
    run_program = Program.run
    prediction_started = threading.Event()
    child_forked = threading.Event()

    def run_after_fork(*arguments, **keywords):
        if not prediction_started.is_set():
            prediction_started.set()
            child_forked.wait()
        return run_program(*arguments, **keywords)

    monkeypatch.setattr(Program, "run", run_after_fork)
    thread = threading.Thread(target=model.predict, args=(images,), daemon=True)
    thread.start()
    assert prediction_started.wait(TIMEOUT_SECONDS)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(model.predict(images).scores, expected), daemon=True
    )
    child.start()
    child_forked.set()
    thread.join()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
