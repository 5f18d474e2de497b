"""An op's arguments are checked against its kernel's signature when it is emitted."""

import numpy as np
import pytest

from mnistlm.engine.compiler.ir import Block
from mnistlm.engine.compiler.plan_builder import PlanBuilder


def test_emit_rejects_arguments_that_do_not_match_signature():
    plan = PlanBuilder(Block(True, 1))
    buffer = plan.allocate("x", 64)
    plan.emit("fill", buffer, np.int64(64), 0)
    with pytest.raises(TypeError, match="takes 3 arguments, got 1"):
        plan.emit("fill", buffer)
    with pytest.raises(TypeError, match="address"):
        plan.emit("fill", 64, buffer, 0)
    assert len(plan.ops) == 1
