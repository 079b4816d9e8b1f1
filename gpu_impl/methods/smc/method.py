"""Each round extends every particle by its drafts and a bonus token, weights it, and resamples."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mentored.gpu_impl.drafters.branching import BranchingDrafter
from mentored.gpu_impl.methods.method import Method, invalid_logits
from mentored.gpu_impl.methods.smc.weights import Weights
from mentored.gpu_impl.models.runner import CacheRow, Runner, upload
from mentored.gpu_impl.request.results import Outcome, Token
from mentored.gpu_impl.request.sampling import Sampling
from mentored.gpu_impl.request.sequence import Sequence, probabilities, repaired, uniforms
from mentored.gpu_impl.request.stopping import StopChecker
from mentored.gpu_impl.verification.numerics import draw, pick
from mentored.spec.errors import MentoredError


@dataclass
class _Particle:
    text: Sequence  # with the settings that the draft follows
    row: CacheRow  # in the target's cache
    pending: list[Token]  # the end of `text`, which the other particles do not all share


class _Swarm(NamedTuple):
    particles: list[_Particle]
    weights: Weights
    prompt_length: int


class _Block(NamedTuple):
    """What one pass says about one particle."""

    tokens: list[Token]  # its drafts, then its bonus token
    draft_logprobs: list[float]
    faults: list[MentoredError | None]  # for each token
    undrafted: Token  # what it takes if the round is redone without drafts


class _Step(NamedTuple):
    tokens: list[Token]
    stop_checker: StopChecker
    log_weight: float


class Smc:
    """`greedy` decodes the texts whose target has one choice: no weight can improve on that."""

    def __init__(
        self,
        target: Runner[Any],
        drafter: BranchingDrafter,
        greedy: Method,
        particles: int,
        ess_threshold: float,
        static: bool,
    ) -> None:
        self._target, self._drafter, self._greedy = target, drafter, greedy
        self._count, self._least_size, self._static = particles, ess_threshold * particles, static
        self._swarms: WeakKeyDictionary[Sequence, _Swarm] = WeakKeyDictionary()

    def start(self, sequence: Sequence) -> None:
        if sequence.sampling.greedy or sequence.sampling.top_k == 1:
            self._greedy.start(sequence)
            return
        # The draft must reach every token that the target allows. So it is never truncated, and
        # it skips users' own processors, which may truncate.
        text = replace(
            sequence,
            ids=list(sequence.ids),
            stop_checker=sequence.stop_checker.fork(),
            sampling=Sampling(sequence.sampling.temperature),
            processor=None if sequence.settings.get("logits_processor") else sequence.processor,
        )
        root = _Particle(text, self._target.admit(), [])
        self._drafter.start(text)
        self._target.prefill(root.row, sequence.ids[:-1])
        particles = [root, *(self._fork(root) for _ in range(self._count - 1))]
        self._swarms[sequence] = _Swarm(particles, Weights(self._count), len(sequence.ids))

    def round(self, sequences: list[Sequence]) -> list[Outcome]:
        if sequences[0] not in self._swarms:
            stats = {"kl": None, "kl_bound": 0.0}
            return [replace(outcome, stats=stats) for outcome in self._greedy.round(sequences)]
        running = [_running(self._swarms[sequence]) for sequence in sequences]
        owners = [s for s, slots in zip(sequences, running, strict=True) for _ in slots]
        blocks = iter(self._extend(owners, [p for slots in running for p in slots.values()]))
        return [
            self._advance(sequence, dict(zip(slots, islice(blocks, len(slots)), strict=True)))
            for sequence, slots in zip(sequences, running, strict=True)
        ]

    def finish(self, sequence: Sequence) -> None:
        if self._swarms.pop(sequence, None) is None:
            self._greedy.finish(sequence)

    def close(self) -> None:
        self._greedy.close()

    def _extend(self, owners: list[Sequence], particles: list[_Particle]) -> list[_Block]:
        """Draft for all particles in one batch, and score them in one pass of the target."""
        texts, device = [particle.text for particle in particles], self._target.info.device
        proposal = self._drafter.propose(texts)
        fed, counts = self._target.padded([text.ids[-1:] for text in texts]), [0] * len(texts)
        if proposal is not None:
            fed, counts = torch.cat((fed, proposal.tokens), 1), proposal.counts
        rows = [particle.row for particle in particles]
        logits = self._target.extend(rows, fed, [count + 1 for count in counts]).logits
        as_target = [replace(s, ids=text.ids) for s, text in zip(owners, texts, strict=True)]
        laws = probabilities(as_target, logits, fed[:, 1:], counts, self._static)
        laws, broken = repaired(laws, self._static)
        # One uniform serves both draws: only one of them is used, and no weight depends on either.
        uniform = uniforms(texts, [1] * len(texts), device)[:, 0]
        drafted = upload(counts, device)[:, None]
        bonus = draw(laws.take_along_dim(drafted[..., None], 1)[:, 0], uniform)
        undrafted = draw(laws[:, 0], uniform)
        tokens = fed.roll(-1, 1).scatter(1, drafted, bonus[:, None])
        by_draft, draft_broken = torch.ones_like(laws[..., 0]), torch.zeros_like(broken)
        if proposal is not None:
            by_draft[:, :-1] = pick(proposal.laws, proposal.tokens)
            draft_broken = proposal.broken[:, None].expand_as(broken)
        columns = (
            *(tokens, pick(laws, tokens), by_draft, broken, draft_broken),
            *(x[:, None].expand_as(tokens) for x in (undrafted, pick(laws[:, 0], undrafted))),
        )
        report = torch.stack([column.float() for column in columns], -1).tolist()
        return [_block(places[: count + 1]) for places, count in zip(report, counts, strict=True)]

    def _advance(self, sequence: Sequence, blocks: dict[int, _Block]) -> Outcome:
        swarm = self._swarms[sequence]
        particles, weights = swarm.particles, swarm.weights
        drafted = sum(len(block.draft_logprobs) for block in blocks.values())
        try:
            steps = {slot: _step(particles[slot], block) for slot, block in blocks.items()}
        except MentoredError as error:
            return Outcome([], drafted, error=error)
        earned = [steps[slot].log_weight if slot in steps else 0.0 for slot in range(self._count)]
        if not weights.multiply(np.array(earned)):
            steps = {
                slot: _step(particles[slot], _Block([b.undrafted], [], [None], b.undrafted))
                for slot, b in blocks.items()
            }
        for slot, step in steps.items():
            self._take(particles[slot], step)
        if weights.effective_size < self._least_size:
            self._resample(swarm, sequence.random.random())
        if _running(swarm):
            final = _release_shared([particles[slot] for slot in weights.alive])
        else:
            final = particles[weights.draw(sequence.random.random())].pending
        length = max(1, len(sequence.ids) + len(final) - swarm.prompt_length)
        bound = -weights.log_evidence / length
        stats = {"kl": None, "kl_bound": bound if math.isfinite(bound) else None}
        return Outcome(final, drafted, stats=stats)

    def _take(self, particle: _Particle, step: _Step) -> None:
        text = particle.text
        self._drafter.advance([text], [Outcome(step.tokens)])
        text.ids += [token.id for token in step.tokens]
        text.stop_checker = step.stop_checker
        particle.pending += step.tokens
        particle.row.rewind(len(text.ids) - 1)  # the last token is read with the next drafts

    def _resample(self, swarm: _Swarm, uniform: float) -> None:
        ancestors, old = swarm.weights.resample(uniform), list(swarm.particles)
        swarm.particles[:] = [
            self._fork(old[ancestor]) if slot and ancestors[slot - 1] == ancestor else old[ancestor]
            for slot, ancestor in enumerate(ancestors)
        ]

    def _fork(self, particle: _Particle) -> _Particle:
        """A copy that shares both models' caches. An ending is replaced, never changed."""
        text = replace(particle.text, ids=list(particle.text.ids))
        self._drafter.fork(particle.text, text)
        return _Particle(text, particle.row.fork(), list(particle.pending))


