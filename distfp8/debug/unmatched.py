"""Finds the sections that select no layer on any rank."""

from distfp8.checks.store import store_all_reduce
from distfp8.debug.sections import Section
from distfp8.debug.stats.reduction import world


def _any_rank(matched: list[list[bool]]) -> list[bool]:
    return [any(by_rank) for by_rank in zip(*matched, strict=True)]


def unmatched_sections(sections: list[Section], names: set[str]) -> list[Section]:
    """All ranks call this, since another pipeline stage may have the layer. Rank 0 gets the answer."""
    matched = [any(map(section.selects, names)) for section in sections]
    rank, size = world()
    if size > 1:
        matched = store_all_reduce(matched, _any_rank, "debug.step", list(range(size)))
    return [section for section, found in zip(sections, matched, strict=True) if not found and rank == 0]
