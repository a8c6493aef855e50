"""The parts of `torch.distributed.checkpoint`'s storage interface that our reader and writer share."""

from typing import Any, TypeVar

from torch.futures import Future

T = TypeVar("T")


def completed(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


class FixedStorage:
    """It is built for one checkpoint, and takes the plans as they are."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: T) -> T:
        return plan

    def prepare_global_plan(self, plans: list[T]) -> list[T]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
