"""The error that marks a mistake in what the user gave us."""

from collections.abc import Collection


class InputError(ValueError):
    """Data, a file or a setting cannot be used. The message names the cause and the way out."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
