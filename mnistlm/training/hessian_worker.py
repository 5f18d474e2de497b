"""The thread that estimates the Hessian on a copy of the weights while training continues."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil

from mnistlm.engine import HessianEstimate, HessianEstimator, Samples, TrainingSession
from mnistlm.training.lr_schedule import LrSchedule

LAG_RATIO = 8  # samples trained on, for each sample of an estimate, before it is applied
MIN_INTERVAL_RATIO = 16  # the same, before the next estimate starts, if their cost is limited
# An untrained net's curvature changes fast, and relative damping depends on nothing else.
EARLY_ESTIMATE_OFFSETS = (0, 512, 2048, 8192)  # in samples from the start of the run
EARLY_ESTIMATE_SAMPLE_COUNT = 128


@dataclass(frozen=True)
class EstimateSchedule:
    """When an epoch's estimates start and are applied. Fixed steps keep a run deterministic."""

    sample_counts: dict[int, int] = field(default_factory=dict)  # by the step at which each starts
    apply_steps: frozenset[int] = frozenset()


def get_estimate_schedule(schedule: LrSchedule, epoch: int, limit_cost: bool) -> EstimateSchedule:
    """Return the schedule of the estimates in `epoch`, which counts from 0.

    With `limit_cost`, a short epoch gets fewer than `hessian.per_epoch`, but at least one.
    """
    hessian = schedule.spec.hessian
    step_count = schedule.steps_per_epoch
    estimate_count = hessian.per_epoch
    if limit_cost:
        max_count = schedule.sample_count // (MIN_INTERVAL_RATIO * hessian.patterns)
        estimate_count = max(min(estimate_count, max_count), 1)
    sample_counts = {
        step_count * index // estimate_count: hessian.patterns for index in range(estimate_count)
    }
    if epoch == 0 and schedule.spec.uses_relative_damping:
        for offset in EARLY_ESTIMATE_OFFSETS:
            step = ceil(offset / schedule.batch_size)
            if step < step_count:
                sample_counts[step] = min(hessian.patterns, EARLY_ESTIMATE_SAMPLE_COUNT)
    apply_steps = frozenset(
        min(start + ceil(LAG_RATIO * sample_counts[start] / schedule.batch_size), next_start)
        for start, next_start in pairwise([*sorted(sample_counts), step_count])
    )
    return EstimateSchedule(sample_counts, apply_steps)


class HessianWorker:
    """Runs one estimate at a time in a background thread, and holds its result."""

    def __init__(self, estimator: HessianEstimator) -> None:
        self._estimator = estimator
        self._executor = ThreadPoolExecutor(1, "mnistlm-hessian")
        self._pending: Future[HessianEstimate] | None = None

    def start_estimate(self, session: TrainingSession, samples: Samples, severity: float) -> None:
        """Copy the session's weights, and start an estimate on `samples` at that severity."""
        self.pop_estimate()  # an earlier estimate must end before its buffers are reused
        self._pending = self._executor.submit(
            self._estimator.compute_estimate,
            session.get_weights(),
            session.get_centers(),
            samples,
            severity,
        )

    def wait_for_estimate(self) -> HessianEstimate | None:
        """Return the pending estimate, if any. Raises whatever the thread raised."""
        return self._pending.result() if self._pending else None

    def pop_estimate(self) -> HessianEstimate | None:
        """Like `wait_for_estimate`, but the estimate is no longer pending afterwards."""
        estimate = self.wait_for_estimate()
        self._pending = None
        return estimate

    def set_estimate(self, estimate: HessianEstimate | None) -> None:
        """Replace the pending estimate with one from a saved state."""
        self.pop_estimate()
        if estimate is not None:
            self._pending = Future()
            self._pending.set_result(estimate)
