"""The same work through pacbb's layers and KL. Its package is called `core`."""

import copy
import math

import torch
from core.distribution import GaussianVariable
from core.distribution.utils import compute_kl, from_copy, from_random
from core.model import dnn_to_probnn
from torch import nn

from experiments.benchmark import torch_baseline


class Stage(torch_baseline.Stage):
    """pacbb has no excess loss, so the objective and the loop are the plain baseline's."""

    def __init__(self, network: nn.Sequential) -> None:
        posterior = nn.Sequential(*map(_ordinary, network))
        rho = torch.tensor([math.log(math.expm1(torch_baseline.PRIOR_STD))])
        self._prior = from_random(posterior, rho, GaussianVariable, requires_grad=False)
        self._posterior = from_copy(self._prior, GaussianVariable)
        reference = copy.deepcopy(posterior)
        dnn_to_probnn(reference, self._prior, self._prior)
        dnn_to_probnn(posterior, self._posterior, self._prior)
        super().__init__(posterior)
        self.reference = reference

    def kl(self) -> torch.Tensor:
        return compute_kl(self._posterior, self._prior)


def _ordinary(layer: nn.Module) -> nn.Module:
    if not isinstance(layer, torch_baseline.Layer):
        return layer
    outputs, inputs, *window = layer.kernel.mean.shape
    return nn.Conv2d(inputs, outputs, 3) if window else nn.Linear(inputs, outputs)
