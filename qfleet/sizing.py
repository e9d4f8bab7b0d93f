"""Fits a run to this machine: how many parts and threads, and whether the memory is enough."""

import sys
import time
from typing import NamedTuple

import numpy as np

from qfleet.actors.chunker import Chunker
from qfleet.actors.envs.base import Envs
from qfleet.common import chunk
from qfleet.common.config import Config
from qfleet.common.errors import UsageError
from qfleet.common.hardware import usable_cores, usable_memory_bytes
from qfleet.common.returns import ReturnRule
from qfleet.common.task import Task
from qfleet.learner.limiter import window_steps
from qfleet.learner.pipeline import BUFFERS
from qfleet.replay_server.priorities import SumTree
from qfleet.replay_server.store import ChunkStore

_MB = 2**20
_RAY_BYTES = 1000 * _MB
_TORCH_PROCESS_BYTES = 400 * _MB
_SHARD_PROCESS_BYTES = 150 * _MB
_TRIAL_SECONDS = 1.0
# By whether the task has images.
_TRIAL_TICKS = {False: 5, True: 96}
_SECONDS_PER_SAMPLE = {False: 8e-6, True: 75e-6}  # roughly, for the default network on one core
_BUSIER_LATER = 1.25  # a trained agent's frames compress less well than a random one's
_CHUNK_OVERHEAD_BYTES = 64
_SAMPLE_INDEX_BYTES = 42


class Memory(NamedTuple):
    replay_bytes: int
    object_store_bytes: int


class Trial(NamedTuple):
    """What a moment's random play showed."""

    bytes_per_step: float
    seconds_per_step: float


