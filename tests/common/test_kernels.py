"""The kernels give what torch's own layers do."""

import copy
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ATARI, config_of, random_batch
from hypothesis import given, settings
from hypothesis import strategies as st

from qfleet.common.kernels import dense, product
from qfleet.common.kernels.floats import bits_of
from qfleet.common.layers import dense_by_kernel
from qfleet.common.networks import Convolutions, use_kernels
from qfleet.common.qfunction import make_network
from qfleet.learner.optimisers import Optimiser

DTYPES = [torch.float32] + [torch.bfloat16] * product.HAS_BF16


def screens(count, shape, busy, seed):
    """One background, with `busy` patches of noise anywhere on it, the corners included."""
    rng = np.random.default_rng(seed)
    images = np.tile(rng.integers(256, size=shape, dtype=np.uint8), (count, 1, 1, 1))
    for image in images:
        for _ in range(busy):
            frame, y, x = (np.clip(rng.integers(-3, side + 3), 0, side - 1) for side in shape)
            patch = image[frame, y : y + rng.integers(1, 6), x : x + rng.integers(1, 6)]
            patch[:] = rng.integers(256, size=patch.shape)
    return torch.from_numpy(images)


def error(found, due):
    return float((found.double() - due).norm() / due.norm())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("widths", "norm"), [((32, 64, 64), False), ((16, 32, 32), True)])
@settings(max_examples=15)
@given(
    count=st.integers(1, 19),
    shape=st.sampled_from([(4, 84, 84), (4, 39, 36), (4, 50, 44)]),
    busy=st.sampled_from([0, 1, 4, 300]),
    threads=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_fused_convolutions_give_torchs_features_and_gradients(dtype, widths, norm, count, shape, busy, threads, seed):
    torch.manual_seed(seed)
    ours = Convolutions(gym.spaces.Box(0, 255, shape, np.uint8), 1 / 64, widths, norm)
    images = screens(count, shape, busy, seed)
    ours.pixels.centre_on(screens(2, shape, 0, seed + 1))
    bf16 = dtype == torch.bfloat16
    for layer in ours.layers if norm else []:
        if isinstance(layer, torch.nn.GroupNorm):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.2)
    exact = copy.deepcopy(ours).double()
    ours.fuse()
    due, before = exact(images.double()), torch.get_num_threads()
    slopes = torch.rand_like(due)  # of one sign, so that the few ReLUs that rounding flips count for little
    torch.set_num_threads(threads)
    try:
        with torch.autocast("cpu", enabled=bf16):
            found = ours(images)
            with torch.no_grad():
                assert torch.equal(ours(images), found)
        gradients = torch.autograd.grad(found, list(ours.parameters()), slopes.to(dtype))
    finally:
        torch.set_num_threads(before)
    assert "_Trained" in found.grad_fn.name() and found.dtype == dtype
    assert error(found.detach(), due.detach()) < (1e-2 if bf16 else 1e-5)
    for got, right in zip(gradients, torch.autograd.grad(due, list(exact.parameters()), slopes), strict=True):
        assert error(got, right) < (0.2 if bf16 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@given(batch=st.integers(1, 70), width=st.sampled_from([16, 80, 128]), size=st.sampled_from([16, 48, 64]))
def test_the_dense_kernels_give_torchs_outputs_gradients_and_adam(dtype, batch, width, size):
    torch.manual_seed(batch)
    config = config_of(learner={"weight_decay": 0.1, "optimiser_epsilon": 1e-2}).learner
    ours, bias = torch.randn(width, size), torch.randn(width)
    theirs = ours.clone().requires_grad_()
    optimiser, adam = Optimiser(config, [ours]), torch.optim.AdamW([theirs], 0.01, eps=1e-2, weight_decay=0.1)
    working, close = ours.to(dtype), 5e-3 if dtype == torch.bfloat16 else 1e-6
    for _ in range(3):
        inputs, slopes = torch.randn(batch, size).to(dtype), torch.randn(batch, width).to(dtype)
        assert error(dense_by_kernel(inputs, working, bias), inputs.double() @ working.double().T + bias) < close
        at_inputs = torch.empty_like(inputs)
        dense.to_inputs(bits_of(slopes), bits_of(working), bits_of(at_inputs))
        assert error(at_inputs, slopes.double() @ working.double()) < close
        dense.train(bits_of(inputs), bits_of(slopes), optimiser.step_for_kernel(0.01), bits_of(working))
        theirs.grad = slopes.float().T @ inputs.float()
        adam.step()
        torch.testing.assert_close(ours, theirs.detach(), atol=1e-5, rtol=0)
        assert torch.equal(working, ours.to(dtype))


def test_nan_in_a_weight_reaches_the_q_values():
    network = make_network(config_of(learner={"network": "nature"}).learner, ATARI)
    use_kernels(network, bf16=False)
    network.convolutions.layers[0].weight.data[0, 0, 0, 0] = torch.nan
    assert network(random_batch(ATARI, 2).observations).isnan().all()


@pytest.mark.parametrize("shape", [(4, 84, 86), (3, 84, 84), (84, 84, 4), (4, 20, 20)])
def test_other_images_are_left_to_torch(shape):
    convolutions = Convolutions(gym.spaces.Box(0, 255, shape, np.uint8), 1, (16, 32, 32), True)
    use_kernels(convolutions, bf16=False)
    assert "_Trained" not in convolutions(torch.zeros(2, *shape, dtype=torch.uint8)).grad_fn.name()


def test_the_tiles_for_avx2_multiply_too(tmp_path):
    script = """
import numpy as np
from qfleet.common.kernels import product as p
assert p.HAS_FP32 and not p.HAS_BF16 and p._ROWS == 6
a, b, out = np.float32(np.arange(77).reshape(11, 7)), np.float32(np.arange(336).reshape(7, 48)), p.zeros(11 * 48)
bits = lambda array: array.reshape(-1).view(np.uint32)
e = p.every
p.multiply(p.Product(bits(a), e(11, 7), e(7, 1), bits(b), e(7, 48), out, e(11, 48), e(48, 1)))
assert (out.reshape(11, 48) == a @ b).all()
"""
    cpu = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | cpu).returncode == 0
