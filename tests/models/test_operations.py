"""The operations that layers are lowered to, against the float64 reference."""

import numpy as np
import pytest
from helpers.random_networks import make_model, make_random_problem
from helpers.reference import ACTIVATIONS

from mnistlm.models.operations import lower_node
from mnistlm.spec import INPUT


@pytest.mark.parametrize("seed", range(60))
def test_operations_match_reference(seed):
    problem = make_random_problem(seed, sample_count=1)
    model, net, reference = make_model(problem), problem.net, problem.reference
    (image,) = problem.images
    x = reference.prepare_input(image).reshape(net.channels, *net.input_size, 1)
    outputs = {INPUT: x}
    for node in net.nodes:
        if node.codes is None:  # the reference returns the input of an rbf layer
            function, _ = ACTIVATIONS[net.get_activation(node)]
            x = function(lower_node(model, node).forward(*(outputs[name] for name in node.inputs)))
            outputs[node.name] = x
    np.testing.assert_allclose(x.ravel(), reference.forward(image)[0], 1e-4, 1e-5)
