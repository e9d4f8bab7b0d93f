"""A dense layer's passes, each of which reads the weight once and in order: at small batches, that is most of the cost.

Arrays hold bits unless they are said to be float32. A weight is [width, n], and both are multiples of LANES.
"""

from typing import NamedTuple

import numpy as np

from qfleet.common.kernels.floats import kernel, store, to_bits
from qfleet.common.kernels.product import LANES, Product, as_steps, every, multiply, transposed_as_steps, zeros

_BLOCK = 2 * LANES  # rows that are worked on together, in the cache


class Adam(NamedTuple):
    """A step of AdamW on float32 arrays of the weight's shape."""

    weight: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    keep: np.float32  # of the weight, after its decay
    rate: np.float32  # with the means' correction for bias
    squares_correction: np.float32
    epsilon: np.float32
    beta1: np.float32
    beta2: np.float32


@kernel
def forward(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """[batch, n] inputs and a float32 bias to `out` [batch, width]."""
    together, (width, size) = 4 // inputs.itemsize, weight.shape
    taps, rows = every(size // together, together), every(width, size)
    for first in range(0, len(inputs), _BLOCK):
        block = inputs[first : first + _BLOCK]
        lanes = len(block) + -len(block) % LANES
        turned, steps, sums = (
            transposed_as_steps(block, lanes),
            every(len(taps), together * lanes),
            zeros(width * lanes),
        )
        multiply(Product(weight.reshape(-1), rows, taps, turned, steps, sums, every(width, lanes), every(lanes, 1)))
        for sample in range(len(block)):
            for unit in range(width):
                out[first + sample, unit] = to_bits(sums[unit * lanes + sample] + bias[unit], out.itemsize)


@kernel
def to_inputs(slopes: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """The gradient at the outputs, [batch, width], to that at the inputs."""
    together, (width, size), sums = 4 // slopes.itemsize, weight.shape, zeros(out.size)
    rows, out_rows, columns = every(len(out), width), every(len(out), size), every(size, 1)
    for first in range(0, width, 2 * _BLOCK):
        block = weight[first : first + 2 * _BLOCK]
        units, steps = every(len(block) // together, together), every(len(block) // together, together * size)
        multiply(Product(slopes.reshape(-1)[first:], rows, units, as_steps(block), steps, sums, out_rows, columns))
    store(sums, out.reshape(-1))


@kernel
def train(inputs: np.ndarray, slopes: np.ndarray, adam: Adam, working: np.ndarray) -> None:
    """Step the weight down its gradient, which never leaves the cache, and write it to `working`."""
    together, (width, size), one = 4 // inputs.itemsize, working.shape, np.float32(1)
    a, b, steps = as_steps(slopes), as_steps(inputs), -(-len(inputs) // together)
    a_steps, b_steps = every(steps, together * width), every(steps, together * size)
    units, rows, columns = every(width, together), every(LANES, size), every(size, 1)
    gradient, beta1, beta2 = zeros(LANES * size), adam.beta1, adam.beta2
    for first in range(0, width, LANES):
        multiply(Product(a, units[first : first + LANES], a_steps, b, b_steps, gradient, rows, columns))
        block = slice(first, first + LANES)
        weight, means, squares = adam.weight[block].ravel(), adam.means[block].ravel(), adam.squares[block].ravel()
        for k in range(len(gradient)):
            slope, gradient[k] = gradient[k], 0
            mean = means[k] = beta1 * means[k] + (one - beta1) * slope
            square = squares[k] = beta2 * squares[k] + (one - beta2) * slope * slope
            spread = np.sqrt(square * adam.squares_correction) + adam.epsilon
            weight[k] = adam.keep * weight[k] - adam.rate * mean / spread
        if working.itemsize == 2:
            store(weight, working[block].ravel())
