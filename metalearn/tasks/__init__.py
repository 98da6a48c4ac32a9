"""Where tasks come from."""

from metalearn.tasks.generated import Generated, Sinusoids
from metalearn.tasks.omniglot import Omniglot
from metalearn.tasks.oscillators import Oscillators
from metalearn.tasks.source import TaskSource

__all__ = ["Generated", "Omniglot", "Oscillators", "Sinusoids", "TaskSource"]
