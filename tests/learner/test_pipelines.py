"""Every way from samples to updates gives what the plain one does. Those marked `cuda` need a GPU."""

import threading
import time

import numpy as np
import pytest
import scripted
import torch
from helpers import VECTOR, config_of, envs_of, random_batch, serve, shards_of

import qfleet
from qfleet.actors.chunker import Chunker
from qfleet.common.qfunction import make_network
from qfleet.common.returns import ReturnRule
from qfleet.learner import graph
from qfleet.learner.decode import Decoder
from qfleet.learner.device_pipeline import DevicePipeline
from qfleet.learner.pipeline import CpuPipeline
from qfleet.learner.prefetch import Prefetcher
from qfleet.learner.update import DqnUpdate

ENV = {"id": "scripted:Scripted", "stack": 4, "kwargs": {"side": 36, "noise": True, "lengths": [9, 30]}}
UPDATES = 20


@pytest.fixture(autouse=True)
def one_thread():
    """As in a learner that has helpers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def material():
    learner = {"network": "compact", "n_step": 2, "batch_size": 8, "target_period_updates": 5, "threads": 1}
    learner |= {"late_updates": 11, "learning_rate_late": 2e-5, "target_period_updates_late": 3}
    config = config_of(env=ENV, learner=learner | {"precision": "fp32"}, replay={"priority_exponent": 0.5})
    envs, (shard,) = envs_of(2, **ENV), shards_of(config)
    chunker = Chunker(envs.task, envs.observations, 16, ReturnRule.of(config))
    for step in range(60):
        actions = np.array([step % 4, step % 3])
        shard.insert(chunker.add(None, actions, envs.step(actions), envs.observations), 0, 0)
    return config, envs.task, serve(shard, 8 * UPDATES)[0]


def train(material, make_pipeline, device="cpu", **learner):
    config, task, samples = material
    settings = config.learner.replace(**learner)
    update = DqnUpdate(settings, make_network(settings, task), torch.device(device))
    pipeline = make_pipeline(settings, task, Decoder(task, ReturnRule.of(config), 0.4), update)
    pipeline.prefetcher.add(samples)
    results = []
    while pipeline.prefetcher:
        pipeline.train()
        results += pipeline.results()
    results += pipeline.results(wait=True)
    pipeline.prefetcher.close()
    assert [result.number for result in results] == list(range(1, UPDATES + 1))
    np.testing.assert_array_equal(np.concatenate([result.ids for result in results]), samples.ids)
    return np.stack([result.figures for result in results])


def plain(*parts):
    return CpuPipeline(*parts, threaded=False)


def eager_on_device(*parts):
    return DevicePipeline(*parts, helpers=2, accelerate=lambda step: step)


def with_helpers(*parts):
    return CpuPipeline(*parts, threaded=True)


def test_running_the_target_network_ahead_changes_nothing(material, monkeypatch):
    monkeypatch.setattr(DqnUpdate, "train_dense_layers_aside", lambda _: None)
    due, threads, real = train(material, plain), [], DqnUpdate.target_values
    monkeypatch.setattr(DqnUpdate, "target_values", lambda *a: threads.append(threading.current_thread()) or real(*a))
    np.testing.assert_array_equal(train(material, with_helpers), due)
    assert set(threads) - {threading.main_thread()}


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("learner", [{}, {"network": "nature", "dueling": True, "double": True}])
def test_it_does_not_matter_which_thread_trains_a_dense_layer(material, monkeypatch, precision, learner):
    found = train(material, with_helpers, precision=precision, **learner)
    monkeypatch.setattr("qfleet.learner.aside.helper_threads", lambda _: None)
    np.testing.assert_array_equal(found, train(material, with_helpers, precision=precision, **learner))


@pytest.mark.parametrize(
    ("learner", "layers"),
    [({}, 1), ({"dueling": True, "double": True}, 2), ({"optimiser": "rmsprop"}, 0), ({"max_grad_norm": 0.1}, 0)],
)
def test_training_the_dense_layers_aside_changes_only_the_rounding(material, learner, layers):
    updates, learner = [], learner | {"network": "nature", "optimiser_epsilon": 1e-4}

    def kept(threaded):
        return lambda *parts: updates.append(parts[-1]) or CpuPipeline(*parts, threaded=threaded)

    found, due = (train(material, kept(threaded), **learner) for threaded in (True, False))
    assert [len(update._aside) for update in updates] == [layers, 0]
    np.testing.assert_allclose(found, due, atol=1e-4)
    torch.testing.assert_close(updates[0].online.state_dict(), updates[1].online.state_dict(), rtol=0, atol=1e-5)


def test_the_device_pipeline_gives_the_same_updates_on_a_cpu(material):
    np.testing.assert_array_equal(train(material, eager_on_device), train(material, plain))


def test_a_step_is_accelerated_again_for_the_late_learning_rate(material):
    used = []

    def make(config, task, decoder, update):
        def accelerate(step):
            frozen = update.learning_rate  # as in a CUDA graph
            return lambda: used.append(frozen) or step()

        return DevicePipeline(config, task, decoder, update, 0, accelerate)

    train(material, make)
    assert used == [1e-4] * 11 + [2e-5] * 9


def test_a_step_that_could_not_be_accelerated_is_not_offered_again(material):
    offered = []
    train(material, lambda *parts: DevicePipeline(*parts, 0, lambda step: offered.append(step) or step))
    assert len(offered) == 1


def test_results_that_are_late_stay_in_order_and_keep_their_buffers(material, monkeypatch):
    monkeypatch.setattr("qfleet.learner.readback.Readback.done", lambda self: False)
    np.testing.assert_array_equal(train(material, eager_on_device), train(material, plain))


def test_the_caller_takes_over_work_from_a_slow_helper():
    prepared = []

    def prepare(samples, number, buffer):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)
        prepared.append((number, threading.current_thread() is threading.main_thread()))
        buffer[:] = samples

    prefetcher = Prefetcher(prepare, [[], [], []], batch_size=2, helpers=1)
    prefetcher.add(list(range(24)))
    for start in range(0, 24, 2):
        samples, buffer = prefetcher.take()
        assert samples == buffer == [start, start + 1]
        prefetcher.release(buffer)
    assert sorted(number for number, _ in prepared) == list(range(12))
    assert {by_caller for _, by_caller in prepared} == {True, False}


def faithful(step, update):
    step()  # capturing trains
    return step


def without_optimiser(step, update):
    def replay():
        before = [tensor.detach().clone() for tensor in update.online.parameters()]
        figures = step()
        for tensor, saved in zip(update.online.parameters(), before, strict=True):
            tensor.data.copy_(saved)
        return figures

    return replay


def with_a_frozen_step_count(step, update):
    return lambda: (update.state()[-1].zero_(), step())[1]


def refusing(step, update):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "warning"),
    [
        (faithful, None),
        (without_optimiser, "different results"),
        (with_a_frozen_step_count, "different results"),
        (refusing, "could not be captured"),
    ],
)
def test_a_graph_is_used_only_if_it_agrees_and_the_check_leaves_no_trace(capture, warning):
    config = config_of(learner={"network": "scripted:Normed", "learning_rate": 0.01}).learner
    update, batch, warnings = (
        DqnUpdate(config, make_network(config, VECTOR), torch.device("cpu")),
        random_batch(VECTOR, 8),
        [],
    )
    before, made = [tensor.detach().clone() for tensor in update.state()], []

    def step():
        return update.gradient_step(batch)

    def fake_capture(step):
        replay = capture(step, update)
        made.append(lambda: replay())
        return made[0]

    chosen = graph.checked(step, update.state(), warnings.append, fake_capture)
    assert chosen is (step if warning else made[0])
    assert [warning in text for text in warnings] == ([True] if warning else [])
    assert all(torch.equal(now, then) for now, then in zip(update.state(), before, strict=True))


@pytest.mark.cuda
def test_pinned_prefetch_gives_the_cpus_updates(material):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        np.testing.assert_allclose(train(material, eager_on_device, "cuda"), train(material, plain), atol=5e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(("network", "optimiser"), [("compact", "adam"), ("nature", "adam"), ("nature", "rmsprop")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_cuda_graph_gives_the_eager_updates(material, network, optimiser, precision):
    learner = {"network": network, "optimiser": optimiser, "precision": precision, "max_grad_norm": 10.0}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        found, due = (train(material, way, "cuda", **learner) for way in (graphed(pytest.fail), eager_on_device))
    np.testing.assert_allclose(found, due, atol=0.05 if precision == "bf16" else 5e-3)


def graphed(warn):
    def make(config, task, decoder, update):
        return DevicePipeline(config, task, decoder, update, 2, lambda step: graph.checked(step, update.state(), warn))

    return make


@pytest.mark.cuda
def test_a_loss_that_cannot_be_captured_runs_eagerly(material):
    warnings = []
    found = train(material, graphed(warnings.append), "cuda", loss="scripted:reading_loss")
    np.testing.assert_allclose(found, train(material, eager_on_device, "cuda", loss="scripted:reading_loss"), atol=0.05)
    assert ["could not be captured" in warning for warning in warnings] == [True]
    assert 0.4 < torch.rand(1000, device="cuda").mean() < 0.6  # as dropout would need


@pytest.mark.cuda
def test_a_learner_that_is_loaded_goes_on_with_its_gpus_random_numbers(material):
    config, task, _ = material
    update = DqnUpdate(config.learner, make_network(config.learner, task), torch.device("cuda"))
    state, due = update.save(), torch.rand(8, device="cuda")
    update.load(state)
    assert torch.equal(torch.rand(8, device="cuda"), due)


@pytest.mark.cuda
def test_a_run_moves_from_a_gpu_to_a_cpu_and_back():
    settings = {"replay.min_size": 200, "actors.envs": 2}
    run = qfleet.train("pong", device="cuda", in_process=True, steps=600, settings=settings)
    for device, steps in (("cpu", 1000), ("cuda", 1400)):
        before = qfleet.load(run)
        run = qfleet.resume(run.path, device=device, steps=steps)
        assert run.status["reason"] == "steps" and qfleet.load(run).updates > before.updates > 0


@pytest.mark.cuda
def test_rounds_run_on_cuda():
    settings = {"rounds.episodes": 20, "rounds.fits": 300, "learner.gamma": 0.9, "exploration.epsilon_end": 1}
    placement = {"device": "cuda", "in_process": True}
    run = qfleet.train("scripted:ScriptedChain-v0", preset="batch-replay", settings=settings, episodes=60, **placement)
    np.testing.assert_allclose(qfleet.load(run).q_values(np.arange(10, 14)), scripted.Chain.exact_q(0.9), rtol=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("in_process", [True, False])
def test_a_run_on_cuda_learns_and_loads_on_a_cpu(in_process, capsys):
    run = qfleet.train("CartPole-v1", device="cuda", in_process=in_process, target_score=150, steps="100k")
    assert run.status["reason"] == "target_score" and "Warning" not in capsys.readouterr().err
    agent = qfleet.load(run.path)
    assert {tensor.device.type for tensor in agent.network.state_dict().values()} == {"cpu"}
    assert qfleet.evaluate(agent, episodes=5).mean > 100
