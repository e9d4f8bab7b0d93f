import copy

import numpy as np
import pytest
import scripted
import torch
from helpers import ATARI, VECTOR, config_of, random_batch
from torch import nn

from qfleet.common import presets, settings
from qfleet.common.qfunction import NetworkQ, make_network, to_arrays
from qfleet.learner.losses import make_loss
from qfleet.learner.optimisers import Optimiser
from qfleet.learner.update import DqnUpdate

CPU = torch.device("cpu")


def update_of(task=VECTOR, **learner):
    config = config_of(learner={"network": "mlp"} | learner).learner
    return DqnUpdate(config, make_network(config, task), CPU)


def test_the_nature_update_agrees_with_plain_numpy():
    """The reference is written as the paper has it: a summed loss, a clipped error, and 0.01 inside the root."""
    config = settings.to_config(presets.load("nature") | {"learner.target_period_updates": 3}).learner
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
    weights = [parameter.detach().numpy().astype(float) for parameter in network.parameters()]
    update = DqnUpdate(config.replace(precision="fp32"), network, CPU)
    start, frozen = copy.deepcopy(weights), copy.deepcopy(weights)
    means, squares = [0 * w for w in weights], [0 * w for w in weights]

    def forward(w, x):
        hidden = np.maximum(x @ w[0].T + w[1], 0)
        return hidden, hidden @ w[2].T + w[3]

    for step in range(1, 11):
        batch = random_batch(VECTOR, 32, seed=step)
        x, actions, rewards, discounts, later, _ = (tensor.numpy() for tensor in batch)
        hidden, q = forward(weights, x)
        errors = rewards + discounts * forward(frozen, later)[1].max(1) - q[np.arange(32), actions]
        assert (np.abs(errors) > 1).any() and (np.abs(errors) < 1).any()
        out = np.eye(2)[actions] * np.clip(errors, -1, 1)[:, None]
        back = (out @ weights[2]) * (hidden > 0)
        for k, gradient in enumerate([back.T @ x, back.sum(0), out.T @ hidden, out.sum(0)]):
            means[k] = 0.95 * means[k] + 0.05 * gradient
            squares[k] = 0.95 * squares[k] + 0.05 * gradient**2
            weights[k] += 2.5e-4 * gradient / np.sqrt(squares[k] - means[k] ** 2 + 0.01)
        frozen = copy.deepcopy(weights) if step % 3 == 0 else frozen

        figures = update.gradient_step(batch)
        update.count()
        np.testing.assert_allclose(figures[1], errors, atol=1e-5)
        for found, due, first in zip(network.parameters(), weights, start, strict=True):
            np.testing.assert_allclose(found.detach().numpy() - first, due - first, rtol=1e-3, atol=2e-7)


def test_adam_and_clipping_agree_with_torchs_own():
    config = config_of(learner={"weight_decay": 0.1, "max_grad_norm": 0.5}).learner
    ours = nn.Sequential(nn.Conv2d(4, 4, 2), nn.Flatten(), nn.Linear(16, 2)).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimiser = Optimiser(config, list(ours.parameters()))
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)
    for scale in (5, 0.001, 1, 3):
        x = torch.randn(8, 4, 3, 3)
        reference.zero_grad()
        for network in (ours, theirs):
            (network(x).square().mean() * scale).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimiser.step(0.01)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_the_late_learning_rate_begins_on_time_also_in_a_loaded_learner(name, reference):
    late = {"late_updates": 3, "learning_rate_late": 0.002}
    learner = {
        "optimiser": name,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "loss": "scripted:last_action_loss",
    } | late
    update = update_of(**learner)
    theirs = copy.deepcopy(update.online)
    optimiser = reference(theirs.parameters(), weight_decay=0.1)
    for seed, rate in enumerate([0.01] * 3 + [0.002] * 3):
        state, update, batch = update.save(), update_of(**learner), random_batch(VECTOR, 8, seed)
        update.load(state)
        update.gradient_step(batch)
        update.count()
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        (scripted.last_action_loss(theirs, None, batch) * batch.weights).mean().backward()
        optimiser.step()
        torch.testing.assert_close(update.online.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("early", "late", "due"),
    [(2, None, [2, 4, 6, 8, 10, 12]), (2, 3, [2, 4, 8, 11]), (1, 4, [1, 2, 3, 4, 5, 9]), (7, 3, [8, 11])],
)
def test_the_late_target_period_counts_from_the_change(early, late, due):
    update, copied = update_of(late_updates=5, target_period_updates=early, target_period_updates_late=late), []
    for seed in range(12):
        update.gradient_step(random_batch(VECTOR, 8, seed))
        update.count()
        if all(map(torch.equal, update.online.parameters(), update.target.parameters(), strict=True)):
            copied.append(update.updates)
    assert copied == due


@pytest.mark.parametrize(
    ("learner", "error", "loss"),
    [
        ({}, 1 + 0.5 * 20 - 1, 9.5),
        ({"loss": "squared"}, 10, 50),
        ({"double": True}, 1 + 0.5 * 10 - 1, 4.5),
        ({"advantage": 0.25}, 1 + 0.5 * 20 - 0.25 * (3 - 1) - 1, 9),
    ],
)
def test_each_setting_gives_its_target(learner, error, loss):
    batch = random_batch(VECTOR, 1)._replace(
        actions=torch.tensor([0]), returns=torch.tensor([1.0]), discounts=torch.tensor([0.5])
    )
    online, target = (lambda _: torch.tensor([[1.0, 3.0]])), (lambda _: torch.tensor([[20.0, 10.0]]))
    assert [x.item() for x in make_loss(config_of(learner=learner).learner)(online, target, batch)] == [loss, error, 1]


@pytest.mark.parametrize("loss", ["huber", "scripted:plain_loss"])
def test_a_sample_of_weight_zero_has_no_effect(loss):
    def trained(weight, reward):
        update, batch = update_of(loss=loss), random_batch(VECTOR, 8)
        batch.weights[3], batch.returns[3] = weight, reward
        update.gradient_step(batch)
        return torch.cat([tensor.detach().flatten() for tensor in update.state()])

    assert torch.equal(trained(0, 50), trained(0, -50))
    assert not torch.equal(trained(1, 50), trained(1, -50))


def test_target_and_actor_copies_include_buffers():
    update = update_of(network="scripted:Normed", target_period_updates=2)
    for seed in range(2):
        update.gradient_step(random_batch(VECTOR, 8, seed))
        update.count()
    actor = NetworkQ(scripted.Normed(VECTOR.observations, 2))
    actor.load(to_arrays(update.online))
    x = random_batch(VECTOR, 4).observations
    due = update.online.eval()(x).detach()
    assert update.online.layers[1].running_mean.abs().sum() > 0
    torch.testing.assert_close(update.target(x), due)
    torch.testing.assert_close(torch.from_numpy(actor.q_values(x.numpy())), due)


@pytest.mark.parametrize("network", ["compact", "nature"])
def test_bf16_gives_nearly_the_fp32_gradient(network, monkeypatch):
    def gradient(bf16):
        monkeypatch.setattr("qfleet.learner.update.uses_bf16", lambda *_: bf16)
        update = update_of(ATARI, network=network, dueling=True)
        update.gradient_step(random_batch(ATARI, 4))
        return torch.cat([mean.flatten() for mean in update._optimiser._means])

    assert 0.98 < torch.cosine_similarity(gradient(True), gradient(False), dim=0) < 1
