"""What can go wrong with the store. Every message is fit to show, and holds no secret."""


class StoreError(Exception):
    pass


class NotFound(StoreError):
    pass


class ReadOnly(StoreError):
    """The entry comes from the settings file or from variables."""


class Conflict(StoreError):
    """A name is taken, something still depends on the entry, or a plan has no room."""


class Invalid(StoreError):
    """`problems` holds pairs of a setting's path and what is wrong with it."""

    def __init__(self, *problems: tuple[str, str]) -> None:
        super().__init__("\n".join(f"{path}: {text}" if path else text for path, text in problems))
        self.problems = problems


class StoreDown(StoreError):
    pass
