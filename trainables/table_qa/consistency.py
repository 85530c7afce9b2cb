"""Similar questions should have similar programs, which tells a true program from one that is right by chance."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from trainables.table_qa.programs import signature_of
from trainables.table_qa.questions import Question
from trainables.table_qa.tables import kind_of
from trainables.table_qa.text import STOP_WORDS, stem

Shares = list[tuple[bytes, float]]  # signatures of a question's likeliest programs, with their shares of probability

_NEIGHBOURS, _PROGRAMS = 10, 5
_ROWS_AT_ONCE = 500


def similar_questions(questions: Sequence[Question]) -> dict[str, list[tuple[str, float]]]:
    """By the cosine of TF-IDF vectors of words and pairs of words, with entities and columns reduced to their kinds."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    vectorizer = TfidfVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), dtype=np.float32)
    vectors, found = vectorizer.fit_transform(map(_pattern, questions)), {}
    for start in range(0, len(questions), _ROWS_AT_ONCE):
        for row, cosines in enumerate((vectors[start : start + _ROWS_AT_ONCE] @ vectors.T).toarray(), start):
            cosines[row] = 0
            nearest = np.argpartition(-cosines, min(_NEIGHBOURS, len(cosines) - 1))[:_NEIGHBOURS]
            pairs = ((questions[other].id, round(float(cosines[other]), 4)) for other in nearest)
            found[questions[row].id] = [pair for pair in pairs if pair[1]]
    return found


def shares_of(programs: Sequence[bytes], chances: Sequence[float]) -> Shares:
    """The programs come likeliest first, and their chances add up to 1."""
    return list(zip(map(signature_of, programs[:_PROGRAMS]), chances, strict=False))


def support(
    programs: Sequence[bytes], neighbours: Sequence[tuple[str, float]], cache: Mapping[str, Shares]
) -> list[float]:
    votes: dict[bytes, float] = defaultdict(float)
    for other, similarity in neighbours:
        for signature, share in cache.get(other, ()):
            votes[signature] += similarity * share
    return [votes[signature_of(program)] for program in programs]


def _pattern(question: Question) -> str:
    names = {stem(word) for column in question.table.columns for word in column.name_words if word not in STOP_WORDS}
    words = ["<column>" if stem(word) in names else word for word in question.words]
    for entity in question.entities:
        for place in range(entity.start, entity.end):
            if words[place] not in STOP_WORDS | {"first", "<column>"}:
                words[place] = f"<{kind_of(entity.values[0])}>"
    return " ".join(word for word, before in zip(words, ["", *words], strict=False) if word != before)
