"""A user's module: environments, networks and losses whose behaviour the tests know exactly."""

import json
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import qfleet

LOG = []  # every step of every Scripted environment in this process


def frame(env, episode, step, side=8):
    """Pixels that spell out where they came from. No real frame is all zero."""
    return np.resize(np.array([1, env, episode, step], np.uint32).view(np.uint8), (side, side))


def spelt(image):
    """(environment, episode, step) of a frame, or None for padding."""
    real, *place = np.ascontiguousarray(image).reshape(-1)[:16].view(np.uint32).tolist()
    return tuple(place) if real else None


def append(folder, name, row):
    with Path(folder, f"{name}-{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")


def read(folder, name):
    return [json.loads(line) for path in Path(folder).glob(f"{name}-*.jsonl") for line in path.read_text().splitlines()]


def misbehave(fault):
    if fault == "raise":
        raise ZeroDivisionError("scripted fault")
    if fault == "exit":
        os._exit(3)
    if fault == "sys.exit":
        raise SystemExit(0)
    time.sleep(600)


class Scripted(gym.Env):
    """Game e lasts `lengths[e]` steps and ends as `endings[e]` says; step t pays `rewards[t]`. All three repeat.

    An environment's number is its seed. A life is lost on the steps in `deaths`.
    """

    def __init__(
        self,
        lengths=(5,),
        endings=("terminated",),
        rewards=(1.0,),
        deaths=(),
        actions=4,
        side=8,
        noise=False,
        sleep=0.0,
        log=None,
        fault=None,
        fault_after=300,
    ):
        self.__dict__.update(locals())
        self.observation_space = gym.spaces.Box(0, 255, (side, side), np.uint8)
        self.action_space = gym.spaces.Discrete(actions)
        self.episode, self.played = -1, 0
        self.screen = np.zeros((side, side), np.uint8)  # reused, as real environments do

    def draw(self):
        self.screen[:] = frame(self.number, self.episode, self.t, self.side)
        if self.noise:
            self.screen[1:] = self.np_random.integers(256, size=(self.side - 1, self.side), dtype=np.uint8)
        return self.screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.number if seed is None else seed
        self.episode, self.t, self.lives = self.episode + 1, 0, 1000
        return self.draw(), {"lives": self.lives}

    def step(self, action):
        self.played += 1
        if self.fault and self.played > self.fault_after:
            misbehave(self.fault)
        if self.sleep:
            time.sleep(self.sleep)
        reward, died = self.rewards[self.t % len(self.rewards)], self.t in self.deaths
        last = self.t + 1 == self.lengths[self.episode % len(self.lengths)]
        ending = self.endings[self.episode % len(self.endings)] if last else None
        row = {"place": (self.number, self.episode, self.t), "action": action, "reward": reward}
        row |= {"ending": ending, "died": died, "pid": os.getpid()}
        append(self.log, "steps", row) if self.log else LOG.append(row)
        self.t, self.lives = self.t + 1, self.lives - died
        ends = ending in ("terminated", "both"), ending in ("truncated", "both")
        return self.draw(), reward, *ends, {"lives": self.lives}


class Chain(gym.Env):
    """States 10 to 13, and actions -1 and 0 for left and right. Right from 13 pays 1 and ends; left pays -0.1."""

    def __init__(self):
        self.observation_space = gym.spaces.Discrete(4, start=10)
        self.action_space = gym.spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(10, 14))
        return self.state, {}

    def step(self, action):
        assert action in (-1, 0)
        won = action == 0 and self.state == 13
        self.state = min(13, max(10, self.state + (1 if action == 0 else -1)))
        return self.state, 1.0 if won else 0.1 * action, won, False, {}

    @staticmethod
    def exact_q(gamma):
        values = gamma ** np.arange(3.0, -1, -1)
        return np.stack([-0.1 + gamma * values[[0, 0, 1, 2]], values], axis=1)


