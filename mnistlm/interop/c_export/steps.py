"""Groups a network's layers into steps. Each becomes one C function, which writes one buffer."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mnistlm.interop.c_export.arithmetic import Arithmetic, Encoding
from mnistlm.interop.c_export.dot_product import CFunction
from mnistlm.interop.c_export.memory_planner import Buffer
from mnistlm.interop.c_export.syntax import Expression, Statements
from mnistlm.models.operations import Operation
from mnistlm.spec import INPUT, Net, Node, Padding

POOLING_KINDS = ("window-max", "window-sum")
NO_PADDING = Padding(0, 0, 0, 0)


@dataclass(frozen=True)
class Step:
    """A layer, a pooling layer, or a layer fused with the pooling that alone consumes it."""

    operation: Operation | None
    pooling: Operation | None

    @property
    def nodes(self) -> list[Node]:
        return [operation.node for operation in (self.operation, self.pooling) if operation]

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.nodes[0].inputs

    @property
    def output_name(self) -> str:
        return self.nodes[-1].name


@dataclass(frozen=True)
class Kernel:
    """The C that computes a step's sums for a range of channels, one tile at a time.

    A tile is `channels.step` channels at one position, or one channel at `column_count` output
    columns. `generate_tile(channel, row, column)` stores its sums in the array `sums`. Instruction
    counts are estimates for a Cortex-M4 at -O2.
    """

    channels: range
    generate_tile: Callable[[Expression, Expression, Expression], Statements]
    tile_instructions: float
    generate_setup: Callable[[Expression], Statements] = lambda channel: []  # for each channel step
    setup_instructions: float = 0
    column_count: int = 1
    scratch_bytes: int = 0
    overread_bytes: int = 0  # past the end of the input; those elements are multiplied by zero
    functions: list[CFunction] = field(default_factory=list)

    @property
    def tile_size(self) -> int:
        return self.channels.step * self.column_count


def group_steps(net: Net, operations: list[Operation]) -> list[Step]:
    """Return the steps in order of execution. Fusion saves the unpooled layer's buffer."""
    by_name = {operation.node.name: operation for operation in operations}
    steps = []
    fused_names = set()
    for name, operation in by_name.items():
        consumers = [by_name[consumer.name] for consumer in net.consumers[name]]
        if name in fused_names:
            continue
        if operation.kind in POOLING_KINDS:
            steps.append(Step(None, operation))
        elif len(consumers) == 1 and _is_fusable_pooling(consumers[0]):
            steps.append(Step(operation, consumers[0]))
            fused_names.add(consumers[0].node.name)
        else:
            steps.append(Step(operation, None))
    return steps


def create_buffers(net: Net, steps: list[Step], arithmetic: Arithmetic) -> dict[str, Buffer]:
    """Return the buffer of INPUT and of each step's output. The last one is the scores."""
    paddings: dict[str, list[Padding]] = {}
    for step in steps:
        if step.operation:
            for name in step.input_names:
                paddings.setdefault(name, []).append(step.operation.node.padding)

    def get_max_padding(name: str) -> Padding:
        return Padding(*map(max, zip(NO_PADDING, *paddings.get(name, []), strict=True)))

    input_shape = (net.channels, *net.input_size)
    buffers = {INPUT: Buffer(input_shape, arithmetic.input_encoding, get_max_padding(INPUT))}
    for step in steps:
        node = step.nodes[-1]
        if node is net.nodes[-1]:
            encoding = Encoding(arithmetic.value_type)
            buffer = Buffer(node.shape, encoding, NO_PADDING, is_channels_first=True)
        else:
            buffer = Buffer(node.shape, arithmetic.get_encoding(node), get_max_padding(node.name))
        buffers[node.name] = buffer
    return buffers


def _is_fusable_pooling(operation: Operation) -> bool:
    """Whether this is pooling that reads each input at most once, and has no padding."""
    node = operation.node
    has_overlap = any(stride < side for stride, side in zip(node.stride, node.kernel, strict=True))
    return operation.kind in POOLING_KINDS and not has_overlap and not any(node.padding)
