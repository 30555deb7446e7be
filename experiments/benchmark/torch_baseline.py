"""The paper's recipe in plain PyTorch: one weight draw a batch, one an example in evaluation."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

PRIOR_STD = 0.03
P_MIN = 1e-5
SLOPE = 3.0
GAMMA = 0.5


class GaussianWeights(nn.Module):
    """A tensor of independent normal weights, with σ = softplus(ρ)."""

    def __init__(self, *shape: int, fan_in: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.randn(shape) / math.sqrt(fan_in))
        self.rho = nn.Parameter(torch.full(shape, math.log(math.expm1(PRIOR_STD))))
        self.register_buffer("prior_mean", self.mean.detach().clone())
        self.register_buffer("prior_std", torch.full(shape, PRIOR_STD))

    def forward(self) -> torch.Tensor:
        std = functional.softplus(self.rho)
        if self.training:
            ratio = std / self.prior_std
            shift = (self.mean - self.prior_mean) / self.prior_std
            self.kl = ((ratio**2 + shift**2 - 1) / 2 - ratio.log()).sum()
        return self.mean + std * torch.randn_like(std)


class Layer(nn.Module):
    """A dense layer, or a 3×3 convolution."""

    def __init__(self, inputs: int, outputs: int, *, convolution: bool = False) -> None:
        super().__init__()
        shape = (outputs, inputs, 3, 3) if convolution else (outputs, inputs)
        self.kernel = GaussianWeights(*shape, fan_in=math.prod(shape[1:]))
        self.bias = GaussianWeights(outputs, fan_in=math.prod(shape[1:]))
        self.operation = functional.conv2d if convolution else functional.linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.operation(x, self.kernel(), self.bias())


def dense_network() -> nn.Module:
    """784-600-600-600-10."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise((784, 600, 600, 600)):
        layers += [Layer(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, Layer(600, 10))


def convolutional_network() -> nn.Module:
    """Two convolutions, pooling and two dense layers, in the order that rpb_jax uses."""
    return nn.Sequential(
        Layer(1, 32, convolution=True),
        nn.ReLU(),
        Layer(32, 64, convolution=True),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        Layer(9216, 128),
        nn.ReLU(),
        Layer(128, 10),
    )


def bounded_cross_entropy(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    clamped = functional.log_softmax(logits, -1).clamp(min=math.log(P_MIN))
    return functional.cross_entropy(SLOPE * clamped, y, reduction="none")


class Stage:
    """One stage of the recursion, trained on the excess loss over its prior."""

    @property
    def version(self) -> str:
        """PyTorch's version, and where it computes."""
        return f"{torch.__version__} on {torch.get_default_device().type}"

    def __init__(self, network: nn.Module, n_eval: int = 60000, delta: float = 0.025) -> None:
        self.posterior = network
        self.reference = copy.deepcopy(network).eval()
        self.optimizer = torch.optim.SGD(network.parameters(), lr=0.005, momentum=0.95)
        self.n_eval = n_eval
        self.confidence = math.log(2 * math.sqrt(n_eval) / delta)
        self.weights = [part for part in network.modules() if isinstance(part, GaussianWeights)]

    @classmethod
    def of(cls, name: str, *, on_gpu: bool) -> Self:
        """A stage for the "dense" or the "convolutional" network, on a GPU if both have one."""
        if on_gpu and torch.cuda.is_available():
            torch.set_default_device("cuda")
        return cls({"dense": dense_network, "convolutional": convolutional_network}[name]())

    def training(self, x: np.ndarray, y: np.ndarray, steps: int) -> Callable[[], float]:
        """Work to time: a number of steps on these images, which have their channels last."""
        batch = _tensors(x, y)

        def work() -> float:
            objectives = [self.step(*batch) for _ in range(steps)]
            return objectives[-1].item()  # Waits for a GPU.

        return work

    def measuring(self, x: np.ndarray, y: np.ndarray) -> Callable[[], int]:
        """Work to time: one draw for each of these images."""
        batch = _tensors(x, y)
        return lambda: self.errors(*batch)

    def kl(self) -> torch.Tensor:
        """As of the last forward pass."""
        return sum(part.kl for part in self.weights)

    def step(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """One update. Returns the objective before it."""
        self.posterior.train()
        with torch.no_grad():
            reference = bounded_cross_entropy(self.reference(x), y)
        excess = bounded_cross_entropy(self.posterior(x), y) - GAMMA * reference
        penalty = ((self.kl() + self.confidence) / (2 * self.n_eval)).sqrt()
        objective = sum(
            weight * (torch.sigmoid(SLOPE * (excess - threshold)).mean() + penalty)
            for threshold, weight in ((0, GAMMA), (1 - GAMMA, 1 - GAMMA), (1, GAMMA))
        )
        self.optimizer.zero_grad()
        objective.backward()
        self.optimizer.step()
        return objective.detach()

    @torch.inference_mode()
    def errors(self, x: torch.Tensor, y: torch.Tensor) -> int:
        """Counts errors, with fresh weights for each example."""
        self.posterior.eval()
        pairs = zip(x, y, strict=True)
        return int(sum(self.posterior(one[None]).argmax() != label for one, label in pairs))


def _tensors(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.as_tensor(x).permute(0, 3, 1, 2), torch.as_tensor(y).long()
