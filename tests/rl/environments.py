"""Small Gymnasium environments, sound and faulty."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit


class Corridor(gymnasium.Env):
    """The exit is at one end or the other. Actions are 1 for left and 2 for right."""

    steps_taken = 0

    def __init__(self, exit):
        self.exit = exit
        self.observation_space = spaces.Discrete(7, start=-3)
        self.action_space = spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(-1, 2))
        return self.place, {}

    def step(self, action):
        assert self.action_space.contains(action) and self.place != self.exit
        Corridor.steps_taken += 1
        self.place = int(np.clip(self.place + 2 * action - 3, -3, 3))
        return self.place, -1.0, self.place == self.exit, False, {}


class Thermostat(gymnasium.Env):
    """Observations and actions far from the range -1 to 1, and of two axes."""

    def __init__(self, wanted):
        self.wanted = wanted
        self.observation_space = spaces.Box(-np.inf, np.inf, (2, 1))
        self.action_space = spaces.Box(10, 30, (1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(290, 5, (2, 1)).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.reset()[0], -abs(action.item() - self.wanted), False, False, {}


def corridor(rng):
    return TimeLimit(Corridor(rng.choice([-3, 3])), 12)


def thermostat(rng):
    return TimeLimit(Thermostat(rng.uniform(15, 25)), 4)
