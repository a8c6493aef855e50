"""How a layer's tokens are spread over its experts, and which of those are dead or overloaded."""

from collections import deque
from typing import NamedTuple

# Only the last logged steps are judged: a router that collapses late would hide in the totals of a run.
WINDOW = 10
# Times the mean of the layer's experts.
OVERLOAD = 3.0
# For the mean expert, in the window. With fewer tokens, a fair router would be flagged by chance.
MIN_TOKENS = 20
# Not in the log: how many experts had no tokens, and the busiest one's as a multiple of the mean.
IDLE, BUSIEST = "experts with no tokens", "busiest expert / mean"


class Balance(NamedTuple):
    """A layer's experts over the window."""

    mean: float
    # Each expert's tokens as a multiple of the mean, by its index.
    loads: dict[int, float]
    dead: list[int]
    # The busiest first.
    overloaded: list[int]

    @property
    def is_judged(self) -> bool:
        return self.mean >= MIN_TOKENS

    @property
    def flagged(self) -> int:
        return len(self.dead) + len(self.overloaded)

    @property
    def busiest(self) -> int:
        return max(self.loads, key=self.loads.__getitem__)


class ExpertLoad:
    def __init__(self) -> None:
        self._experts: set[int] = set()
        self._window: deque[dict[int, float]] = deque(maxlen=WINDOW)

    def add_step(self, tokens: dict[int, float]) -> dict[str, float]:
        """Returns the step's values for the heat maps. An expert that is left out had no tokens."""
        self._experts.update(tokens)
        self._window.append(tokens)
        mean = sum(tokens.values()) / len(self._experts)
        idle = len(self._experts) - sum(count > 0 for count in tokens.values())
        return {IDLE: idle, BUSIEST: max(tokens.values()) / mean if mean else 0.0}

    def balance(self) -> Balance:
        totals = {
            expert: sum(step.get(expert, 0) for step in self._window) for expert in sorted(self._experts)
        }
        mean = sum(totals.values()) / len(totals)
        loads = {expert: total / mean if mean else 0.0 for expert, total in totals.items()}
        if mean < MIN_TOKENS:
            return Balance(mean, loads, [], [])
        dead = [expert for expert, total in totals.items() if not total]
        overloaded = [expert for expert, load in loads.items() if load > OVERLOAD]
        return Balance(mean, loads, dead, sorted(overloaded, key=lambda expert: -loads[expert]))
