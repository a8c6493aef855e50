"""The steps at which a feature watches."""

import math
from dataclasses import dataclass

from distfp8.debug.config.settings import Settings

SCHEDULE_KEYS = ("freq", "start_step", "end_step", "start_end_list")


@dataclass(frozen=True)
class Schedule:
    """Multiples of `freq`, counted from step 0, within windows that include both ends."""

    freq: int = 1
    windows: tuple[tuple[int, float], ...] = ((0, math.inf),)

    def fires(self, step: int) -> bool:
        return step % self.freq == 0 and any(start <= step <= end for start, end in self.windows)

    def fires_after(self, step: int) -> bool:
        starts = ((max(start, step + 1), end) for start, end in self.windows)
        return any(start + -start % self.freq <= end for start, end in starts)


def _window(settings: Settings, key: str, start: int, end: int) -> tuple[int, float]:
    if end != -1 and end < start:
        settings.fail(key, f"the steps end at {end}, before they start at {start}")
    return start, math.inf if end == -1 else end


def parse_schedule(settings: Settings) -> Schedule:
    if "freq" in settings and settings.values["freq"] is None:
        settings.warn("freq", "freq has no value, so every step counts")
    freq = settings.integer("freq", 1, least=1)
    start, end = settings.integer("start_step", 0, least=-1), settings.integer("end_step", -1, least=-1)
    key = "start_end_list"
    if settings.values.get(key) in (None, [], ()):
        return Schedule(freq, (_window(settings, "end_step", start, end),))
    if (start, end) != (0, -1):
        settings.warn(key, f"start_step and end_step have no effect beside {key}")
    windows = []
    for pair in settings.entries(key):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            settings.fail(key, f"{key} takes [start, end] pairs, not {pair!r}")
        windows.append(_window(settings, key, *(settings.as_integer(key, bound, -1) for bound in pair)))
    return Schedule(freq, tuple(windows))
