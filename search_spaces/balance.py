"""Policy gradient for a pole on a cart. The data is start states, and actors play episodes from them."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.data import TensorDataset

from orchestration import Actor, Output, Settings, Trainable

LONGEST, TICK = 200, 0.02
LIMITS = torch.tensor([2.4, 2.0, 0.21, 2.0])  # position and angle end an episode here; all four scale the input


def moved(states: Tensor, pushes_right: Tensor) -> Tensor:
    """Barto, Sutton and Anderson's cart (1983): 1 kg, with a pole of 0.1 kg and 1 m, pushed with 10 N."""
    _, speed, angle, spin = states.unbind(1)
    push = (20 * pushes_right - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    twist = (9.8 * angle.sin() - push * angle.cos()) / (2 / 3 - 0.05 * angle.cos() ** 2 / 1.1)
    return states + TICK * torch.stack([speed, push - 0.05 * twist * angle.cos() / 1.1, spin, twist], 1)


def play(model: nn.Module, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, the actions, and whether the pole was still up, by tick and episode."""
    ticks: list[tuple[Tensor, ...]] = []
    is_up = torch.ones_like(states[:, 0], dtype=torch.bool)
    while len(ticks) < LONGEST and is_up.any():
        inputs = states / LIMITS.to(states)
        actions = model(inputs).softmax(1).multinomial(1)[:, 0]
        is_up = is_up & (inputs[:, ::2].abs() < 1).all(1)
        ticks.append((inputs, actions, is_up))
        states = torch.where(is_up[:, None], moved(states, actions), states)
    inputs, actions, is_up = map(torch.stack, zip(*ticks, strict=True))
    return inputs, actions, is_up


class Balance(Trainable):
    class Model(Settings):
        width: int = 32
        discount: float = 0.98

    def data(self, settings: Settings) -> TensorDataset:
        return TensorDataset(0.1 * torch.rand(1000, 4) - 0.05)

    def model(self, settings: Model, data: object) -> nn.Module:
        self.discount = settings.discount
        return nn.Sequential(nn.Linear(4, settings.width), nn.Tanh(), nn.Linear(settings.width, 2))

    def act(self, model: nn.Module, batch: list[Tensor], actor: Actor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, actions, is_up = play(model, batch[0])
        actor.log(reward=is_up.sum(0).float().mean())
        worth = 1 - self.discount ** is_up.flip(0).cumsum(0).flip(0)
        advantages = worth - (worth.sum(1) / is_up.sum(1).clamp(min=1))[:, None]
        return inputs[is_up], actions[is_up], advantages[is_up]

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        inputs, actions, advantages = batch
        return -(Categorical(logits=model(inputs)).log_prob(actions) * advantages).mean()

    def evaluate(self, model: nn.Module, batch: list[Tensor]) -> Output:
        reward = play(model, batch[0])[2].sum(0).float().mean()
        return Output(1 - reward / LONGEST, log={"reward": reward})

    def predict(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"pushes_right": model(batch[0] / LIMITS.to(batch[0])).argmax(1)}
