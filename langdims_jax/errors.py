"""The one error that a user can cause."""

NOT_FINITE_STATES = (
    "The model's states hold NaN or infinity; its weights may be damaged, or an edit is at fault."
)


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2."""


def require_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Refuses a value outside [low, high], NaN and infinity included."""
    if not low <= value <= high or abs(value) == float("inf"):
        allowed = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InputError(f"{name} is {value}, but must be {allowed}.")
