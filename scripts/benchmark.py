"""Benchmarks mnistlm against PyTorch, JAX, ONNX Runtime, OpenVINO and BackPACK, on two cores.

Needs the `bench` extra, Linux and an idle machine. docs/performance.md holds the results.
The section `scaling` instead uses every core of any machine, and needs only mnistlm.
The section `firmware` needs the tools of cortex_m.py.
"""

import argparse
import os
import pkgutil

CORE_COUNT = 2
# Functions are imported by name, after the CPU affinity and the environment have been set.
PEER_TRAINING_SECTIONS = {  # these take the argument `torch_compile`
    "classic": "bench.training:benchmark_classic",
    "modern": "bench.training:benchmark_modern",
    "mobile": "bench.training:benchmark_mobile",
    "drawn": "bench.training:benchmark_random_nets",
    "drawn_wide": "bench.training:benchmark_wide_random_nets",
}
SECTIONS = PEER_TRAINING_SECTIONS | {
    "parts": "bench.training:benchmark_parts",
    "inference": "bench.inference:benchmark_inference",
    "curvature": "bench.curvature:benchmark_curvature",
    "commands": "bench.processes:benchmark_commands",
    "race": "bench.processes:benchmark_race",
    "scaling": "bench.scaling:benchmark_scaling",
    "firmware": "bench.firmware:benchmark_firmware",
}
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: classic)"
    )
    parser.add_argument(
        "--avx2", action="store_true", help="restrict mnistlm, PyTorch and JAX to AVX2"
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="skip torch.compile, which is slow to start"
    )
    arguments = parser.parse_args()
    unknown_sections = [name for name in arguments.sections if name not in SECTIONS]
    if unknown_sections:
        parser.error(f"unknown sections: {', '.join(unknown_sections)}")
    if "scaling" not in arguments.sections:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    elif len(arguments.sections) > 1:
        parser.error(f"run scaling alone: the other sections are restricted to {CORE_COUNT} cores")
    os.environ.update({"OMP_NUM_THREADS": str(CORE_COUNT), "OPENBLAS_NUM_THREADS": "1"})
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    for section in arguments.sections or ["classic"]:
        print(f"\n## {section}\n", flush=True)
        run_section = pkgutil.resolve_name(SECTIONS[section])
        if section in PEER_TRAINING_SECTIONS:
            run_section(torch_compile=not arguments.no_compile)
        else:
            run_section()


if __name__ == "__main__":
    main()
