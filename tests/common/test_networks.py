import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ATARI, config_of, random_batch
from torch import nn

from qfleet.common.layers import Convolution, Dense
from qfleet.common.pixels import Pixels
from qfleet.common.qfunction import make_network, uses_bf16


@pytest.mark.parametrize("bf16", [False, True])
def test_the_compiled_input_layer_equals_the_plain_one(bf16):
    pixels, images = Pixels(ATARI.observations, 1 / 64), random_batch(ATARI, 3).observations
    pixels.centre_on(images)
    with torch.autocast("cpu", enabled=bf16):
        found = pixels(images)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found.float(), (images.float() - images.float().mean((0, 1)).round()) / 64)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((40, 50), (1, 40, 50)),
        ((40, 50, 3), (3, 40, 50)),
        ((3, 40, 50), (3, 40, 50)),
        ((2, 40, 50, 3), (6, 40, 50)),
        ((2, 3, 40, 50), (6, 40, 50)),
    ],
)
def test_channels_are_found_at_either_end(shape, layout):
    assert Pixels(gym.spaces.Box(0, 255, shape, np.uint8), 1)(torch.zeros(2, *shape)).shape == (2, *layout)


@pytest.mark.parametrize(("kernel", "stride", "width"), [(8, 4, 84), (4, 2, 20), (4, 2, 21), (3, 1, 9)])
def test_a_folded_convolution_equals_torchs(kernel, stride, width):
    ours, theirs = Convolution(4, 6, kernel, stride).double(), nn.Conv2d(4, 6, kernel, stride).double()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 4, 30, width, dtype=torch.float64, requires_grad=True)

    def results(layer):
        return layer(x), torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])

    torch.testing.assert_close(results(ours), results(theirs))


def test_the_dense_layers_casts_equal_autocasts():
    ours, theirs, x = Dense(33, 17), nn.Linear(33, 17), torch.randn(5, 33)
    theirs.load_state_dict(ours.state_dict())
    with torch.autocast("cpu"):
        found, due = (
            (y := layer(x), torch.autograd.grad(y.float().square().sum(), layer.weight)) for layer in (ours, theirs)
        )
    torch.testing.assert_close(found, due, rtol=0, atol=0)


def test_the_nature_network_is_the_published_one():
    network = make_network(config_of(learner={"network": "nature"}).learner, ATARI)
    shapes = [tuple(weight.shape) for weight in network.parameters() if weight.ndim > 1]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (6, 512)]
    assert list(network.state_dict())[-4::2] == [
        "streams.0.0.weight",
        "streams.0.2.linear.weight",
    ]  # as runs store them
    assert network.convolutions.pixels(torch.full((1, 4, 84, 84), 255, dtype=torch.uint8)).unique().tolist() == [1]


def test_a_dueling_head_centres_its_advantages_in_fp32():
    network = make_network(config_of(learner={"network": "compact", "dueling": True}).learner, ATARI)
    images = random_batch(ATARI, 2).observations
    with torch.no_grad(), torch.autocast("cpu"):
        before = network(images)
        network.head.linear.bias += torch.tensor([3.0] + [100] * 6)
        assert before.dtype == torch.float32
        torch.testing.assert_close(network(images), before + 3, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("learner", "due"),
    [
        ({}, True),
        ({"precision": "fp32"}, False),
        ({"network": "scripted:Constant"}, False),
        ({"loss": "scripted:plain_loss"}, False),
        ({"network": "scripted:Constant", "precision": "bf16"}, True),
    ],
)
@pytest.mark.parametrize("hardware", [True, False])
def test_bf16_needs_the_hardware_and_for_users_code_their_word(learner, due, hardware, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: hardware)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert uses_bf16(config_of(learner=learner).learner, torch.device("cpu")) == (due and hardware)
