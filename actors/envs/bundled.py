"""The tasks that come with qfleet. Importing this registers them with Gymnasium."""

import re

import gymnasium as gym

from qfleet.actors.envs import car_on_hill, keepaway

GAMMAS = {"keepaway": keepaway.GAMMA, "car_on_hill": car_on_hill.GAMMA}

gym.register("keepaway", f"{keepaway.__name__}:Keepaway")
gym.register("car_on_hill", f"{car_on_hill.__name__}:CarOnHill", max_episode_steps=car_on_hill.MAX_STEPS)


def spelt_as_registered(name: str) -> str:
    """`name`, unless it is another spelling of a bundled task."""
    letters = re.sub(r"[-_ ]|the", "", name.lower())
    return next((task for task in GAMMAS if task.replace("_", "") == letters and name not in gym.registry), name)