class Spaces(gym.Env):
    """Random observations from the space of the given name."""

    SPACES = {  # noqa: RUF012
        "colour": gym.spaces.Box(0, 255, (40, 48, 3), np.uint8),
        "channels_first": gym.spaces.Box(0, 255, (3, 37, 41), np.uint8),
        "grey": gym.spaces.Box(0, 255, (36, 36), np.uint8),
        "tiny_bool": gym.spaces.Box(0, 1, (10, 10, 4), np.bool_),
        "float_image": gym.spaces.Box(0, 1, (7, 7, 3), np.float64),
        "float64": gym.spaces.Box(-np.inf, np.inf, (3,), np.float64),
        "matrix": gym.spaces.Box(-1, 1, (5, 5), np.float32),
        "scalar": gym.spaces.Box(-1, 1, (), np.float32),
        "integers": gym.spaces.Box(-5, 5, (3,), np.int64),
        "ram": gym.spaces.Box(0, 255, (128,), np.uint8),
        "binary": gym.spaces.MultiBinary(6),
        "discrete": gym.spaces.Discrete(7, start=-3),
        "multi_discrete": gym.spaces.MultiDiscrete([3, 4]),
        "dict": gym.spaces.Dict({"a": gym.spaces.Discrete(3), "b": gym.spaces.Box(0, 1, (2,))}),
        "sequence": gym.spaces.Sequence(gym.spaces.Discrete(2)),
    }

    def __init__(self, name):
        self.observation_space, self.action_space = self.SPACES[name], gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Sloppy(gym.Env):
    """Makes the usual mistake of the given name."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4,), np.uint8), gym.spaces.Discrete(2)

    def __init__(self, mistake):
        self.mistake = mistake
        if mistake == "no_seed":
            self.reset = lambda: None

    def reset(self, *, seed=None, options=None):
        return np.zeros(4) if self.mistake == "old_reset" else (np.zeros(4), {})

    def step(self, action):
        observation = {"fractions": np.full(4, 0.5), "scalar": 1}.get(self.mistake, np.zeros(4))
        ending = {"old_step": (False, {}), "no_info": (False, False, None)}.get(self.mistake, (False, False, {}))
        return observation, 0.0, *ending


class Table(nn.Module):
    def __init__(self, observation_space, actions):
        super().__init__()
        self.start, self.values = observation_space.start, nn.Parameter(torch.zeros(observation_space.n, actions))

    def forward(self, observations):
        return self.values[observations - self.start]


class Constant(nn.Module):
    """The same Q-values for every observation. `ballast` makes the weights large."""

    def __init__(self, observation_space, actions, favourite=0, ballast=0):
        super().__init__()
        self.values = nn.Parameter(torch.eye(actions)[favourite] * 0.5)
        self.register_buffer("ballast", torch.zeros(ballast))

    def forward(self, observations):
        return self.values.expand(len(observations), -1)


class Normed(nn.Module):
    def __init__(self, observation_space, actions):
        super().__init__()
        size = int(np.prod(observation_space.shape))
        self.layers = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(size), nn.Dropout(0.1), nn.Linear(size, actions))

    def forward(self, observations):
        return self.layers(observations.float())


class WrongShape(Constant):
    def forward(self, observations):
        return self.values


class Squeezed(Constant):
    def forward(self, observations):
        return super().forward(observations).squeeze()


def plain_loss(online, target, batch):
    q = online(batch.observations).gather(1, batch.actions[:, None])[:, 0]
    return (q - qfleet.bellman_target(online, target, batch)) ** 2


def scalar_loss(online, target, batch):
    return plain_loss(online, target, batch).mean()


def reading_loss(online, target, batch):
    """Reads a number back from the device."""
    return plain_loss(online, target, batch) * batch.weights.max().item()


def still_loss(online, target, batch):
    """Leaves the weights as they are."""
    return online(batch.observations).sum(1) * 0


def slow_loss(online, target, batch):
    time.sleep(0.004)
    return still_loss(online, target, batch)


def last_action_loss(online, target, batch):
    """Makes the last action the greedy one."""
    return -online(batch.observations)[:, -1]


def describe(batch):
    """Each row of a batch from a stacked Scripted environment, in plain terms."""
    columns = (batch.observations, batch.actions, batch.returns, batch.discounts, batch.next_observations)
    return [
        [[spelt(f) for f in now], int(action), float(total), float(discount), [spelt(f) for f in later]]
        for now, action, total, discount, later in zip(*(column.cpu().numpy() for column in columns), strict=True)
    ]


def recording_loss(online, target, batch):
    """Writes what the learner is given into the folder that the network names."""
    if len(batch.actions) == 16:
        append(online.log, "batches", describe(batch))
    return plain_loss(online, target, batch)


class Recording(Constant):
    def __init__(self, observation_space, actions, log=None, fault=None):
        super().__init__(observation_space, actions)
        self.log, self.fault, self.calls = log, fault, 0


def faulty_loss(online, target, batch):
    """After 40 updates it gives NaN, or misbehaves, as the network says."""
    online.calls += 1
    if online.calls > 40 and online.fault != "nan":
        misbehave(online.fault)
    return last_action_loss(online, target, batch) * (float("nan") if online.calls > 40 else 1)


gym.register("ScriptedChain-v0", entry_point="scripted:Chain", max_episode_steps=6)


class Corridor(Chain):
    """The chain with its state as a vector."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(10, 13, (1,))

    def reset(self, **arguments):
        return np.float32([super().reset(**arguments)[0]]), {}

    def step(self, action):
        state, *rest = super().step(action)
        return np.float32([state]), *rest


class Logged(gym.Wrapper):
    """Writes each transition into LOG, or into the folder `log`."""

    def __init__(self, env, log=None):
        super().__init__(env)
        self.log = log

    def reset(self, **arguments):
        self.last, info = self.env.reset(**arguments)
        return self.last, info

    def step(self, action):
        later, reward, terminated, truncated, _ = result = self.env.step(action)
        row = [np.asarray(self.last).tolist(), action, reward, np.asarray(later).tolist(), terminated, truncated]
        append(self.log, "transitions", row) if self.log else LOG.append(row)
        self.last = later
        return result
