"""What fitted Q iteration needs of a regressor."""

from typing import Any, Protocol

import numpy as np

from qfleet.common.errors import UsageError
from qfleet.common.messages import Arrays


class Regressor(Protocol):
    """Features are float32 [rows, features], and labels and predictions float64 [rows].

    From fit to fit only the labels change, so whatever depends on the features alone is worked out once.
    """

    def prepare(self, inputs: np.ndarray, queries: np.ndarray, rng: np.random.Generator) -> None: ...

    def fit(self, labels: np.ndarray, restructure: bool) -> np.ndarray:
        """Fit the inputs to `labels`, and predict at the queries. Unless told to `restructure`, which the first fit
        is, an averager keeps the weights that it gives the labels."""

    def predict(self, features: np.ndarray) -> np.ndarray: ...

    def arrays(self) -> Arrays:
        """All that `predict` needs. Later fits do not change them."""

    def load(self, arrays: Arrays, features: int) -> None: ...


def checked(name: str, value: Any, least: int) -> Any:
    if value is not None and (type(value) is not int or value < least):
        raise UsageError(f"learner.network_kwargs.{name} = {value!r}: should be a whole number, at least {least}.")
    return value
