"""What a run has left in its folder: `checkpoints/step_<steps done>`, and the files for transformers."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from distfp8 import CheckpointError
from distfp8.config_files import ConfigError
from distfp8.persistence.manifest import is_complete, read_manifest
from distfp8.train.config.arguments import KEYS, build_config
from distfp8.train.config.schema import Config

# The tokenizer and the config of the model that the run started from, as transformers stores them.
HUGGINGFACE = "huggingface"
_NAME = re.compile(r"step_([0-9]+)")
_SAVED = {"steps_done", "skipped_in_a_row", "config", "corpus"}


def step_folders(out_dir: Path) -> dict[Path, int]:
    """With their steps, the oldest first."""
    found = [(int(m[1]), path) for path in out_dir.glob("checkpoints/*") if (m := _NAME.fullmatch(path.name))]
    return {path: step for step, path in sorted(found)}


def saved_checkpoints(out_dir: Path) -> list[Path]:
    """The oldest first, without those whose save did not finish."""
    return [path for path in step_folders(out_dir) if is_complete(path)]


def extra_of(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = read_manifest(checkpoint)
        extra = next(map(manifest.read_whole, manifest.versions("extra")), None)
        if not isinstance(extra, dict) or not set(extra) >= _SAVED:
            raise CheckpointError("the trainer did not save it")
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot load checkpoint {checkpoint}: {error}") from None
    return extra


class SavedRun(NamedTuple):
    checkpoint: Path
    config: Config

    @property
    def files(self) -> Path | None:
        """The run's `huggingface` folder. A run with neither a source nor a tokenizer has none."""
        if not (self.config.model.init_from or self.config.data.tokenizer):
            return None
        # `checkpoints` may be a link out of the run's folder, and any other path a link into it.
        inside = self.checkpoint.parent.name == "checkpoints"
        folder = (self.checkpoint if inside else self.checkpoint.resolve()).parent.parent / HUGGINGFACE
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{self.checkpoint} needs its run's config and tokenizer in {folder}")
        return folder

    @property
    def reads_bytes(self) -> bool:
        """Whether its tokens were the bytes of a text, and not the ids of some tokenizer."""
        data = self.config.data
        if data.format == "auto":
            return not data.tokenizer and not any(path.lower().endswith(".npy") for path in data.path)
        return not data.tokenizer and data.format in ("text", "uint8")


def find_run(path: str) -> SavedRun | None:
    """`path` is a run's folder, for its newest checkpoint, or one of its checkpoints. None if neither."""
    folder = Path(path)
    try:
        checkpoints = [folder] if is_complete(folder) else saved_checkpoints(folder)
        if not checkpoints:
            return None
        saved = extra_of(checkpoints[-1])["config"]
    except (CheckpointError, OSError) as error:
        raise ConfigError(str(error)) from None
    if unknown := sorted(set(saved) - set(KEYS)):
        raise ConfigError(f"{path} holds a run with the unknown key {unknown[0]}: upgrade distfp8")
    return SavedRun(checkpoints[-1], build_config(saved))


def resumed_run(config: Config) -> SavedRun | None:
    """The run in `out_dir`. If it cannot be read, the check of that folder says why."""
    try:
        return find_run(config.out_dir) if config.out_dir else None
    except ConfigError:
        return None
