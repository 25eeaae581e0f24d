"""What can go wrong with the store. Every message is fit to show, and holds no secret."""


class StoreError(Exception):
    pass


class NotFound(StoreError):
    pass


class ReadOnly(StoreError):
    """The entry comes from the settings file or from variables."""


class Conflict(StoreError):
    """A name is taken, something still depends on the entry, or a plan has no room."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.problems = [(setting, message)] if setting else []


class Stale(StoreError):
    """The entry is no longer as the maker of the change saw it."""


class _Problems(StoreError):
    """`problems` holds pairs of a setting's path and what is wrong with it."""

    def __init__(self, *problems: tuple[str, str]) -> None:
        super().__init__("\n".join(f"{path}: {text}" if path else text for path, text in problems))
        self.problems = problems


class Invalid(_Problems):
    pass


class Harmful(_Problems):
    """The change would cut clients off or delete data, and its maker wanted to be asked first."""


class StoreDown(StoreError):
    pass
