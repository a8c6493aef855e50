"""Warns where layers train on and nobody updates their delayed scales."""

import warnings

_STEPS = 3
# Steps of other optimizers: a GAN's critic takes a few for each of the generator's, but one that holds master
# weights is the layer's own.
_OTHER_STEPS = 100


class StepsSinceUpdate:
    """The optimizer steps for which one layer has run since its forward scales were updated."""

    def __init__(self) -> None:
        self.own = self.other = 0
        self.ran_forward = self.ran_backward = False

    def count(self, owns_weight: bool, is_frozen: bool) -> None:
        # A frozen layer trains others if gradients pass through it, as under LoRA, and a teacher does not.
        if (owns_weight and self.ran_forward) or (is_frozen and self.ran_backward):
            self.own += 1
        else:
            self.other += self.ran_backward
        self.ran_forward = self.ran_backward = False


class Reminder:
    def __init__(self, remedy: str) -> None:
        self._remedy, self._has_warned = remedy, False

    def note_use(self, steps: StepsSinceUpdate) -> None:
        steps.ran_forward = True
        if (steps.own >= _STEPS or steps.other >= _OTHER_STEPS) and not self._has_warned:
            self._has_warned = True
            problem = f"delayed scales have not moved for {steps.own + steps.other} optimizer steps"
            warnings.warn(f"{problem}: {self._remedy}", stacklevel=1)
