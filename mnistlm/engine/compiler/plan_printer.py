"""Formats a network's training step as text, for `describe --plan`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from mnistlm.engine import abi
from mnistlm.engine.compiler.cost_model import Schedule, needs_padded_blocks
from mnistlm.engine.compiler.gradient_sinks import OptimizerConfig
from mnistlm.engine.compiler.normalized_step import create_optimizer_step
from mnistlm.engine.compiler.plan_builder import CONSTANT_NAME
from mnistlm.engine.compiler.programs import Compiler
from mnistlm.engine.compiler.stages.base import ConvolutionStage
from mnistlm.engine.ops import BufferRef, Op, Task
from mnistlm.engine.runtime.linker import LinkedPlan
from mnistlm.engine.target import LANES, get_target
from mnistlm.spec import Net
from mnistlm.utils.formatting import format_count

MODE_NAMES: dict[object, str] = {
    abi.MODE_STORE: "store",
    abi.MODE_ADD: "add",
    abi.MODE_ADD_SQUARES: "add squares",
    abi.MODE_SGD_STEP: "SGD step",
    abi.MODE_MOMENTUM_STEP: "momentum step",
    abi.MODE_STORE_RELU: "store ReLU",
}


def format_plan(net: Net, optimizer: OptimizerConfig) -> Iterator[str]:
    """Yield lines: the memory use, each layer's schedule, and the kernel calls of each phase."""
    compiler = Compiler(net, net.input_size, training=True)
    batch_size = net.spec.train.batch_size
    step = create_optimizer_step(net, compiler.layout, optimizer)
    graph = compiler.emit_training_step(
        step.state[abi.STATE_WEIGHTS],
        step,
        batch_size,
        augment=net.spec.distort.severity > 0,
        pad_blocks=needs_padded_blocks(net, batch_size),
    )
    plan = graph.builder.build()
    lane_axis = "samples" if graph.builder.block.samples_in_lanes else "channels"
    blocks = format_count(plan.block_count, "block")
    yield (
        f"A step of {batch_size} is {blocks} of {plan.block_size}, "
        f"with {lane_axis} in the {LANES} lanes of {get_target().instruction_set}."
    )
    scratch_kb = LinkedPlan(plan).scratch_size // 1024
    slot_kb = plan.slot_size // 1024
    yield f"A thread's scratch is {scratch_kb:,} kB, and a block's slot {slot_kb:,} kB."
    yield "\nSchedules"
    for layer_name, stage in graph.get_stages(ConvolutionStage).items():
        yield f"  {layer_name}: {_format_schedule(stage.schedule)}"
    phases = [plan.prelude, *plan.phases] if plan.prelude else plan.phases
    for number, tasks in enumerate(phases, start=1):
        if len(tasks) == plan.block_count and all(task is tasks[0] for task in tasks):
            yield f"\nPhase {number}: each block"
            yield from _format_tasks(tasks[:1])
        else:
            yield f"\nPhase {number}: {format_count(len(tasks), 'task')} in all"
            yield from _format_tasks(tasks)


def _format_schedule(schedule: Schedule) -> str:
    tile = schedule.winograd_tile
    traits = [f"Winograd, {tile}×{tile} tiles" if tile else "direct"]
    if schedule.is_depthwise:
        traits = ["depthwise"]
    if not schedule.is_fully_connected:
        traits.append("sparse")
    if schedule.bfloat16:
        traits.append("bfloat16")
    if schedule.split_by_rows:
        traits.append("split by rows")
    scope = "over the whole batch" if schedule.batch_weight_gradient else "in each block"
    return f"{', '.join(traits)}; weight gradient {scope}"


def _format_tasks(tasks: list[Task]) -> Iterator[str]:
    """Group consecutive ops by layer, and count the calls that differ only in their offsets."""
    ops = (op for task in tasks for op in task)
    for layer_name, layer_ops in groupby(ops, key=lambda op: op.layer):
        yield f"  {layer_name}"
        for call, count in Counter(map(_format_call, layer_ops)).items():
            multiplier = f"{count} ×" if count > 1 else ""
            yield f"    {multiplier:>6} {call}"


def _format_call(op: Op) -> str:
    """Show the kernel and its non-constant buffers, and for a GEMM its dimensions and mode."""
    names = [value.buffer.name for value in op.arguments if isinstance(value, BufferRef)]
    call = f"{op.kernel.name}({', '.join(name for name in names if name != CONSTANT_NAME)})"
    if not op.kernel.name.startswith("gemm_"):
        return call
    arguments = op.named_arguments
    dimensions = [arguments[name] for name in ("row_count", "col_count", "depth")]
    if arguments["batch_count"] != 1:
        dimensions.insert(0, arguments["batch_count"])
    return f"{call} {'×'.join(map(str, dimensions))}, {MODE_NAMES[arguments['mode']]}"