def place(config: Config, task: Task, on_gpu: bool, seconds_per_step: float) -> Config:
    """Fill in the numbers of actors, shards and learner threads that the user left open."""
    cores, in_process = usable_cores(), config.runtime.in_process
    # On a CPU the learner is usually the limit, and gets most of the cores. For a GPU its threads only decode.
    decoders = max(1, cores // 5)
    actors = config.actors.count
    if actors is None:
        usual = 1 if not task.images else cores - decoders - 2 if on_gpu else cores // 4
        to_keep_up = round(seconds_per_step / (config.replay.ratio * _SECONDS_PER_SAMPLE[task.images]))
        actors = 1 if in_process else max(1, usual, min(to_keep_up, cores))
        actors = min(actors, config.rounds.episodes or config.rounds.steps or actors)
        while actors > 1 and window_steps(_with_actors(config, actors)) > config.replay.capacity / 8:
            actors -= 1
    shards = config.replay.shards or (1 if in_process else max(2, actors // 4))
    shards = min(shards, config.replay.capacity // config.replay.chunk_steps)
    spare_cores = cores if in_process else cores - actors - (cores > 4)
    threads = config.learner.threads or (1 if not task.images else decoders if on_gpu else min(max(spare_cores, 1), 8))
    return _with_actors(config, actors).replace(
        replay=config.replay.replace(shards=shards), learner=config.learner.replace(threads=threads)
    )


def _with_actors(config: Config, count: int) -> Config:
    return config.replace(actors=config.actors.replace(count=count))


def _chunk_frames_bytes(config: Config, task: Task) -> int:
    return (config.replay.chunk_steps + config.learner.n_step + task.stack - 1) * task.frame_bytes


def try_out(config: Config, envs: Envs) -> Trial:
    task, steps = envs.task, config.replay.chunk_steps
    frames_bytes = _chunk_frames_bytes(config, task)
    if frames_bytes > chunk.MAX_FRAME_BYTES:
        raise UsageError(
            f"A chunk's frames would take {format_bytes(frames_bytes)}; the limit is "
            f"{format_bytes(chunk.MAX_FRAME_BYTES)}. Lower replay.chunk_steps, or shrink the observations."
        )
    chunker = Chunker(task, envs.observations, steps, ReturnRule.of(config))
    rng, end, chunks = np.random.default_rng(0), time.monotonic() + _TRIAL_SECONDS, []
    seconds: list[float] = []
    while len(seconds) < _TRIAL_TICKS[task.images] and (not seconds or time.monotonic() < end):
        actions, began = rng.integers(task.actions, size=len(envs.observations)), time.perf_counter()
        outcome = envs.step(actions)
        seconds.append((time.perf_counter() - began) / len(actions))
        chunks += chunker.add(np.empty(0), actions, outcome, envs.observations)
    if task.images:
        chunks = chunks or chunker.flush()
        size = _BUSIER_LATER * sum(sys.getsizeof(made.data) for made in chunks) / sum(made.length for made in chunks)
    else:  # not compressed
        size = (frames_bytes + 7 * (steps + config.learner.n_step) + _CHUNK_OVERHEAD_BYTES) / steps
    return Trial(size, float(np.median(seconds)))


def _most_stored(config: Config) -> int:
    return min(config.replay.capacity, config.budget.steps or config.replay.capacity)


def regressor_bytes(config: Config, task: Task) -> int:
    """Roughly the most that a regressor's arrays take: the data itself, or a forest."""
    rows = _most_stored(config)
    return max(rows * (task.frame_bytes * task.stack + 16), min(rows * 2400, task.actions * 16 * _MB))


def check_memory(config: Config, task: Task, bytes_per_step: float, weights_bytes: int) -> Memory:
    """Estimate the run's memory, and refuse a run that cannot fit."""
    replay, learner, actors = config.replay, config.learner, config.actors.count or 1
    # The index is made whole at the start; chunks come only as steps are played.
    index_bytes = replay.capacity * (ChunkStore.INDEX_BYTES + (SumTree.SLOT_BYTES if replay.priority_exponent else 0))
    replay_bytes = int(index_bytes + _most_stored(config) * bytes_per_step)
    request_bytes = learner.prefetch_batches * learner.batch_size * replay.chunk_steps * bytes_per_step
    if config.rounds.on:  # a round's update may take all the data
        request_bytes = _most_stored(config) * (bytes_per_step + _SAMPLE_INDEX_BYTES)
    store_bytes = int(200 * _MB + 12 * weights_bytes + 3 * request_bytes + window_steps(config) * bytes_per_step)
    other_bytes = (
        (8 + actors) * weights_bytes
        + 3 * request_bytes
        + 2 * (BUFFERS + 4) * learner.batch_size * task.stack * task.frame_bytes
        + actors * config.actors.envs * _chunk_frames_bytes(config, task)
    )
    if not config.runtime.in_process:
        processes = (actors + 1) * _TORCH_PROCESS_BYTES + (replay.shards or 1) * _SHARD_PROCESS_BYTES
        other_bytes += _RAY_BYTES + store_bytes + processes
    available = usable_memory_bytes()
    if replay_bytes + other_bytes > available:
        remedy = "replay.capacity" if replay_bytes > other_bytes else "--actors, actors.envs or learner.batch_size"
        raise UsageError(
            f"The run cannot fit in memory: a replay of {replay.capacity:,} transitions needs about "
            f"{format_bytes(replay_bytes)} and the rest {format_bytes(other_bytes)}, but {format_bytes(available)} "
            f"is available. Lower {remedy}."
        )
    return Memory(replay_bytes, store_bytes)


def check_fit_memory(config: Config, task: Task, rows: int) -> None:
    """Beyond the table itself, a fit keeps copies of it, and for each action the leaves or neighbours of every row."""
    kwargs = config.learner.network_kwargs
    per_action = {
        "trees": 2 * (kwargs.get("trees") or 50),
        "neighbours": 12 * (kwargs.get("neighbours") or rows**0.5 / 20),
    }
    needed = rows * (8 * task.frame_bytes + (task.actions + 2) * (32 + per_action.get(config.learner.network, 0)))
    if needed > (available := usable_memory_bytes()):
        raise UsageError(
            f"The fit cannot fit in memory: {rows:,} rows with {task.actions:,} actions need about "
            f"{format_bytes(needed)}, but {format_bytes(available)} is available. Use fewer rows, or a smaller model."
        )


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
