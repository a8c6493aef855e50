"""A run's own copy of its tokenizer and of its source's config, for resumes, later runs and the export."""

import json
import shutil
from pathlib import Path
from typing import Any

from distfp8.train.config.schema import Config
from distfp8.train.pretrained.architecture import stored_config, transformers_config
from distfp8.train.pretrained.hub import model_file, one_line_errors, read_json
from distfp8.train.saved_runs import HUGGINGFACE, SavedRun, find_run

_GENERATION = "generation_config.json"


def config_of_run(run: SavedRun) -> dict[str, Any]:
    """The `config.json` of its model."""
    base = read_json(str(run.files), "config.json") if run.files else None
    return transformers_config(run.config, base or {})


def _of_source(source: str) -> tuple[dict[str, Any], Path | None]:
    """Its config, and the file of its settings for generation."""
    if run := find_run(source):
        return config_of_run(run), model_file(str(run.files), _GENERATION) if run.files else None
    return stored_config(source), model_file(source, _GENERATION)


def record_files(out_dir: Path, config: Config, tokenizer: Any) -> None:
    """Before the first step, so a run with a checkpoint has them whole."""
    source, folder = config.model.init_from, out_dir / HUGGINGFACE
    if source is None and tokenizer is None:
        return
    base, generation = ({}, None) if source is None else _of_source(source)
    with one_line_errors(f"out_dir: cannot write {folder}"):
        folder.mkdir(exist_ok=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
            ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
            base |= {key: value for key, value in ids.items() if base.get(key) is None}
        (folder / "config.json").write_text(json.dumps(transformers_config(config, base), indent=2) + "\n")
        if generation is not None:
            shutil.copyfile(generation, folder / _GENERATION)
