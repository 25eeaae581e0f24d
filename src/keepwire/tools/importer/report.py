"""The notes as text: what needs action in full, and the rest in brief."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from keepwire.tools.importer.options import Note

_MOST_APPS_NAMED = 10


def paragraphs(notes: Iterable[Note]) -> Iterator[tuple[str, str]]:
    """Each reason once: what it is about, and the reason."""
    grouped = defaultdict[tuple[bool, str], list[Note]](list)
    for note in notes:
        grouped[note.app is None, note.reason].append(note)
    for (_, reason), group in grouped.items():
        settings = list(dict.fromkeys(note.setting for note in group))
        apps = list(dict.fromkeys(note.app for note in group if note.app))
        subject = ", ".join(settings if group[0].action else _by_section(settings))
        if apps:
            more = f" and {len(apps) - _MOST_APPS_NAMED} more" if len(apps) > _MOST_APPS_NAMED else ""
            subject += f" of app{'s' * (len(apps) > 1)} {', '.join(apps[:_MOST_APPS_NAMED])}{more}"
        yield subject, reason


def without_passwords(url: str) -> str:
    return re.sub(r"(password=)[^&]*", r"\1PASSWORD", re.sub(r"(://[^:@/]*):[^@]*@", r"\1:PASSWORD@", url))


def _by_section(settings: list[str]) -> list[str]:
    sections = [name.partition(".")[0] for name in settings]
    sizes = Counter(sections)
    names = (
        name if sizes[each] == 1 else f"{each}.* ({sizes[each]})"
        for name, each in zip(settings, sections, strict=True)
    )
    return list(dict.fromkeys(names))
