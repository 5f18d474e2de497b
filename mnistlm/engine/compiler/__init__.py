"""Compiles a network to an execution plan of symbolic kernel calls.

Nothing here resolves an address or does arithmetic on activations. In order of use:

    programs, derivative_programs   the entry points: one method for each kind of program
    cost_model                      splits a batch into blocks, and schedules each layer
    input_pipeline                  uint8 images to the input tensor, with augmentation
    lowering, stages/               each layer to stages, which emit the ops of each pass
    graph                           the forward, Jacobian-vector and backward passes over stages
    conv_*, precision, gemm_tiling  convolutions as GEMMs, and GEMMs as register tiles
    loss_heads                      network outputs to scores, losses and gradients
    backward_pass, gradient_sinks   the kinds of backward pass, and where weight gradients go
    plan_builder, ir                ops, buffers, tensors and offset tables
    integer/                        the forward pass of a quantized network
"""
