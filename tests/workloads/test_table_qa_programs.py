"""The language of table_qa, its answer matching, and its decoding."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from trainables.table_qa import warm_start
from trainables.table_qa.acting import replayed
from trainables.table_qa.answers import Answer, written
from trainables.table_qa.consistency import shares_of, similar_questions, support
from trainables.table_qa.cursors import follow, start, trace
from trainables.table_qa.decoding import decode
from trainables.table_qa.generation import generated_questions
from trainables.table_qa.inputs import in_common_sizes
from trainables.table_qa.operators import NAMES
from trainables.table_qa.parser import Parser, stacked
from trainables.table_qa.programs import from_saved, readable, signature_of
from trainables.table_qa.reading import inline_table, question_of
from trainables.table_qa.replay import Replay
from trainables.table_qa.settings import ParserSettings
from trainables.table_qa.tables import members
from trainables.table_qa.text import Date

CITIES = """City,Land,People,Founded
Oslo,Norway,"1,700",3 May 1048
Bergen,Norway,290,"June 5, 1070"
Malmö,Sweden,350,1275
Lund,Sweden,90,7 June 1020
Aarhus,Denmark,350,
Total,,"2,780",
"""
ASKED = "oslo or lund in norway with 350 in june 1070"
VARIABLES = "city land _ people _ year founded oslo lund norway _ _ _ either 350 1070 date"
TINY = "a,b\nx,1\ny,2\n"


def ask(text, table=CITIES, answer="x"):
    return question_of({"question": text, "answer": answer}, text, inline_table(table), True)


def program_of(text):
    names = {name: f"v{number}" for number, name in enumerate([*VARIABLES.split(), "r0", "r1"])} | {"all": "all_rows"}
    return from_saved(ask(ASKED), " ".join(names.get(word, word) for word in text.split()) + " <END>")


def endings(cursor):
    """Every finished program and dead end."""
    if not cursor.choices:
        return [cursor]
    return [end for token in members(cursor.choices) for end in endings(cursor.after(token))]


def new_parser(**settings):
    torch.manual_seed(0)
    return Parser(ParserSettings(width=16, **settings), ["a", "which"]).eval().requires_grad_(False)


RESULTS = {
    "hop all land": "Norway|Sweden|Denmark",
    "filter_eq all 350 people hop r0 city": "Malmö|Aarhus",
    "filter_eq all date founded hop r0 city": "Bergen",
    "filter_not_eq all 350 people hop r0 city": "Oslo|Bergen|Lund",
    "filter_ge all 350 people count r0": "3",
    "filter_greater all 350 people hop r0 city": "Oslo",
    "filter_greater all date founded hop r0 city": "Malmö",
    "filter_le all 350 people count r0": "4",
    "filter_less all date founded hop r0 city": "Oslo|Lund",
    "filter_less all 350 year count r0": "0",
    "filter_str_contain_any all either city hop r0 people": "1700|90",
    "filter_str_contain_not_any all norway land hop r0 city": "Malmö|Lund|Aarhus",
    "filter_str_contain_not_any all norway land argmax r0 people hop r1 city": "Malmö|Aarhus",
    "argmin all founded hop r0 founded": "1020-06-07",
    "first all next r0 hop r1 city": "Bergen",
    "last all previous r0 hop r1 city": "Lund",
    "filter_str_contain_any all lund city same r0 land hop r1 city": "Malmö",
    "maximum all people": "1700",
    "minimum all year": "1020",
    "mode all land": "Norway|Sweden",
    "sum all people": "2780",
    "average all people filter_less all r0 people count r1": "4",
    "filter_str_contain_any all lund city first all diff r0 r1 people": "1610",
}


def test_every_operator_gives_its_result_with_either_parser():
    assert {word for text in RESULTS for word in text.split()} >= set(NAMES) and len(NAMES) == 23
    for text, expected in RESULTS.items():
        for sketch_first in (False, True):
            assert "|".join(map(written, follow(ask(ASKED), program_of(text), sketch_first).values)) == expected, text
    shown = readable(ask(ASKED), program_of("filter_str_contain_any all either city hop r0 people"))
    assert shown == '(filter_str_contain_any all_rows ["oslo", "lund"] [City]) (hop v0 [People:number])'


@pytest.mark.parametrize(
    "text",
    [
        "first all",  # rows are no answer
        "first all count all",  # an unused result
        "first all argmax r0 people hop r1 city",  # of one row
        "argmax all city hop r0 city",
        "sum all founded",
        "filter_str_contain_any all oslo land hop r0 city",  # matches nothing
        "filter_eq all 1070 people count r0",
        "filter_ge all oslo people count r0",
        "first all argmax all people diff r0 r1 people",  # the same row
        "first all last all diff r0 r1 year",  # an empty cell
        "first all next r0 next r1 count r1",
    ],
)
def test_what_is_ill_typed_or_pointless_is_masked(text):
    assert follow(ask(ASKED), program_of(text)) is None


@pytest.mark.parametrize(
    ("target", "values", "expected"),
    [
        ("Sebastien Bourdais", ["Sébastien  BOURDAIS."], True),
        ("Think Twice", ['"Think Twice"[3] † (live)'], True),
        ("2010-11", ["2010\u201311"], True),
        ("12,467", [12467.0], True),
        ("33 years", [33.0], True),
        ("4th", ["4.0"], True),
        ("December 20, 1967", [Date(1967, 12, 20)], True),
        ("1967", [Date(1967)], True),
        ("a|b", ["b", "a", "A"], True),
        ("December 20, 1967", [Date(1967, 12)], False),
        ("2006 Kirin Cup", [2006.0], False),
        ("a|b", ["a"], False),
        ("a", ["a", "b"], False),
        ("(a)", ["(b)"], False),
        ("1.5", [1.501], False),
    ],
)
def test_answers_match_by_text_number_or_date(target, values, expected):
    assert Answer(target.split("|")).accepts(values) is expected


@pytest.mark.parametrize(
    ("cells", "suffix", "expected"),
    [
        (["$1,200.5", "\u22123", "3:36", "2nd"], "number", [1200.5, -3, 216, 2]),
        (["1.700,5", "2 900", "3,25 €"], "number", [1700.5, 2900, 3.25]),
        (["1.700", "2,900", "1.5E+03", "#DIV/0!"], "number", [1.7, 2900, 1500]),
        (["2020/05/17"], "date", [Date(2020, 5, 17)]),
        (["W 21\u20137", "L 3-10"], "num2", [7, 10]),
        (["13/02/2020", "01/03/2020"], "date", [Date(2020, 2, 13), Date(2020, 3, 1)]),
        (["02/13/2020", "01/03/2020"], "date", [Date(2020, 2, 13), Date(2020, 1, 3)]),
        (["01/02/2020", "01/03/2020"], "date", None),
        (["Sept. 3rd", "2020-05-17", "1999"], "date", [Date(-1, 9, 3), Date(2020, 5, 17), Date(1999)]),
    ],
)
def test_cells_are_read_as_numbers_and_dates(cells, suffix, expected):
    table = inline_table("\n".join(f'"{cell}"' for cell in ["name", *cells]))
    assert {own.suffix: list(own.rows_of) for own in table.columns}.get(suffix) == expected


def test_the_warm_start_keeps_right_programs_with_the_likeliest_first():
    question = ask("how many more people does oslo have than lund?", answer="1,610")
    best, *_ = found = warm_start.search(question, question.answer, 1000, 10)
    assert all(follow(question, program).is_right for program in found)
    assert all(part in readable(question, best) for part in ('["oslo"]', '["lund"]', "(diff v0 v1 [People:number])"))
    unasked = ask("people of oslo, lund?", answer="1,610")
    assert warm_start.search(unasked, unasked.answer, 1000, 10) == []


@pytest.mark.parametrize("kind", ["plain", "sketch_first"])
def test_a_wide_beam_finds_every_program_with_the_probability_that_the_learner_gives_it(kind):
    parser, questions = new_parser(parser=kind), [ask("which", "a\nx\ny\n"), ask("which a is x, then", TINY)]
    encoded = parser.encode(parser.inputs(questions))
    beams = decode(parser, encoded, questions, 6000)
    for owner, (question, beam) in enumerate(zip(questions, beams, strict=True)):
        assert {one.cursor.path for one in beam} == {end.path for end in endings(start(question, parser.sketch_first))}
        assert {one.cursor.program for one in beam} - {None} == {end.program for end in endings(start(question))} - {
            None
        }
        assert sum(math.exp(one.log_probability) for one in beam) == pytest.approx(1, abs=1e-4)
        traces = stacked([trace(one.cursor) for one in beam], torch.device("cpu"))
        scores = parser.log_probabilities(encoded, torch.full([len(beam)], owner), traces)
        torch.testing.assert_close(scores, torch.tensor([one.log_probability for one in beam]))


def test_neither_the_rest_of_a_batch_nor_padding_nor_the_answer_changes_a_beam():
    parser, questions = new_parser(), [ask("which a is x", TINY), ask(ASKED), ask("which a is x", TINY, "2")]
    inputs = parser.inputs(questions)
    [alone] = decode(parser, parser.encode(parser.inputs(questions[:1])), questions[:1], 5)
    for own in (inputs, in_common_sizes(inputs)):
        for beam in decode(parser, parser.encode(own), questions, 5)[::2]:
            assert [one.cursor.path for one in beam] == [one.cursor.path for one in alone]
            assert [one.log_probability for one in beam] == pytest.approx([one[1] for one in alone], abs=1e-5)


def test_samples_follow_the_policy():
    parser, questions = new_parser(), [ask("which", "a\nx\ny\n")] * 3000
    [beam] = decode(parser, parser.encode(parser.inputs(questions[:1])), questions[:1], 100)
    drawn = decode(parser, parser.encode(parser.inputs(questions)), questions, 1, at_random=True)
    counts = Counter(one.cursor.path for [one] in drawn)
    assert [counts[one.cursor.path] / 3000 for one in beam] == pytest.approx(
        [math.exp(one[1]) for one in beam], abs=0.03
    )


@pytest.mark.parametrize("at_random", [True, False])
@pytest.mark.slow
def test_exploration_tries_everything_exactly_once(at_random):
    parser, question = new_parser(), ask("which a is x", TINY)
    encoded, entry, tried = parser.encode(parser.inputs([question])), Replay([]).packed(), []
    every = endings(start(question))
    for _ in every:
        replay = Replay.unpacked(entry)
        [found] = decode(parser, encoded, [question], 20, at_random, lambda _, cursor, own=replay: own.untried(cursor))
        if not found:
            break
        for one in found:
            replay.add(one.cursor)
        entry, tried = replay.packed(), tried + [one.cursor.path for one in found]
    assert sorted(tried) == sorted(end.path for end in every)
    assert sorted(replay.programs) == sorted(end.program for end in every if end.is_right) != []


def test_mapo_clips_the_buffers_weight_and_mml_shares_it_out():
    programs, chances = [b"a", b"b", b"c", b"d"], np.array([0.001, 0.004, 0.003, 0.003])
    mapo = ParserSettings(replay_samples=1000)
    for mass, expected in ((0.011, 0.1), (0.7, 0.7)):
        weights = replayed(programs, np.log(chances), mass, mapo)
        assert set(weights) == {b"b", b"c", b"d"} and sum(weights.values()) == pytest.approx(expected)
    weights = replayed(programs, np.log(chances), 0.011, ParserSettings(method="mml"))
    assert weights == pytest.approx({b"b": 0.4, b"c": 0.3, b"d": 0.3})


def test_similar_questions_support_programs_of_the_same_shape():
    questions = generated_questions(300)
    texts, neighbours = {own.id: own.text for own in questions}, similar_questions(questions)
    asked = next(own for own in questions if "difference" in own.text)
    assert [other != asked.id and "difference" in texts[other] for other, _ in neighbours[asked.id]] == [True] * 10

    ours, theirs, same, other = map(
        program_of,
        ("argmax all people hop r0 city", "argmax all year hop r0 land", "argmax all year hop r0 year", "count all"),
    )
    assert signature_of(ours) == signature_of(theirs) != signature_of(same)
    cache = {"near": shares_of([theirs, other], [0.75, 0.25]), "far": shares_of([theirs], [1.0])}
    votes = support([ours, same, other], [("near", 0.8), ("far", 0.1), ("unseen", 1.0)], cache)
    assert votes == pytest.approx([0.8 * 0.75 + 0.1, 0, 0.8 * 0.25])


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("a,b,c\nx,1,p\ny,2,q\nSum,3,\n", [1, 2]),
        ("a;b;c\nx;1;p\ny;2;q\n;3;Total\n;;\n", [1, 2]),
        ("a,c,b\nx,p,1\ny,q,2\nz,total,5\n", [1, 2, 5]),
        ("a,b\nx,-$1700\ny,1.7E3\nz,1.2 million\n", [-1700, 1700, 1_200_000]),
    ],
)
def test_totals_are_left_out_and_numbers_mean_what_they_say(text, numbers):
    [column] = (own for own in inline_table(text).columns if own.suffix == "number")
    assert [cell[0] for cell in column.cells] == numbers
