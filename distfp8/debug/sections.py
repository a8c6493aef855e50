"""Loads a debug config and validates all of it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distfp8.config_files import FileMapping, did_you_mean, load_yaml
from distfp8.debug.config.selectors import Selector, parse_selector
from distfp8.debug.config.settings import Settings
from distfp8.debug.features import BUILT_IN, custom, watching
from distfp8.debug.rules import Edit, Rule, check_claims

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Section:
    where: str
    selects: Selector
    rules: tuple[Rule, ...]


def _body(holder: Settings, name: str) -> Settings | None:
    """A feature's settings, or None if it is off."""
    if holder.values[name] in (None, {}):
        holder.warn(name, f"{name} has no settings and is off; it needs at least `enabled: true`")
        return None
    body = holder.child(name)
    return body if body.flag("enabled") else None


def _namespace_rules(namespace: str, features: Settings, instances: dict[type, Any]) -> Iterator[Rule]:
    built_in = BUILT_IN if namespace == custom.NAMESPACE else {}
    classes = {name: feature for (space, name), feature in custom.registered.items() if space == namespace}
    for name in features.values:
        if name not in built_in and name not in classes:
            features.fail(name, f"unknown feature {name!r}; {did_you_mean(name, [*built_in, *classes])}")
        body = _body(features, name)
        if body is None:
            continue
        if name in built_in:
            yield from built_in[name](body)
        else:
            if classes[name] not in instances:
                instances[classes[name]] = classes[name]()
            yield from custom.rules_of(instances[classes[name]], body)


def _section_rules(section: Settings, instances: dict[type, Any]) -> Iterable[Rule]:
    namespaces = dict.fromkeys([custom.NAMESPACE, *(space for space, _ in custom.registered)])
    for key in section.values:
        if key in BUILT_IN and key != "LogTensorStats":
            section.fail(key, f"{key} belongs under `{custom.NAMESPACE}:`")
    section.allow_only(["enabled", "layers", "LogTensorStats", *namespaces])
    for namespace in namespaces:
        if section.values.get(namespace) is not None:
            yield from _namespace_rules(namespace, section.child(namespace), instances)
    if "LogTensorStats" in section and (body := _body(section, "LogTensorStats")) is not None:
        yield from watching.log_any_tensor_stats(body)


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
    sections, instances = [], dict[type, Any]()
    for name, content in document.items():
        is_whole = isinstance(content, Mapping) and {"enabled", "layers"} <= content.keys()
        if not is_whole and isinstance(document, FileMapping) and name in document.templates:
            continue
        if not isinstance(content, Mapping):
            Settings(str(name), document).fail(name, "a section must hold `enabled`, `layers` and features")
        section = Settings(str(name), content)
        if section.flag("enabled"):
            rules = tuple(_section_rules(section, instances))
            check_claims((rule for rule in rules if isinstance(rule, Edit)), "this section")
            section.required("layers")
            where = Settings(str(name), document).where(name)
            sections.append(Section(where, parse_selector(section.child("layers")), rules))
    return sections
