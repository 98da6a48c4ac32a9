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


class Rail(gymnasium.Env):
    """A point on a line, which earns ``offset`` minus its distance from a goal.

    Its second sensor is at rest, but for ``noise``, until the point has moved further than 1.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    open_now = most_open = 0

    def __init__(self, goal=1.5, *, offset=0.0, noise=0.0, actions=None):
        self.goal, self.offset, self.noise, self.taken = goal, offset, noise, []
        self.action_space = actions or spaces.Box(-1, 1, (1,))
        Rail.open_now += 1
        Rail.most_open = max(Rail.most_open, Rail.open_now)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0.0
        return np.zeros(2), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action.item())
        self.place += 0.1 * action.item()
        force = max(abs(self.place) - 1, 0) + self.noise * self.np_random.normal()
        reward = self.offset - abs(self.place - self.goal)
        return np.array([self.place, force]), reward, False, False, {}

    def close(self):
        Rail.open_now -= 1


def corridor(rng):
    return TimeLimit(Corridor(rng.choice([-3, 3])), 12)


def thermostat(rng):
    return TimeLimit(Thermostat(rng.uniform(15, 25)), 4)


def rail(rng):
    return Rail(rng.choice([-1.5, 1.5]))
