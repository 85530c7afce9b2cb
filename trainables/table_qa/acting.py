"""An actor's step: explore, rescore the replay buffer, and choose programs and their weights for the learner."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestration import Actor
from trainables.table_qa.consistency import shares_of, support
from trainables.table_qa.cursors import Cursor, follow, trace
from trainables.table_qa.data import Preparation
from trainables.table_qa.decoding import decode
from trainables.table_qa.inputs import Inputs
from trainables.table_qa.operators import END, MOST_EXPRESSIONS
from trainables.table_qa.parser import Encoded, Parser, stacked
from trainables.table_qa.programs import sketch_of
from trainables.table_qa.questions import Question
from trainables.table_qa.replay import Replay
from trainables.table_qa.settings import ParserSettings
from trainables.table_qa.tables import union


class Experience(NamedTuple):
    inputs: Inputs  # of the questions that have programs
    owners: Tensor  # for each program, its question
    traces: Tensor
    weights: Tensor
    sketch_inputs: Inputs | None
    sketches: Tensor


def act(
    parser: Parser, questions: Sequence[Question], actor: Actor, settings: ParserSettings, prepared: Preparation
) -> Experience | None:
    questions = list(dict.fromkeys(questions))  # sampling by category may repeat one
    inputs = parser.inputs(questions)
    encoded, device = parser.encode(inputs), inputs.words.device
    sketch_inputs = parser.sketch_inputs(questions, inputs)
    if actor.number < 0:  # held-out questions, for psi, have no warm start and no neighbours
        prepared = Preparation([], {}, {})
    replays = [
        Replay.unpacked(actor.buffer[question.id])
        if question.id in actor.buffer
        else Replay(list(map(bytes.fromhex, prepared.programs.get(question.id, ()))))
        for question in questions
    ]
    if settings.explore:
        _explore(parser, encoded, questions, replays, settings, sketch_inputs)

    chosen: list[dict[bytes, float]] = []  # for each question, programs with their weights
    masses = []
    for question, replay, scores in zip(
        questions, replays, _rescored(parser, encoded, questions, replays), strict=True
    ):
        order = np.argsort(-scores, kind="stable")[: settings.buffer]
        replay.programs, scores = [replay.programs[place] for place in order], scores[order]
        masses.append(min(1.0, float(np.exp(scores).sum())))
        if settings.consistency and replay.programs:
            actor.cache[question.id] = shares_of(replay.programs, _softmax(scores).tolist())
            votes = support(replay.programs, prepared.neighbours.get(question.id, []), actor.cache)
            scores = scores + settings.consistency * np.array(votes)
        chosen.append(replayed(replay.programs, scores, masses[-1], settings))
    is_covered = [bool(replay.programs) for replay in replays]

    rewards = []
    rest = [1 - sum(programs.values()) for programs in chosen]
    for _ in range(settings.policy_samples if settings.method == "mapo" else 0):
        for owner, [(cursor, _)] in enumerate(decode(parser, encoded, questions, 1, at_random=True)):
            rewards.append(cursor.is_right)
            if replays[owner].add(cursor) and cursor.program:
                chosen[owner][cursor.program] = rest[owner] / settings.policy_samples
    for question, replay in zip(questions, replays, strict=True):
        actor.buffer[question.id] = replay.packed()
    is_clipped = [has and mass < settings.least_replay_weight for has, mass in zip(is_covered, masses, strict=True)]
    actor.log(
        reward=float(np.mean(rewards or masses)),
        clip_frac=float(np.mean(is_clipped)),
        covered=float(np.mean(is_covered)),
        programs=float(np.mean([len(replay.programs) for replay in replays])),
    )

    if not (kept := [owner for owner, programs in enumerate(chosen) if programs]):
        return None
    listed = [(row, owner, *pair) for row, owner in enumerate(kept) for pair in chosen[owner].items()]
    sketches = [sketch_of(program)[:-1].ljust(MOST_EXPRESSIONS, bytes([END])) for _, _, program, _ in listed]
    return Experience(
        Inputs(*(part[kept] for part in inputs)),
        torch.tensor([row for row, *_ in listed]),
        stacked([_trace(questions[owner], program, parser.sketch_first) for _, owner, program, _ in listed], device),
        torch.tensor([weight / len(questions) for *_, weight in listed]),
        sketch_inputs and Inputs(*(part[kept] for part in sketch_inputs)),
        torch.tensor(list(map(list, sketches))),
    )


def replayed(
    programs: list[bytes], scores: NDArray[np.float64], mass: float, settings: ParserSettings
) -> dict[bytes, float]:
    """`mass` is the policy's probability of the whole buffer. MAPO clips it from below, or learning couldn't start."""
    if not programs:
        return {}
    best = np.argsort(-scores, kind="stable")[: settings.replay_from]
    weights = _softmax(scores[best])
    if settings.method == "mapo":
        counts = np.random.multinomial(settings.replay_samples, weights)
        weights = max(mass, settings.least_replay_weight) * counts / settings.replay_samples
    return {programs[place]: float(weight) for place, weight in zip(best, weights, strict=True) if weight}


def _explore(
    parser: Parser,
    encoded: Encoded,
    questions: Sequence[Question],
    replays: list[Replay],
    settings: ParserSettings,
    sketch_inputs: Inputs | None,
) -> None:
    guides = None
    if parser.sketcher and sketch_inputs:
        predicted = parser.sketcher(*sketch_inputs[:-1], beam=settings.sketches).tolist()
        guides = [[bytes([*sketch, END]) for sketch in sketches] for sketches in predicted]

    def allowed(owner: int, cursor: Cursor) -> int:
        choices = replays[owner].untried(cursor)
        if guides is None or (begun := cursor.sketch) is None:
            return choices
        # Where the sketches have been used up, or don't fit the table, exploration goes on without them.
        return choices & union(1 << guide[len(begun)] for guide in guides[owner] if guide.startswith(begun)) or choices

    tried = decode(parser, encoded, questions, settings.explore, settings.explore_by == "sampling", allowed)
    for replay, attempts in zip(replays, tried, strict=True):
        for found in attempts:
            replay.add(found.cursor)


def _rescored(
    parser: Parser, encoded: Encoded, questions: Sequence[Question], replays: list[Replay]
) -> list[NDArray[np.float64]]:
    listed = [(owner, program) for owner, replay in enumerate(replays) for program in replay.programs]
    scores, device = np.zeros(0), encoded.states.device
    if listed:
        traces = stacked([_trace(questions[owner], program, parser.sketch_first) for owner, program in listed], device)
        owners = torch.tensor([owner for owner, _ in listed], device=device)
        scores = parser.log_probabilities(encoded, owners, traces).cpu().double().numpy()
    return np.split(scores, np.cumsum([len(replay.programs) for replay in replays])[:-1])


@functools.lru_cache(2**18)
def _trace(question: Question, program: bytes, sketch_first: bool) -> bytes:
    if not (cursor := follow(question, program, sketch_first)):
        raise ValueError(f"The replay buffer has a program that doesn't fit the question '{question.id}'.")
    return trace(cursor)


def _softmax(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()
