"""Casts of many matrices in one launch, into FP8 copies that exist already."""

from collections.abc import Callable, Sequence

from distfp8_kernels.backend import backend_for
from distfp8_kernels.multi_cast_jobs import CastJob, check_job


class MultiCast:
    """Jobs on one device, made ready once for any number of runs. Like jobs share a launch."""

    def __init__(self, jobs: Sequence[CastJob]) -> None:
        for job in jobs:
            check_job(job)
        # The kernels know the tensors only by their addresses.
        self._jobs = jobs = [job for job in jobs if job.x.numel()]
        self._measure: list[Callable[[], None]] = []
        self._cast: list[Callable[[], None]] = []
        if jobs:
            self._measure, self._cast = backend_for(jobs[0].x).multi_cast.launches(jobs)

    def measure(self) -> None:
        for launch in self._measure:
            launch()

    def cast(self) -> None:
        for launch in self._cast:
            launch()
