from pathlib import Path

import pytest

from qfleet.common import hardware, presets, settings
from qfleet.common.config import parse_count
from qfleet.common.errors import UsageError


@pytest.mark.parametrize(
    ("text", "count"),
    [("50k", 50_000), ("10M", 10**7), ("1e6", 10**6), ("1_000_000", 10**6), ("1.1M", 1_100_000), (2e5, 200_000)],
)
def test_counts(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["", "1.5", "1,000", "nan", float("inf"), "1e999999999", True, "k"])
def test_what_is_not_a_count(text):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(text)


@pytest.mark.parametrize(
    ("text", "due"),
    [
        ("learner.gamma = .5", {"learner.gamma": 0.5}),
        ("learner.double=True", {"learner.double": True}),
        ("learner.network=my_module:Net", {"learner.network": "my_module:Net"}),
        ("env.kwargs={map_name='8x8', slip=false}", {"env.kwargs.map_name": "8x8", "env.kwargs.slip": False}),
        ("env.kwargs.size=a=b", {"env.kwargs.size": "a=b"}),
    ],
)
def test_assignments(text, due):
    assert settings.parse_assignment(text) == due


def test_a_file_from_windows_reads_as_a_clean_one():
    text = "# größe\nseed = 3\n[replay]\nratio = 2\n"
    Path("windows.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert settings.read_file(Path("windows.toml")) == {"seed": 3, "replay.ratio": 2}
    Path("wide.toml").write_bytes(text.encode("utf-16"))
    with pytest.raises(UsageError, match="UTF-8"):
        settings.read_file(Path("wide.toml"))


PUBLISHED = {
    "nature": "env.protocol=noop replay.capacity=1000000 replay.min_size=50000 replay.ratio=8 learner.batch_size=32 "
    "learner.gamma=0.99 learner.n_step=1 learner.loss=huber learner.optimiser=rmsprop learner.learning_rate=2.5e-4 "
    f"learner.optimiser_epsilon={0.01 / 32**2} learner.target_period_updates=2500 exploration.epsilon_end=0.1 "
    "exploration.decay_steps=1000000 budget.steps=50000000 replay.priority_exponent=0 learner.double=false",
    "dqn-adam": "env.protocol=sticky replay.capacity=1000000 replay.min_size=20000 replay.ratio=8 "
    "learner.batch_size=32 learner.optimiser=adam learner.learning_rate=6.25e-5 learner.optimiser_epsilon=1.5e-4 "
    "learner.target_period_updates=2000 exploration.epsilon_end=0.01 exploration.decay_steps=250000",
    "apex": "exploration.rule=ladder learner.double=true learner.dueling=true learner.n_step=3 learner.batch_size=512 "
    "replay.capacity=2000000 replay.priority_exponent=0.6 replay.importance_exponent=0.4 replay.first_priority=actor "
    "learner.optimiser=rmsprop learner.learning_rate=6.25e-5 learner.optimiser_epsilon=1.5e-7 "
    "learner.max_grad_norm=40 learner.target_period_updates=2500 replay.min_size=50000 replay.ratio=0.75",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_presets_are_as_published(name):
    found = settings.flatten(settings.to_config(presets.load(name)).model_dump())
    due = {key: value for text in PUBLISHED[name].split() for key, value in settings.parse_assignment(text).items()}
    assert {key: found[key] for key in due} == due
    assert (found["learner.network"], found["learner.advantage"], found["learner.weight_average"]) == ("nature", 0, 0)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [key for key in settings.KEYS if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/memory.max": "1000", "job/step/memory.max": "max"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "1000",
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_count(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "_MEMBERSHIP", tmp_path / "membership")
    assert (hardware.usable_cores(), hardware.usable_memory_bytes()) == (1, 1000)
