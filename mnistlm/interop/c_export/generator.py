"""Plans the workspace of a model, and assembles its source file."""

import re
from dataclasses import dataclass

from mnistlm.interop.c_export import input_step
from mnistlm.interop.c_export.arithmetic import get_arithmetic
from mnistlm.interop.c_export.header import (
    SCORE_BYTES,
    WORKSPACE_MEMBERS,
    PublicInterface,
    generate_header,
)
from mnistlm.interop.c_export.layer_step import StepGenerator
from mnistlm.interop.c_export.memory_planner import (
    ELEMENT_BYTES,
    LiveRange,
    align_size,
    plan_workspace,
)
from mnistlm.interop.c_export.preprocessing import generate_preprocessing_functions
from mnistlm.interop.c_export.runtime_functions import select_definitions
from mnistlm.interop.c_export.steps import create_buffers, group_steps
from mnistlm.interop.c_export.syntax import (
    format_block,
    format_comment,
    format_function,
    format_sum,
    to_identifier,
)
from mnistlm.models import Model
from mnistlm.spec import INPUT
from mnistlm.utils.atomic_write import C_SIGNATURE

# How far unpacked weights may raise the workspace above the peak of the activations. A net with
# a small peak is assumed to be meant for a device with little RAM.
SCRATCH_ALLOWANCE_FRACTION = 0.5
SMALL_PEAK_BYTES = 3584
SMALL_SCRATCH_ALLOWANCE_BYTES = 600
INCLUDABLE_NAME = re.compile(r"[\w .,+()-]+")  # C has no escapes in the name of a header


@dataclass(frozen=True)
class CFiles:
    """The two files, and the resources that their code needs."""

    source: str
    header: str
    prefix: str  # of the public names
    constant_bytes: int
    ram_bytes: int  # the workspace, and the scores that `classify` keeps on the stack
    instruction_estimate: int  # for one image, on a Cortex-M4 at -O2


def generate_c_files(model: Model, name: str) -> CFiles:
    """Return the files NAME.c and NAME.h. `name` also gives the prefix of the public names."""
    return CGenerator(model, name).generate_files()


