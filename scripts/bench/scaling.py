"""Training throughput at each thread count, on all of a machine's cores. It needs no peer."""

import time

from bench.tables import print_header, print_row
from bench.timing import create_benchmark_model, load_digits
from mnistlm.engine import count_training_blocks
from mnistlm.spec import Net, load_net
from mnistlm.training.trainer import Trainer
from mnistlm.utils.cpu import count_usable_cores
from mnistlm.utils.formatting import format_count

CASES = (  # preset, optimizer, batch sizes
    ("default", "diagonal-lm", (64, 256)),
    ("best", "diagonal-lm", (64, 256)),
    ("best", "kronecker-lm", (256,)),
    ("resnet", "diagonal-lm", (256,)),
    ("resnet", "kronecker-lm", (128, 256)),
    ("mlp", "diagonal-lm", (256,)),
)
MEASUREMENT_SECONDS = 2.5  # for each cell of the table
EPOCH_COUNT = 1000  # more than a measurement reaches


def list_thread_counts(core_count: int) -> list[int]:
    """Return the powers of two below `core_count`, and then `core_count`."""
    return [2**exponent for exponent in range((core_count - 1).bit_length())] + [core_count]


def measure_throughput(net: Net, threads: int) -> float:
    """Return the samples per second of real training, with augmentation and Hessian estimates.

    It is measured from the second epoch on, since the first starts with extra estimates.
    """
    trainer = Trainer(create_benchmark_model(net), load_digits(net), threads)
    next(trainer.train_epoch(previous_loss=0))  # compiles, and takes the first estimate
    trainer.advance_epoch()
    chunks = trainer.train_epoch(previous_loss=0)
    next(chunks)
    first_step = trainer.global_step
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < MEASUREMENT_SECONDS:
        if next(chunks, None) is None:
            trainer.advance_epoch()
            chunks = trainer.train_epoch(previous_loss=0)
    trainer.get_state()  # waits for a pending estimate, which would slow the next measurement
    return (trainer.global_step - first_step) * trainer.schedule.batch_size / elapsed


def benchmark_scaling() -> None:
    """Print samples per second, with the speedup over one thread in parentheses."""
    thread_counts = list_thread_counts(count_usable_cores())
    thread_titles = [format_count(count, "thread") for count in thread_counts]
    print_header(["preset", "optimizer", "batch", "blocks", *thread_titles], text_columns=(0, 1))
    for preset, optimizer, batch_sizes in CASES:
        for batch_size in batch_sizes:
            settings = {
                "train.optimizer": optimizer,
                "train.batch_size": batch_size,
                "train.epochs": EPOCH_COUNT,
            }
            net = load_net(preset, settings)
            serial_rate, *rates = (measure_throughput(net, count) for count in thread_counts)
            cells = [f"{rate:,.0f} ({rate / serial_rate:.1f}×)" for rate in rates]
            block_count = count_training_blocks(net, batch_size)
            print_row(preset, optimizer, batch_size, block_count, f"{serial_rate:,.0f}", *cells)
