"""Features that watch tensors and change nothing."""

from collections.abc import Callable, Iterable, Iterator

from distfp8.debug.config.schedule import SCHEDULE_KEYS, parse_schedule
from distfp8.debug.config.settings import Settings
from distfp8.debug.config.targets import OPERANDS, TENSOR_KEYS, TENSORS, each_gemm, each_tensor
from distfp8.debug.output.dumps import DUMP_FORMS
from distfp8.debug.rules import Watch
from distfp8.debug.stats import stat_names
from distfp8.debug.stats.stat_names import Stat


def _targets(settings: Settings, tensors: Iterable[str] | None, *keys: str) -> Iterator[tuple[str, Settings]]:
    settings.allow_only(["enabled", "gemms", *TENSOR_KEYS, *SCHEDULE_KEYS, *keys])
    if "gemms" in settings and list(each_gemm(settings, keys=())):
        settings.warn("gemms", "gemms has no effect here: a tensor is watched once, whichever GEMMs use it")
    return each_tensor(settings, tensors, [*SCHEDULE_KEYS, *keys])


def _log(
    settings: Settings, tensors: Iterable[str] | None, parse: Callable[[Settings, object, str], Stat]
) -> Iterator[Watch]:
    for tensor, target in _targets(settings, tensors, "stats"):
        if stats := tuple(parse(target, entry, tensor) for entry in target.entries("stats")):
            yield Watch(tensor, parse_schedule(target), stats)


def log_tensor_stats(settings: Settings) -> Iterator[Watch]:
    return _log(settings, TENSORS, stat_names.parse_ordinary)


def log_any_tensor_stats(settings: Settings) -> Iterator[Watch]:
    """LogTensorStats outside the namespace, which also takes the names given to `inspect_tensor`."""
    return _log(settings, None, stat_names.parse_ordinary)


def log_fp8_tensor_stats(settings: Settings) -> Iterator[Watch]:
    return _log(settings, OPERANDS, stat_names.parse_fp8)


def dump_tensors(settings: Settings) -> Iterator[Watch]:
    for tensor, target in _targets(settings, TENSORS, *DUMP_FORMS):
        if forms := tuple(form for form in DUMP_FORMS if target.flag(form, False)):
            yield Watch(tensor, parse_schedule(target), dump=forms)
        else:
            target.warn(None, f"nothing of {tensor} is dumped: set {' or '.join(DUMP_FORMS)}")