class CGenerator:
    """Plans a model's steps and workspace, and formats the files."""

    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.arithmetic = get_arithmetic(model)
        self.interface = PublicInterface(to_identifier(name), self.arithmetic.value_type)
        steps = group_steps(model.net, self.arithmetic.operations)
        self.buffers = create_buffers(model.net, steps, self.arithmetic)

        # Step 0 loads the input. The last layer's buffer is the caller's `scores`.
        first_steps = {INPUT: 0} | {step.output_name: n for n, step in enumerate(steps, 1)}
        last_steps = {name: n for n, step in enumerate(steps, 1) for name in step.input_names}
        blocks = [
            LiveRange(name, self.buffers[name].byte_count, first_step, last_steps[name])
            for name, first_step in first_steps.items()
            if name in last_steps
        ]
        peak_bytes = plan_workspace(blocks).byte_count
        allowance = int(SCRATCH_ALLOWANCE_FRACTION * peak_bytes)
        if peak_bytes <= SMALL_PEAK_BYTES:
            allowance = SMALL_SCRATCH_ALLOWANCE_BYTES
        self.steps = []
        scratch_blocks = []
        for number, step in enumerate(steps, 1):
            live = [block for block in blocks if block.first_step <= number <= block.last_step]
            free_bytes = peak_bytes + allowance - sum(block.byte_count for block in live)
            generator = StepGenerator(step, self.buffers, self.arithmetic, free_bytes)
            self.steps.append(generator)
            scratch_name = _get_scratch_name(generator)
            scratch_blocks.append(LiveRange(scratch_name, generator.scratch_bytes, number, number))
        plan = plan_workspace(sorted(blocks + scratch_blocks, key=lambda block: block.first_step))
        overread = max(kernel.overread_bytes for step in self.steps for kernel in step.kernels)
        self.offsets = plan.offsets
        self.workspace_bytes = align_size(plan.byte_count + overread)
        pools = [pool for step in self.steps for pool in step.constants.values()]
        self.constant_bytes = sum(pool.byte_count for pool in pools)

    def generate_files(self) -> CFiles:
        header = generate_header(
            self.model, self.interface, self.arithmetic, self.constant_bytes, self.workspace_bytes
        )
        instructions = sum(step.estimate_instructions() for step in self.steps)
        instructions += input_step.INSTRUCTIONS_PER_ELEMENT * self.buffers[INPUT].element_count
        return CFiles(
            source=self._generate_source(header),
            header=header,
            prefix=self.interface.prefix,
            constant_bytes=self.constant_bytes,
            ram_bytes=self.workspace_bytes + SCORE_BYTES * self.model.net.class_count,
            instruction_estimate=round(instructions),
        )

    def _generate_source(self, header: str) -> str:
        arithmetic = self.arithmetic
        shared_functions = {
            function.name: function.definition
            for step in self.steps
            for kernel in step.kernels
            for function in kernel.functions
        }
        image_size = self.model.preparation.size
        input_functions = input_step.generate_input_functions(
            image_size, self.buffers[INPUT], arithmetic
        )
        code = [*shared_functions.values(), *input_functions]
        sections = list(code)
        for step in self.steps:
            arrays = [text for pool in step.constants.values() for text in pool.definitions]
            sections += [step.title, *arrays, *step.functions]
            code += step.functions
        preprocessing = generate_preprocessing_functions(
            self.model.preparation, self.interface.preprocess_signature
        )
        sections += preprocessing
        code += preprocessing + arithmetic.generate_score_transform()
        notes = format_comment(
            f"A convolutional net; its header says how to use it. {arithmetic.summary} "
            "Activations are stored as [row][column][channel], with any padding. Each run_layer "
            "function computes one layer, together with the pooling that follows it."
        )
        is_includable = INCLUDABLE_NAME.fullmatch(self.name)
        parts = [
            f"{C_SIGNATURE}\n{notes}",
            f'#include "{self.name}.h"' if is_includable else header.rstrip(),
            *arithmetic.static_assertions,
            *select_definitions("\n".join(code)),
            *sections,
            *self._generate_public_functions(),
        ]
        return "\n\n".join(parts) + "\n"

    def _format_pointer(self, block_name: str, c_type: str) -> str:
        """Return a pointer to a block of the workspace."""
        index = self.offsets[block_name] // ELEMENT_BYTES[c_type]
        return format_sum((f"workspace->{WORKSPACE_MEMBERS[c_type]}", 1), constant=index)

    def _format_buffer(self, name: str) -> str:
        if name == self.model.net.nodes[-1].name:
            return "scores"
        return self._format_pointer(name, self.buffers[name].encoding.c_type)

    def _generate_public_functions(self) -> list[str]:
        prefix, class_count = self.interface.prefix, self.model.net.class_count
        calls = [f"{input_step.FUNCTION_NAME}(pixels, {self._format_buffer(INPUT)});"]
        for step in self.steps:
            buffer_names = *step.step.input_names, step.step.output_name
            arguments = [self._format_buffer(name) for name in buffer_names]
            if step.scratch_bytes:
                arguments.append(self._format_pointer(_get_scratch_name(step), "int16_t"))
            calls.append(f"{step.function_name}({', '.join(arguments)});")
        argmax = [
            f"{self.arithmetic.value_type} scores[{class_count}];",
            "int best = 0;",
            f"{prefix}_scores_in(pixels, scores, workspace);",
            *format_block(
                f"for (int i = 1; i < {class_count}; i++)",
                ["if (scores[i] > scores[best]) best = i;"],
            ),
            "return best;",
        ]
        scores_in, classify_in = self.interface.format_signatures(has_workspace=True)
        scores, classify = self.interface.format_signatures(has_workspace=False)
        return [
            format_function(scores_in, calls + self.arithmetic.generate_score_transform()),
            format_function(classify_in, argmax),
            f"#ifndef {self.interface.macro_prefix}_NO_STATIC_WORKSPACE\n"
            f"static {prefix}_workspace shared_memory;",
            format_function(scores, [f"{prefix}_scores_in(pixels, scores, &shared_memory);"]),
            format_function(classify, [f"return {prefix}_classify_in(pixels, &shared_memory);"])
            + "\n#endif",
        ]


def _get_scratch_name(step: StepGenerator) -> str:
    """Return the name of a step's scratch block. No layer's name can contain a dot."""
    return f"{step.function_name}.scratch"
