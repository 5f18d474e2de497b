"""Compares the pruning criteria, for docs/pruning.md.

Each row prunes the model of the row above in one round, and then retrains it.
"""

import argparse

from bench.tables import print_header, print_row

import mnistlm
from mnistlm.compression.pruning import CRITERIA, PruningRound

SPARSITIES = (0.5, 0.75, 0.9, 0.95, 0.97)  # of the unpruned model's parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model that was trained with --validation 10000")
    parser.add_argument("epochs", type=int, nargs="?", default=0, help="of retraining (default: 0)")
    arguments = parser.parse_args()
    unpruned = mnistlm.load(arguments.model)
    recognisers = dict.fromkeys(CRITERIA, unpruned)
    rounds: list[PruningRound] = []
    print_header(["removed", *CRITERIA])
    for sparsity in SPARSITIES:
        target_count = (1 - sparsity) * unpruned.model.nonzero_parameter_count
        cells = []
        for criterion, recogniser in recognisers.items():
            recognisers[criterion] = recogniser.prune(
                1 - target_count / recogniser.model.nonzero_parameter_count,
                criterion=criterion,
                rounds=1,
                epochs=arguments.epochs,
                on_round=rounds.append,
            )
            cells.append(f"{rounds[-1].errors_after:,}")
        print_row(f"{sparsity:.0%}", *cells)
    print(f"Unpruned: {rounds[0].errors_after}")


if __name__ == "__main__":
    main()
