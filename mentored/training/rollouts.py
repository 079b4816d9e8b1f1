"""Texts sampled from a mixture, with all that a policy gradient needs of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from mentored.gpu_impl.engine import Lockstep, Settings, Step, Weigher, mixture, pick
from mentored.training.rewards import Reward


class Example(NamedTuple):
    prompt: list[int]
    answer: str | None


class Rollouts(NamedTuple):
    """B texts with N positions in all, on the CPU."""

    rewards: Tensor  # [B]
    owners: Tensor  # [N]: the text that each position belongs to
    states: Tensor  # [N, H]: the draft's hidden state, then the target's
    by_draft: Tensor  # [N]: the emitted token's probability at w = 1
    by_target: Tensor  # at w = 0
    acceptance: Tensor  # [N]: at the weight that was used
    least: Tensor  # at w = 0
    most: Tensor  # at w = 1

    def totals(self, values: Tensor) -> Tensor:
        """Each text's sum of `values` [N]."""
        return values.new_zeros(len(self.rewards)).index_add(0, self.owners, values)


class Task(NamedTuple):
    lockstep: Lockstep
    settings: Settings
    reward: Reward

    def roll_out(self, examples: list[Example], weigher: Weigher, first_stream: int) -> Rollouts:
        """Example i draws from the random stream `first_stream` + i, whatever the weigher."""
        sequences = [
            self.settings.sequence(list(example.prompt), stream)
            for stream, example in enumerate(examples, first_stream)
        ]
        steps = map(_kept, self.lockstep.sample(sequences, weigher))
        columns = [torch.cat(column).cpu() for column in zip(*steps, strict=True)]
        rewards = [
            self.reward(sequence.stop_checker.text, example.answer)
            for sequence, example in zip(sequences, examples, strict=True)
        ]
        return Rollouts(torch.tensor(rewards), *columns)


def constant(weight: float) -> Weigher:
    """The static ensemble."""
    return lambda draft, target: torch.full_like(draft[..., 0], weight)


def _kept(step: Step) -> tuple[Tensor, ...]:
    allowed = mixture(step.draft, step.target, torch.ones_like(step.draft[:, 0]))
    laws = step.emitted, step.target, allowed
    return (
        torch.tensor(step.rows),
        torch.cat(step.states, -1),
        pick(allowed, step.tokens),
        pick(step.target, step.tokens),
        *(torch.minimum(step.draft, law).sum(-1) for law in laws),
    )
