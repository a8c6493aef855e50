"""The amax or the cast of many matrices on one device, into memory that exists already.

Each function makes its jobs ready once, and returns what runs them. Like jobs share a launch.
"""

import functools
from collections.abc import Callable, Sequence

from distfp8_kernels.backend import backend_for
from distfp8_kernels.multi_cast_jobs import AmaxJob, CastJob


def _run(launches: list[Callable[[], None]], jobs: object) -> None:
    """It holds the `jobs`, because the kernels know their tensors only by address."""
    for launch in launches:
        launch()


def _ready(name: str, jobs: Sequence[AmaxJob | CastJob]) -> Callable[[], None]:
    for job in jobs:
        job.check()
    jobs = [job for job in jobs if job.x.numel()]
    return functools.partial(
        _run, getattr(backend_for(jobs[0].x).multi_cast, name)(jobs) if jobs else [], jobs
    )


def multi_amax(jobs: Sequence[AmaxJob]) -> Callable[[], None]:
    return _ready("amax_launches", jobs)


def multi_cast(jobs: Sequence[CastJob]) -> Callable[[], None]:
    return _ready("cast_launches", jobs)
