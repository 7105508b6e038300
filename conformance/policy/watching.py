"""Looking at every GEMM input of a model, whatever its policy logs."""

from collections.abc import Callable

import torch

# Takes the layer, "activation", "weight" or "gradient", that tensor as a matrix, and the iteration.
# A weight is [out_features, in_features] in every kind of layer, and comes once a step.
Watcher = Callable[[str, str, torch.Tensor, int], None]
