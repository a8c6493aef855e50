"""Finds the sections that select no layer on any rank."""

from distfp8.debug.meetings import Meeting
from distfp8.debug.sections import Section
from distfp8.debug.stats.reduction import world


def unmatched_sections(sections: list[Section], names: set[str]) -> list[Section]:
    """All ranks call this, since another pipeline stage may have the layer. Rank 0 gets the answer."""
    matched = [any(map(section.selects, names)) for section in sections]
    rank, size = world()
    if size > 1:
        meeting = Meeting("debug.step", list(range(size)))
        matched = meeting.decide(matched, lambda notes: list(map(any, zip(*notes, strict=True))))
    return [section for section, found in zip(sections, matched, strict=True) if not found and rank == 0]
