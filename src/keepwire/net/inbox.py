"""A budget for input that has not arrived whole."""


class InboxBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.sizes: dict[object, int] = {}

    def set(self, holder: object, size: int) -> None:
        self.size += size - self.sizes.pop(holder, 0)
        if size:
            self.sizes[holder] = size
