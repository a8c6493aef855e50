"""Completes the user's settings with those of the model that `model.init_from` names."""

from collections.abc import Mapping, Sequence
from typing import Any

from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import build_config, read_settings, settings_of, spelled
from distfp8.train.config.schema import Config
from distfp8.train.pretrained.architecture import model_config
from distfp8.train.pretrained.hub import has_tokenizer
from distfp8.train.saved_runs import find_run, resumed_run

# The weights do not depend on these, and a longer context needs other RoPE settings.
_MAY_DIFFER = ("model.rope_theta", "model.rope_scaling", "data.tokenizer")


def _inherited(config: Config, tokenizer: str | None) -> dict[str, Any]:
    model = {key: value for key, value in settings_of(config).items() if key.startswith("model.")}
    del model["model.init_from"]
    return model | {"data.tokenizer": tokenizer}


def _of_source(source: str) -> dict[str, Any]:
    if run := find_run(source):
        return _inherited(run.config, source if run.config.data.tokenizer else None)
    return _inherited(Config(model=model_config(source)), source if has_tokenizer(source) else None)


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    config = build_config(settings)
    if (source := config.model.init_from) is None:
        return dict(settings)
    # A resume does not need the source, which may be gone by now.
    if (own := resumed_run(config)) and own.config.model.init_from == source:
        inherited = _inherited(own.config, own.config.data.tokenizer)
    else:
        inherited = _of_source(source)
    for key, value in inherited.items():
        if key not in _MAY_DIFFER and settings.get(key, value) != value:
            raise ConfigError(
                f"{key}={spelled(key, settings[key])} contradicts model.init_from={source}, which has "
                f"{spelled(key, value)}; leave it out"
            )
    return inherited | dict(settings)


def resolve_config(arguments: Sequence[str]) -> Config:
    return build_config(resolved(read_settings(arguments)))
