"""Turns a debug config into sections: which layers each selects, and the rules of its features."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distfp8.config_files import FileMapping, did_you_mean, load_yaml
from distfp8.debug.config.selectors import Selector, parse_selector
from distfp8.debug.config.settings import Settings
from distfp8.debug.features.registry import BUILT_IN, NAMESPACE, Feature, available_features
from distfp8.debug.features.watching import log_any_tensor_stats
from distfp8.debug.rules import Rule, check_conflicts

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Section:
    where: str
    selects: Selector
    rules: tuple[Rule, ...]


def _feature_rules(holder: Settings, name: str, feature: Feature) -> Iterable[Rule]:
    if holder.values[name] in (None, {}):
        holder.warn(name, f"{name} has no settings and is off; it needs at least `enabled: true`")
        return ()
    settings = holder.child(name)
    return feature(settings) if settings.flag("enabled") else ()


def _section_rules(section: Settings, namespaces: dict[str, dict[str, Feature]]) -> Iterator[Rule]:
    for key in section.values:
        if key in BUILT_IN and key != "LogTensorStats":
            section.fail(key, f"{key} belongs under `{NAMESPACE}:`")
    section.allow_only(["enabled", "layers", "LogTensorStats", *namespaces])
    for namespace, features in namespaces.items():
        if section.values.get(namespace) is None:
            continue
        holder = section.child(namespace)
        for name in holder.values:
            if name not in features:
                holder.fail(name, f"unknown feature {name!r}; {did_you_mean(name, features)}")
            yield from _feature_rules(holder, name, features[name])
    if "LogTensorStats" in section:
        yield from _feature_rules(section, "LogTensorStats", log_any_tensor_stats)


def read_config(source: ConfigSource) -> Mapping[str, Any]:
    if not isinstance(source, str | os.PathLike | Mapping | None):
        raise TypeError(f"a debug config is a path or a dict, not {type(source).__name__}")
    document = source if isinstance(source, Mapping) else load_yaml(source) if source else {}
    if source and not document:
        warnings.warn(f"{source}: the debug config is empty", stacklevel=2)
    return document


def load_config(source: ConfigSource) -> list[Section]:
    """The enabled sections of a YAML file or of an equal dict. Raises ConfigError."""
    document = read_config(source)
    sections, namespaces = [], available_features()
    for name, content in document.items():
        is_whole = isinstance(content, Mapping) and {"enabled", "layers"} <= content.keys()
        if not is_whole and isinstance(document, FileMapping) and name in document.templates:
            continue
        if not isinstance(content, Mapping):
            Settings(str(name), document).fail(name, "a section must hold `enabled`, `layers` and features")
        section = Settings(str(name), content)
        if section.flag("enabled"):
            rules = tuple(_section_rules(section, namespaces))
            check_conflicts(rules, "this section")
            section.required("layers")
            where = Settings(str(name), document).where(name)
            sections.append(Section(where, parse_selector(section.child("layers")), rules))
    return sections
