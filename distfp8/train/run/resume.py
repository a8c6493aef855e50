"""Where a run starts, given what its folder already holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from distfp8 import CheckpointError
from distfp8.config_files import ConfigError
from distfp8.debug.output.reader import LOG_NAME
from distfp8.train.config.arguments import KEYS, build_config, read_settings, settings_of, spelled
from distfp8.train.config.schema import Config
from distfp8.train.data.corpus import Corpus
from distfp8.train.model.optimizer import learning_rate
from distfp8.train.run.metrics import METRICS
from distfp8.train.run.outputs import RESOLVED_CONFIG
from distfp8.train.saved_runs import HUGGINGFACE, extra_of, saved_checkpoints, step_folders

# These say how a run is laid out and watched. The corpus is compared by its tokens, not by its path.
_FREE_SECTIONS = ("out_dir", "device", "parallel", "eval", "checkpoint", "log", "debug")
_FREE_KEYS = (
    "train.micro_batch_size",
    "optim.max_skipped_steps",
    "optim.master_weights",
    "optim.moments",
    "optim.fp8_weights",
    "fp8.all_gather",
    "data.path",
    "data.format",
    "data.text_field",
    "data.val_path",
    "train.recompute",
)


class Start(NamedTuple):
    checkpoint: Path | None = None
    step: int = 0
    # The steps just before `step` that were skipped.
    skipped: int = 0
    is_new: bool = False
    # Where `model.init_from` has just taken the weights from.
    weights_from: str | None = None


def unreadable(error: CheckpointError) -> ConfigError:
    return ConfigError(f"{error}; move it away to resume from the checkpoint before it, if there is one")


def _another_run(out_dir: Path, difference: str) -> ConfigError:
    return ConfigError(
        f"out_dir {out_dir} holds a run with {difference}; resume with its {RESOLVED_CONFIG}, or choose "
        "another folder, where model.init_from can start from this run"
    )


def _may_change_steps(earlier: Config, config: Config, done: int) -> bool:
    """Only if the steps that are done would have had the same learning rates."""
    if not 0 < done <= config.train.steps:
        return False
    rates = {learning_rate(earlier.optim, done - 1, run.train.steps) for run in (earlier, config)}
    return len(rates) == 1


def _check_config(out_dir: Path, saved: Mapping[str, Any], config: Config, done: int) -> None:
    if unknown := sorted(set(saved) - set(KEYS)):
        raise ConfigError(f"out_dir {out_dir} holds a run with the unknown key {unknown[0]}: upgrade distfp8")
    earlier, ours = build_config(saved), settings_of(config)
    for key, value in settings_of(earlier).items():
        if value == ours[key] or key in _FREE_KEYS or key.partition(".")[0] in _FREE_SECTIONS:
            continue
        if key != "train.steps" or not _may_change_steps(earlier, config, done):
            raise _another_run(out_dir, f"{key}={spelled(key, value)}, not {spelled(key, ours[key])}")
    if bool(earlier.data.val_path) != bool(config.data.val_path):
        # Without one, the end of the corpus is not trained on.
        raise _another_run(out_dir, f"{'a' if earlier.data.val_path else 'no'} data.val_path")


def _stopped_before_first_checkpoint(out_dir: Path, config: Config) -> bool:
    """Then the same command starts it again, and loses no more than any resume does."""
    try:
        saved = read_settings([str(out_dir / RESOLVED_CONFIG)])
        with open(out_dir / METRICS, "rb") as lines:
            logged = sum(1 for _ in lines)
    except (ConfigError, OSError):
        return False
    earlier = build_config(saved)
    if not (config.checkpoint.every and earlier.checkpoint.every) or logged > earlier.checkpoint.every:
        return False
    _check_config(out_dir, saved, config, 0)
    if earlier.data != config.data:
        raise _another_run(out_dir, "another data.path or data.format")
    return True


def starting_point(out_dir: Path, config: Config, corpus: Corpus) -> Start:
    """Raises ConfigError if the folder holds a run that this one does not continue. Changes nothing."""
    if checkpoints := saved_checkpoints(out_dir):
        try:
            extra = extra_of(checkpoints[-1])
        except CheckpointError as error:
            raise unreadable(error) from None
        _check_config(out_dir, extra["config"], config, extra["steps_done"])
        if extra["corpus"] != corpus.fingerprint:
            raise _another_run(out_dir, f"other tokens than data.path gives now ({corpus.name})")
        return Start(checkpoints[-1], extra["steps_done"], extra["skipped_in_a_row"])
    traces = [name for name in (METRICS, LOG_NAME, RESOLVED_CONFIG) if (out_dir / name).exists()]
    if (config.model.init_from or config.data.tokenizer) and (out_dir / HUGGINGFACE).exists():
        traces.append(HUGGINGFACE)
    traces += [str(folder.relative_to(out_dir)) for folder in step_folders(out_dir)]
    if traces and not _stopped_before_first_checkpoint(out_dir, config):
        raise ConfigError(
            f"out_dir {out_dir} already holds a run's {traces[0]}, and no checkpoint to resume from; choose "
            "another folder or remove it"
        )
    return Start(is_new=not traces)
