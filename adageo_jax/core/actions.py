"""The agent's action space."""

import enum

# A trained policy assigns nearly all of its probability mass to the four action tokens.
LOW_ACTION_PROBABILITY = 0.9


class Action(enum.IntEnum):
    """The values match Habitat and the VLN-CE ground truth. The model generates the names."""

    STOP = 0
    MOVE_FORWARD = 1
    TURN_LEFT = 2
    TURN_RIGHT = 3


def get_turn_direction(action: int) -> int:
    return (action == Action.TURN_LEFT) - (action == Action.TURN_RIGHT)
