"""Training throughput: against PyTorch and JAX, across threads, and without optional parts."""

import statistics
from collections.abc import Iterable

from bench.nets import MLPERF_TINY_BUILDERS, get_named_net, sample_small_net, sample_wide_net
from bench.peers import create_peer_steps
from bench.tables import print_header, print_row
from bench.timing import ROUND_COUNT, TimedEpoch, measure_call_rate, measure_interleaved
from mnistlm.spec import Net

BATCH_SIZES = (32, 128)
RANDOM_NET_SEEDS = range(100, 110)
PARTS_BATCH_SIZE = 64
PLAIN_SGD_SETTINGS = {"distort.severity": 0, "train.optimizer": "sgd"}

Case = tuple[str, Net, int]  # name, network, batch size


def compare_with_peers(cases: Iterable[Case], torch_compile: bool) -> None:
    """Print samples per second: mnistlm's mean over an epoch, and the best round of any peer."""
    print_header(["net", "batch", "mnistlm", "fastest peer", "its rate", "ratio"], (0, 3))
    ratios = []
    for name, net, batch_size in cases:
        peer_steps = create_peer_steps(net, batch_size, torch_compile)
        epoch = TimedEpoch(net, batch_size)
        peer_rates = dict.fromkeys(peer_steps, 0.0)
        for round_index in range(ROUND_COUNT):
            epoch.train_until((round_index + 1) / ROUND_COUNT)
            for peer, step in peer_steps.items():
                peer_rates[peer] = max(peer_rates[peer], batch_size * measure_call_rate(step))
        peer, peer_rate = max(peer_rates.items(), key=lambda item: item[1])
        rate = epoch.samples_per_second
        ratios.append(rate / peer_rate)
        print_row(name, batch_size, f"{rate:,.0f}", peer, f"{peer_rate:,.0f}", f"{ratios[-1]:.2f}")
    print(f"\nMedian ratio {statistics.median(ratios):.2f}, minimum {min(ratios):.2f}")


def _make_cases(names: Iterable[str], batch_sizes: Iterable[int] = BATCH_SIZES) -> list[Case]:
    return [(name, get_named_net(name), size) for name in names for size in batch_sizes]


def benchmark_classic(torch_compile: bool) -> None:
    cases = _make_cases(["strided"], [1]) + _make_cases(["strided", "lenet", "mlp"])
    compare_with_peers(cases, torch_compile)


def benchmark_modern(torch_compile: bool) -> None:
    compare_with_peers(_make_cases(["keras", "wide", "example", "vgg", "resnet"]), torch_compile)


def benchmark_mobile(torch_compile: bool) -> None:
    compare_with_peers(_make_cases(MLPERF_TINY_BUILDERS), torch_compile)


def benchmark_random_nets(torch_compile: bool) -> None:
    cases = [(f"random-{seed}", *sample_small_net(seed)) for seed in RANDOM_NET_SEEDS]
    compare_with_peers(cases, torch_compile)


def benchmark_wide_random_nets(torch_compile: bool) -> None:
    cases = [(f"wide-{seed}", *sample_wide_net(seed)) for seed in RANDOM_NET_SEEDS]
    compare_with_peers(cases, torch_compile)


def benchmark_parts() -> None:
    """Print the speedup of a second thread, and the cost of augmentation and Hessian estimates."""
    for name in ("strided", "lenet", "vgg"):
        net = get_named_net(name)
        two_thread_rate, one_thread_rate, plain_sgd_rate = measure_interleaved(
            TimedEpoch(net, PARTS_BATCH_SIZE),
            TimedEpoch(net, PARTS_BATCH_SIZE, threads=1),
            TimedEpoch(net, PARTS_BATCH_SIZE, **PLAIN_SGD_SETTINGS),
        )
        print(
            f"{name}, batch {PARTS_BATCH_SIZE}: "
            f"two threads over one {two_thread_rate / one_thread_rate:.2f}; "
            f"augmentation and Hessian take {1 - two_thread_rate / plain_sgd_rate:.1%} of an epoch"
        )
