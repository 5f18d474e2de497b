"""Pruning and quantization of a trained classifier.

pruning          the rounds of pruning and retraining
weight_selection chooses the weights, or the groups of weights, to remove
obs              Optimal Brain Surgeon: saliencies, and refitting the remaining weights
channel_groups   the channels that must be removed together
channel_removal  drops the channels that pruning has disconnected
quantization     activation ranges and weight scales of an integer network
gptq             rounds weights with error compensation
least_squares    the layer-wise regression that `obs` and `gptq` share
calibration      the samples that all of these measure
"""
