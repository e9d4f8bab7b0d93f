"""Draws the bundled tasks."""

from typing import Any

import numpy as np

Colour = tuple[int, int, int]


class Canvas:
    """An RGB picture of the rectangle from `low` to `high`, in a task's own units with y upwards."""

    def __init__(self, low: Any, high: Any, pixels_a_unit: float, background: Colour) -> None:
        import cv2  # only a task that is rendered pays for this import

        self._cv2, self._corner, self._scale = cv2, np.array([low[0], high[1]]), pixels_a_unit
        width, height = np.rint(np.subtract(high, low) * pixels_a_unit).astype(int)
        self.pixels = np.full((height, width, 3), background, np.uint8)

    def _place(self, points: Any) -> np.ndarray:
        return np.rint((np.asarray(points, float) - self._corner) * (self._scale, -self._scale)).astype(np.int32)

    def line(self, points: Any, colour: Colour) -> None:
        self._cv2.polylines(self.pixels, [self._place(points)], False, colour, 2, self._cv2.LINE_AA)

    def disc(self, centre: Any, radius: float, colour: Colour) -> None:
        self._cv2.circle(
            self.pixels, self._place(centre).tolist(), round(radius * self._scale), colour, -1, self._cv2.LINE_AA
        )
