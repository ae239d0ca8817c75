"""What a user can get wrong about a model, or about the work that it is given."""


class ModelError(Exception):
    """A model cannot be found, read or run. The message is one line."""


class FitError(ValueError):
    """The work does not fit the model, the pool or the memory. The message is one line."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason if index is None else f"prompts[{index}]: {reason}")
        self.reason = reason
        self.index = index
        """Of the prompt that is to blame, if one is."""
