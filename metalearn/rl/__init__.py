"""Meta-reinforcement learning: environments, rollouts and policy-gradient methods."""

from metalearn.rl.bandit import Bandit
from metalearn.rl.gymnasium_tasks import GymnasiumTasks, cheetah_direction
from metalearn.rl.maml_trpo import MAMLTRPO
from metalearn.rl.maml_vpg import MAMLVPG
from metalearn.rl.navigation import Navigation
from metalearn.rl.policy_gradient import PolicyGradient
from metalearn.rl.promp import ProMP
from metalearn.rl.trust_region import TrustRegion

__all__ = [
    "MAMLTRPO",
    "MAMLVPG",
    "Bandit",
    "GymnasiumTasks",
    "Navigation",
    "PolicyGradient",
    "ProMP",
    "TrustRegion",
    "cheetah_direction",
]
