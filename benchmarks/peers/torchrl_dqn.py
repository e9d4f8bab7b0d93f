"""TorchRL's buffer and loss over ale-py's vector environment, with channels-last convolutions and fused Adam."""

import torch
from ale_py.vector_env import AtariVectorEnv
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

from benchmarks import workload as w


class Nature(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            self.layers.extend([nn.Conv2d(*shape), nn.ReLU(True)])
        self.layers.extend([nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(True), nn.Linear(512, actions)])

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames.contiguous(memory_format=torch.channels_last).float().div_(255))


def main(work: w.Workload) -> None:
    count = 16 if work.device == "cpu" else 128
    envs = AtariVectorEnv(work.game, count, autoreset_mode="SameStep")
    actions = int(envs.single_action_space.n)
    network = Nature(actions).to(work.device, memory_format=torch.channels_last)
    policy = QValueActor(network, in_keys=["observation"], spec=Categorical(actions))
    loss = DQNLoss(policy, loss_function="smooth_l1", delay_value=True, action_space="categorical")
    loss.make_value_estimator(gamma=0.99)
    updater = HardUpdate(loss, value_network_update_interval=w.TARGET_PERIOD_UPDATES)
    optimiser = torch.optim.Adam(loss.parameters(), w.LEARNING_RATE, fused=True)
    storage = LazyTensorStorage(w.CAPACITY, device=work.device)
    replay = TensorDictReplayBuffer(storage=storage, batch_size=work.batch_size)

    meter, steps, samples = w.Meter(work), 0, 0
    frames = torch.from_numpy(envs.reset(seed=0)[0]).to(work.device)
    while meter.running(steps, samples):
        with torch.no_grad():
            greedy = network(frames).argmax(1).cpu()
        action = torch.where(torch.rand(count) < w.EPSILON, torch.randint(actions, (count,)), greedy)
        later, reward, ended, cut = map(torch.from_numpy, envs.step(action.numpy())[:4])
        later = later.to(work.device)
        outcome = {"reward": reward.float()[:, None], "terminated": ended[:, None], "done": (ended | cut)[:, None]}
        step = {"observation": frames, "action": action, "next": outcome | {"observation": later}}
        replay.extend(TensorDict(step, [count], device=work.device))
        frames, steps = later, steps + count
        while samples + work.batch_size <= work.ratio * (steps - w.WARM_UP_STEPS):
            optimiser.zero_grad()
            loss(replay.sample())["loss"].backward()
            optimiser.step()
            updater.step()
            samples += work.batch_size
    meter.report("torchrl", "fp32")


if __name__ == "__main__":
    main(w.Workload.from_arguments())
