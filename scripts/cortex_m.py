"""Runs a model's exported C on an emulated Cortex-M, and counts its instructions.

It needs arm-none-eabi-gcc and qemu-system-arm. It compares the scores with `predict`'s, and
measures code, constants, static memory and stack. docs/devices.md holds the results.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mnistlm
from mnistlm.models import Model
from mnistlm.models.quantized import QuantizedModel


class Board(NamedTuple):
    cpu: str
    flash_size: str
    ram_size: str
    clock_hertz: int


BOARDS = {
    "microbit": Board("cortex-m0", "256K", "16K", 16_000_000),
    "mps2-an385": Board("cortex-m3", "4M", "4M", 25_000_000),
    "mps2-an386": Board("cortex-m4", "4M", "4M", 25_000_000),
}
INSTRUCTIONS_PER_SECOND = 10**9  # of virtual time, under QEMU's `-icount shift=0`
LINKER_SCRIPT = """
MEMORY { flash : ORIGIN = 0, LENGTH = %s  ram : ORIGIN = 0x20000000, LENGTH = %s }
stack_top = ORIGIN(ram) + LENGTH(ram);
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .bss : { *(.bss*) . = ALIGN(4); stack_limit = .; } > ram
}
"""
# For each image it writes the SysTick count and the scores by semihosting, and at the end the
# stack's high-water mark. The 24-bit count wraps after about 670 million instructions.
FIRMWARE = """
#include "net.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, READ_MODE = 1, WRITE_MODE = 5, DONE = 0x20026 };
enum { CONTROL, RELOAD, COUNT, ENABLE_WITH_CPU_CLOCK = 5, MAX_COUNT = 0xffffff };
#define SYSTICK ((volatile uint32_t *)0xe000e010)
#define STACK_PAINT 0xdeadbeef
extern volatile uint32_t stack_limit[], stack_top[];
static uint8_t pixels[NET_ROWS * NET_COLUMNS * NET_CHANNELS];
static SCORE_TYPE scores[NET_CLASSES];

static uint32_t call_host(uint32_t operation, uint32_t argument)
{
    register uint32_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uint32_t access_file(uint32_t operation, uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t arguments[3] = {a, b, c};
    return call_host(operation, (uint32_t)arguments);
}

void start(void)
{
    volatile uint32_t *word, *stack_base;
    uint32_t images = access_file(OPEN, (uint32_t) "images", READ_MODE, 6), value;
    uint32_t results = access_file(OPEN, (uint32_t) "results", WRITE_MODE, 7);
    __asm__ volatile("mov %0, sp" : "=r"(stack_base));
    for (word = stack_limit; word < stack_base; word++) *word = STACK_PAINT;
    SYSTICK[RELOAD] = MAX_COUNT;
    SYSTICK[CONTROL] = ENABLE_WITH_CPU_CLOCK;
    while (access_file(READ, images, (uint32_t)pixels, sizeof pixels) == 0) {
        value = SYSTICK[COUNT];
        net_scores(pixels, scores);
        value = (value - SYSTICK[COUNT]) & MAX_COUNT;
        access_file(WRITE, results, (uint32_t)&value, 4);
        access_file(WRITE, results, (uint32_t)scores, sizeof scores);
    }
    for (word = stack_limit; *word == STACK_PAINT; word++) continue;
    value = 4 * (uint32_t)(stack_base - word);
    access_file(WRITE, results, (uint32_t)&value, 4);
    call_host(EXIT, DONE);
}

__attribute__((section(".vectors"), used))
static const struct { volatile uint32_t *stack; void (*reset)(void); } vectors = {stack_top, start};
"""


class Measurement(NamedTuple):
    """The result of running a model's C on a board."""

    scores: np.ndarray  # [image, class]
    instruction_count: int  # the mean for one image
    instruction_estimate: int  # as `export` prints it
    section_bytes: dict[str, int]
    stack_bytes: int
    library_symbols: list[str]  # routines that the compiler calls


def run_on_board(
    model: Model, images: np.ndarray, board_name: str = "mps2-an386", optimization: str = "s"
) -> Measurement:
    """Compile the model with -O`optimization`, and score uint8 `images` under QEMU."""
    board = BOARDS[board_name]
    is_quantized = isinstance(model, QuantizedModel)
    gcc = f"arm-none-eabi-gcc -mcpu={board.cpu} -mthumb -O{optimization} -ffreestanding"
    gcc += " -Wall -Wextra -Werror"
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def run_command(command: str) -> str:
            return subprocess.check_output(command.split(), cwd=directory, text=True)

        summary = mnistlm.Recogniser(model).export(directory / "net.c")
        (directory / "firmware.c").write_text(FIRMWARE)
        (directory / "layout.ld").write_text(LINKER_SCRIPT % (board.flash_size, board.ram_size))
        (directory / "images").write_bytes(images.tobytes())
        run_command(f"{gcc} -std=c99 -c net.c")
        run_command(
            f"{gcc} -DSCORE_TYPE={'int32_t' if is_quantized else 'float'} -nostdlib -T layout.ld "
            "firmware.c net.o -lgcc -o firmware"
        )
        run_command(
            f"qemu-system-arm -M {board_name} -display none -semihosting -icount shift=0 "
            "-kernel firmware"
        )
        words = np.fromfile(directory / "results", "<i4")
        size_rows = [
            line.split() for line in run_command("arm-none-eabi-size -A net.o").split("\n")
        ]
        symbols = run_command("arm-none-eabi-nm --undefined-only --just-symbols net.o").split()
    rows = words[:-1].reshape(len(images), -1)
    return Measurement(
        scores=rows[:, 1:] if is_quantized else rows[:, 1:].view("<f4"),
        instruction_count=round(rows[:, 0].mean() * INSTRUCTIONS_PER_SECOND / board.clock_hertz),
        instruction_estimate=summary["instructions"],
        section_bytes={row[0]: int(row[1]) for row in size_rows if row and row[0].startswith(".")},
        stack_bytes=int(words[-1]),
        library_symbols=symbols,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run directory or a model file")
    parser.add_argument("images", nargs="?", type=int, default=100, help="test images to score")
    parser.add_argument("board", nargs="?", choices=BOARDS, default="mps2-an386")
    parser.add_argument("-O", dest="optimization", choices="s23", default="s")
    arguments = parser.parse_args()
    recogniser = mnistlm.load(arguments.model)
    model = recogniser.model
    images = recogniser.load_split().images[: arguments.images]
    result = run_on_board(model, images, arguments.board, arguments.optimization)
    expected_labels = model.predict_scores(images, recogniser.threads).argmax(axis=1)
    match_count = int((result.scores.argmax(axis=1) == expected_labels).sum())
    sizes = result.section_bytes
    print(
        f"{BOARDS[arguments.board].cpu}: {match_count:,} of {len(images):,} labels are predict's."
    )
    print(f"Instructions for one image: {result.instruction_count:,}")
    print(f"Bytes of code: {sizes['.text']:,}; of constants: {sizes['.rodata']:,}")
    print(
        f"Bytes of static RAM: {sizes['.bss'] + sizes['.data']:,}; of stack: {result.stack_bytes:,}"
    )
    print(f"Routines that the compiler adds: {', '.join(result.library_symbols) or 'none'}")
    sys.exit(match_count != len(images))


if __name__ == "__main__":
    main()
