"""Any regressor with scikit-learn's `fit` and `predict`. It is kept as its labels, and fitted again on loading."""

import functools
from typing import Any

import numpy as np

from qfleet.common.messages import Arrays


@functools.cache
def scikit_learn_regressors() -> dict[str, type]:
    from sklearn.utils import all_estimators

    return dict(all_estimators("regressor"))


class Estimator:
    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        if getattr(model, "random_state", 0) is None:  # or a later fit to the same labels would differ
            model.random_state = seed % 2**32

    def prepare(self, inputs: np.ndarray, queries: np.ndarray, rng: np.random.Generator) -> None:
        self._inputs, self._queries = inputs, queries

    def _fit(self, labels: np.ndarray) -> None:
        from sklearn.base import clone

        self._labels, self._fitted = labels, clone(self._model, safe=False)
        self._fitted.fit(self._inputs.astype(np.float64), labels.copy())

    def fit(self, labels: np.ndarray, restructure: bool) -> np.ndarray:
        self._fit(labels)
        return self.predict(self._queries)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.reshape(self._fitted.predict(features.astype(np.float64)), len(features))

    def arrays(self) -> Arrays:
        return {"inputs": self._inputs, "labels": self._labels}

    def load(self, arrays: Arrays, features: int) -> None:
        self._inputs = arrays["inputs"]
        self._fit(arrays["labels"])
