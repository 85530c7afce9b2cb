"""Seeded worlds. Each is a window on one list of rules, and each question has exactly one answer by those rules."""

import functools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestration import SettingError, digest, files
from trainables.graphlog.settings import Generation

RELATIONS = [f"R_{number}_{sign}" for number in range(10) for sign in "+-"]
LABELS = ["UNK_REL", *RELATIONS]
GROUPS = {f"rule_{number}": group for number, group in enumerate(["train"] * 51 + ["valid"] * 3 + ["test"] * 3)}
RULES_IN_A_WORLD = 20
_WORLD_GRAPH_GROWTH = 60
_MOST_FRUITLESS_DRAWS = 100_000

Chain = tuple[str, ...]
Edge = tuple[int, int, str]


class Rules:
    """`a, b -> c`, with at most one head for a body."""

    def __init__(self, heads: dict[Chain, str]) -> None:
        self.heads = heads
        self.bodies = {name: [body for body in heads if heads[body] == name] for name in RELATIONS}
        self.roles = {
            name: [
                (role, triple) for body in heads for triple in [(*body, heads[body])] for role in _places(name, triple)
            ]
            for name in RELATIONS
        }
        self.conclusions = functools.cache(self._conclusions)

    def _conclusions(self, chain: Chain) -> set[str]:
        """By every order of applying the rules."""
        if len(chain) == 1:
            return set(chain)
        return {
            self.heads[left, right]
            for cut in range(1, len(chain))
            for left in self.conclusions(chain[:cut])
            for right in self.conclusions(chain[cut:])
            if (left, right) in self.heads
        }

    def draw_chain(self, length: int, chance: random.Random) -> Chain:
        """Shorter than asked for where no relation in it can be expanded."""
        chain = chance.choice(list(self.heads))
        while len(chain) < length and (places := [n for n, name in enumerate(chain) if self.bodies[name]]):
            place = chance.choice(places)
            chain = (*chain[:place], *chance.choice(self.bodies[chain[place]]), *chain[place + 1 :])
        return chain

    def grow(self, edges: list[Edge], first_node: int, nodes: int, chance: random.Random, path: int = 0) -> None:
        """Each new node makes the triangle of a rule with an old edge. None opens a way around the first `path`."""
        for new in range(first_node, first_node + nodes):
            start, end, relation = edges[index := chance.randrange(len(edges))]
            if roles := [role for role in self.roles[relation] if role[0] < 2 or index >= path]:
                role, (first, second, head) = chance.choice(roles)
                edges += [
                    [(end, new, second), (start, new, head)],
                    [(new, start, first), (new, end, head)],
                    [(start, new, first), (new, end, second)],
                ][role]


def _places(name: str, triple: Chain) -> list[int]:
    return [place for place, relation in enumerate(triple) if relation == name]


@dataclass(frozen=True)
class Generated:
    rules: dict[Chain, str]
    splits: dict[str, list[dict[str, Any]]]
    world_graph: list[Edge]


def generate(name: str, settings: Generation) -> Generated:
    """A world is the same whichever others are made with it."""
    first = list(GROUPS).index(name)
    rules = Rules(dict(_all_rules(settings.seed)[first : first + RULES_IN_A_WORLD]))
    splits = {}
    for split in ("train", "valid", "test"):
        chance = random.Random(f"{settings.seed} {name} {split}")
        chains = _chains(rules, split, settings, chance)
        splits[split] = [
            _question(next(chains), rules, settings.noise, chance) for _ in range(getattr(settings, split))
        ]
    return Generated(rules.heads, splits, _world_graph(rules, random.Random(f"{settings.seed} {name}")))


def write_worlds(folder: str, names: list[str], settings: Generation) -> None:
    def write(lines: list[Any], *path: str) -> None:
        text = "".join(json.dumps(line) + "\n" for line in lines)
        files.write(files.join(folder, *path), text.encode(), durable=False)

    write([{label: number for number, label in enumerate(LABELS)}], "train", "label2id.json")
    for name in names:
        world = generate(name, settings)
        rules = [{"body": body, "head": head, "p": 1.0} for body, head in world.rules.items()]
        write([{"num_rel": len(RELATIONS) // 2, "rules": rules}], GROUPS[name], name, "config.json")
        write([{"edges": world.world_graph}], GROUPS[name], name, "meta_graph.jsonl")
        for split, questions in world.splits.items():
            write(questions, GROUPS[name], name, f"{split}.jsonl")


def _all_rules(seed: int) -> list[tuple[Chain, str]]:
    chance = random.Random(f"{seed} rules")
    bodies = chance.sample([(a, b) for a in RELATIONS for b in RELATIONS], len(GROUPS) + RULES_IN_A_WORLD - 1)
    return [(body, chance.choice([name for name in RELATIONS if name not in body])) for body in bodies]


@functools.lru_cache(2**16)
def _split_of(chain: Chain, seed: int) -> str:
    """The same in every world, or a shared model would train in one on the test chains of the next."""
    lot = int(digest([seed, chain]), 16) % 100
    return "train" if len(chain) == 2 or lot >= 36 else "valid" if lot >= 20 else "test"


def _chains(rules: Rules, split: str, settings: Generation, chance: random.Random) -> Iterator[Chain]:
    fruitless = 0
    while (fruitless := fruitless + 1) < _MOST_FRUITLESS_DRAWS:
        chain = rules.draw_chain(chance.randint(2, settings.longest), chance)
        if _split_of(chain, settings.seed) == split and len(rules.conclusions(chain)) == 1:
            fruitless = 0
            yield chain
    raise SettingError("data.generate", f"leaves a world with no {split} chain. Change its seed, or raise longest.")


def _question(chain: Chain, rules: Rules, noise: int, chance: random.Random) -> dict[str, Any]:
    edges = [(node, node + 1, relation) for node, relation in enumerate(chain)]
    extra = chance.randint(noise // 2, noise)
    rules.grow(edges, len(chain) + 1, extra, chance, path=len(chain))
    # Neither the numbers nor the order may give the path away.
    chance.shuffle(numbers := list(range(len(chain) + 1 + extra)))
    chance.shuffle(edges)
    return {
        "edges": [(numbers[start], numbers[end], relation) for start, end, relation in edges],
        "query": (numbers[0], numbers[len(chain)], *rules.conclusions(chain)),
        "resolution_path": numbers[: len(chain) + 1],
        "descriptor": ",".join(chain),
    }


def _world_graph(rules: Rules, chance: random.Random) -> list[Edge]:
    edges: list[Edge] = []
    for (first, second), head in rules.heads.items():
        node = len(edges)
        edges += [(node, node + 1, first), (node + 1, node + 2, second), (node, node + 2, head)]
    rules.grow(edges, len(edges), _WORLD_GRAPH_GROWTH, chance)
    return edges