def _running(swarm: _Swarm) -> dict[int, _Particle]:
    """By slot, the particles that have weight and have not ended."""
    alive = ((slot, swarm.particles[slot]) for slot in swarm.weights.alive)
    return {slot: particle for slot, particle in alive if particle.text.stop_checker.reason is None}


def _block(report: list[list[float]]) -> _Block:
    tokens, draft_logprobs, faults = [], [], []
    for place, (token, by_target, by_draft, broken, draft_broken, _, _) in enumerate(report):
        is_draft = place + 1 < len(report)
        tokens.append(Token(int(token), _log(by_target), "drafted" if is_draft else "bonus"))
        draft_logprobs += [_log(by_draft)] * is_draft
        role = "draft" if draft_broken else "target" if broken else None
        faults.append(invalid_logits(role) if role else None)
    token, chance = report[0][-2:]
    return _Block(tokens, draft_logprobs, faults, Token(int(token), _log(chance), "corrected"))


def _step(particle: _Particle, block: _Block) -> _Step:
    """Follow the block to the particle's end. An EOS is weighted, and nothing after it is."""
    ending, log_weight, taken = particle.text.stop_checker.fork(), 0.0, []
    for place, (token, fault) in enumerate(zip(block.tokens, block.faults, strict=True)):
        if fault is not None:
            raise fault
        taken.append(token)
        ending.push(token.id)
        if token.origin == "drafted":
            log_weight += token.logprob - block.draft_logprobs[place]
        if ending.reason is not None or log_weight == -math.inf:
            break
    return _Step(taken, ending, log_weight)


def _release_shared(particles: list[_Particle]) -> list[Token]:
    """Take from the particles' pending tokens those that all begin with."""
    shared = []
    for tokens in zip(*(particle.pending for particle in particles), strict=False):
        if len({token.id for token in tokens}) > 1:
            break
        shared.append(tokens[0])
    for particle in particles:
        del particle.pending[: len(shared)]
    return shared


def _log(probability: float) -> float:
    return math.log(probability) if probability > 0 else -math.inf
