"""Made-up tables and questions. Their answers are worked out here, without the interpreter."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from trainables.table_qa.questions import Question
from trainables.table_qa.reading import question_of
from trainables.table_qa.tables import table_of_text

Row = dict[str, Any]

_THINGS = ("team", "player", "city", "ship", "school", "album")
_GROUPS = {
    "region": ("north", "south", "east", "west"),
    "colour": ("red", "green", "blue", "amber"),
    "country": ("Peru", "Kenya", "Norway", "Japan"),
}
_MEASURES = ("points", "goals", "votes", "visitors", "medals", "awards", "members", "sales")
_SYLLABLES = [first + second for first in "bdklmnrstv" for second in "aeiou"]
_QUESTIONS_A_TABLE = 10


def generated_questions(count: int) -> list[Question]:
    questions = []
    for number, (lines, asked) in enumerate(generate(count)):
        table = table_of_text(f"table {number}", lines)
        questions += [question_of(record, f"{number}-{place}", table, True) for place, record in enumerate(asked)]
    return questions


def generate(count: int) -> Iterator[tuple[list[list[str]], list[Row]]]:
    """Tables as lines of text, each with its questions."""
    generator = random.Random(0)
    for start in range(0, count, _QUESTIONS_A_TABLE):
        thing, group = generator.choice(_THINGS), generator.choice(list(_GROUPS))
        measures, height = generator.sample(_MEASURES, 2), generator.randint(6, 12)
        names = generator.sample(range(len(_SYLLABLES) ** 3), height)
        columns: dict[str, list[Any]] = {
            thing: ["".join(_SYLLABLES[name // 50**place % 50] for place in range(3)).title() for name in names],
            group: generator.choices(_GROUPS[group], k=height),
            "year": generator.sample(range(1980, 2020), height),
            **{measure: generator.sample(range(13, 400), height) for measure in measures},
        }
        header = generator.sample(list(columns), len(columns))
        rows = [{name: columns[name][row] for name in header} for row in range(height)]
        asked = (
            generator.choice(_questions(generator, rows, thing, group, generator.choice(measures)))
            for _ in itertools.count()
        )
        records = [
            {"question": generator.choice(wordings.split("|")) + "?", "answer": str(answer)}
            for wordings, answer in itertools.islice(asked, min(_QUESTIONS_A_TABLE, count - start))
        ]
        yield [header, *([str(cell) for cell in row.values()] for row in rows)], records


def _questions(
    generator: random.Random, rows: list[Row], thing: str, group: str, measure: str
) -> list[tuple[str, Any]]:
    one, other = generator.sample(rows, 2)
    name, kind, year, bound = one[thing], one[group], one["year"], one[measure] + 1
    alike, place = [row for row in rows if row[group] == kind], generator.randrange(len(rows) - 1)
    earlier, later = rows[place][thing], rows[place + 1][thing]

    def best(among: list[Row], sign: int = 1) -> str:
        return str(max(among, key=lambda row: sign * row[measure])[thing])

    return [
        (f"how many {measure} did {name} have|what is the number of {measure} of {name}", one[measure]),
        (f"what is the {group} of {name}|which {group} does {name} have", kind),
        (f"which {thing} is from {year}|what {thing} is listed for the year {year}", name),
        (f"which {thing} had the most {measure}|what {thing} has the highest number of {measure}", best(rows)),
        (f"which {thing} had the fewest {measure}|what {thing} has the least {measure}", best(rows, -1)),
        (f"which {thing} with the {group} {kind} had the most {measure}", best(alike)),
        (f"which had more {measure}, {name} or {other[thing]}", best([one, other])),
        (f"how many {thing} entries have the {group} {kind}|how often is {kind} listed", len(alike)),
        (f"how many had more than {bound} {measure}", sum(row[measure] > bound for row in rows)),
        (f"how many came before the year {year}", sum(row["year"] < year for row in rows)),
        (f"what is the total of all {measure}|what is the sum of the {measure}", sum(row[measure] for row in rows)),
        (f"which {thing} comes after {earlier}|what {thing} is listed below {earlier}", later),
        (f"which {thing} comes before {later}|what {thing} is listed above {later}", earlier),
        (f"which {thing} is listed first|what is the first {thing}", rows[0][thing]),
        (f"what is the difference in {measure} between {name} and {other[thing]}", abs(one[measure] - other[measure])),
    ]
