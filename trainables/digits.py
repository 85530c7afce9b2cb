"""`tabular` on scikit-learn's 8x8 handwritten digits, which need no download."""

from typing import Any

import pyarrow as pa

from orchestration import Splits, Tasks
from trainables.tabular import Tabular
from trainables.tabular.data import encode_splits
from trainables.tabular.reading import TableSettings


class DigitsSettings(TableSettings):
    target: str = "digit"


class Digits(Tabular):
    Data = DigitsSettings

    def data(self, settings: Any) -> Splits | Tasks:
        from sklearn.datasets import load_digits

        digits = load_digits()
        table = pa.table({**dict(zip(digits.feature_names, digits.data.T, strict=True)), "digit": digits.target})
        return encode_splits(table, "digits", settings, self.fitted, self.inherited)
