"""Every mistake gets exit status 2 and its cause, before any cluster starts or any folder is made."""

import shlex
from pathlib import Path

import pytest
import torch

MISTAKES = {
    "train": "Name an environment",
    "train pnog": "Did you mean 'pong'",
    "train ALE/Brekout-v5": "Did you mean 'breakout'",
    "train cartpole": "Did you mean 'CartPole-v",
    "train nowhere:Env-v0": "Cannot import 'nowhere'",
    "train scripted:Chian": "Did you mean 'Chain'",
    "train scripted.py:Chain": "not a module name",
    "train scripted:frame": "is called as",
    "train collections:OrderedDict": "not a gymnasium.Env",
    "train Pendulum-v1": "continuous actions",
    "train scripted:Spaces --set env.kwargs.name=sequence": "without a fixed size",
    "train CartPole-v1 --set env.kwargs.gravity=3": "gravity",
    "train scripted:Sloppy --set env.kwargs.mistake=no_seed": "reset is called as (seed",
    "train scripted:Sloppy --set env.kwargs.mistake=old_reset": "should return (observation, info)",
    "train scripted:Sloppy --set env.kwargs.mistake=old_step": "terminated, truncated, info",
    "train scripted:Sloppy --set env.kwargs.mistake=no_info": "info a dict",
    "train scripted:Sloppy --set env.kwargs.mistake=fractions": "whole numbers from 0 to 255",
    "train scripted:Sloppy --set env.kwargs.mistake=scalar": "shape ()",
    "train CartPole-v1 --set learner.network=scripted:Squeezed": "here (1, 2); it returned (2,)",
    "train pong --set learner.lr=0.1": "Did you mean 'learner.learning_rate'",
    "train pong --preset natrue": "Did you mean 'nature'",
    "train pong --set learner.gama=0.9": "Did you mean 'learner.gamma'",
    "train pong --set gamma=0.9": "Did you mean 'learner.gamma'",
    "train pong --set learner.gamma": "KEY=VALUE",
    "train pong --set learner.gamma=1.5": "learner.gamma = 1.5",
    "train pong --set learner.gamma=nan": "finite",
    "train pong --set learner.gamma=true": "learner.gamma = True",
    "train pong --set learner.advantage=1": "less than 1",
    "train pong --set replay.capacity=1.5": "whole number",
    "train pong --set learner.network=natur": "Did you mean 'nature'",
    "train pong --set learner.loss=hubber": "Did you mean 'huber'",
    "train pong --set env.protocol=nature": "'noop' or 'sticky'",
    "train pong --steps many": "budget.steps",
    "train pong --steps 0": "budget.steps",
    "train pong --frames -4": "frames",
    "train pong --minutes inf": "budget.minutes",
    "train pong --target-score nan": "budget.target_score",
    "train pong --seed -1": "seed",
    "train pong --actors 0": "actors.count",
    "train pong --device tpu": "learner.device",
    "train pong --steps 1k --frames 4k": "not both",
    "train pong --set replay.capacity=1k": "replay.min_size (5,000) exceeds replay.capacity (1,000)",
    "train pong --set exploration.epsilon_start=0.001": "exceeds exploration.epsilon_start",
    "train pong --set env.kwargs.mode=1": "fixed preprocessing",
    "train ALE/Pong-v5 --set env.life_loss_ends_return=true": "contradicts the sticky protocol",
    "train pong --device cpu --set learner.gpus=1": "contradicts",
    "train CartPole-v1 --set env.protocol=sticky": "only to Atari",
    "train CartPole-v1 --preset tabular": "needs discrete",
    "train CartPole-v1 --preset nature": "needs images",
    "train CartPole-v1 --set learner.network_kwargs.hidden=64": "hidden",
    "train CartPole-v1 --set learner.network_kwargs.depth=2": "depth",
    "train CartPole-v1 --set learner.network=scripted:WrongShape": "shape (batch, actions)",
    "train CartPole-v1 --set learner.network=scripted:Constant --set learner.dueling=true": "learner.dueling",
    "train CartPole-v1 --set learner.loss=scripted:scalar_loss": "reduction='none'",
    "train CartPole-v1 --set learner.loss=scripted:misbehave": "online, target, batch",
    "train pong --set replay.capacity=500b": "cannot fit in memory",
    "train pong --device cuda:99": "CUDA",
    "train pong --config absent.toml": "absent.toml",
    "train pong --run /dev/null/run": "run folder",
    "presets fats": "Did you mean 'fast'",
    "eval absent": "not a run folder",
    "eval absent --episodes 0": "episodes",
    "eval absent --epsilon nan": "epsilon",
    "eval absent --protocol stiky": "Did you mean 'sticky'",
}


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setattr("qfleet.training._supervise", lambda *_: pytest.fail("The run was started."))


@pytest.mark.parametrize("command", MISTAKES)
def test_mistake(cli, command):
    status, out, err = cli(*shlex.split(command))
    assert (status, out) == (2, "")
    assert MISTAKES[command] in err and "Traceback" not in err
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("flags", [("--device", "cuda"), ("--set", "learner.gpus=0.5")])
def test_cuda_where_there_is_none(cli, flags, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = cli("train", "CartPole-v1", *flags)
    assert status == 2 and "CUDA" in err


@pytest.mark.parametrize("taken", ["run", "run/notes.txt"])
def test_a_taken_run_folder_is_left_as_it_is(cli, taken):
    Path(taken).parent.mkdir(exist_ok=True)
    Path(taken).write_text("mine")
    status, _, err = cli("train", "CartPole-v1", "--run", "run")
    assert status == 2 and "taken" in err
    assert [path.read_text() for path in Path().rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(("text", "message"), [("[replay\n", "line 1"), ("[replai]\nratio = 1", "'replay.ratio'")])
def test_a_bad_file_is_named(cli, text, message):
    Path("bad.toml").write_text(text)
    status, _, err = cli("train", "pong", "--config", "bad.toml")
    assert status == 2 and "bad.toml" in err and message in err
