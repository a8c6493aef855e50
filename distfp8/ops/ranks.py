"""The process group of an op."""

import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.parallel.layout import checked_group


class Ranks:
    """Immutable, and shared by copies of an op. `group` is None if there is nobody to talk to."""

    def __init__(self, given: ProcessGroup | None, argument: str, defaults_to_world: bool = True) -> None:
        self.given = given
        if given is None and defaults_to_world:
            if not dist.is_initialized():
                raise ValueError(f"{argument}=None means all ranks, so call init_process_group first")
            given = dist.group.WORLD
        self.group = checked_group(given, argument)
        self.size = 1 if self.group is None else self.group.size()

    def __deepcopy__(self, memo: dict[int, object]) -> "Ranks":
        return self
