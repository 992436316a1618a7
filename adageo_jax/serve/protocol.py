"""The request and response models, from which the OpenAPI document is generated."""

from typing import Literal

from pydantic import Field
from starlette.exceptions import HTTPException

from adageo_jax.core.actions import Action
from adageo_jax.core.schema import FrozenSchema
from adageo_jax.data.camera_fit import MAX_HFOV, MIN_HFOV
from adageo_jax.settings import MAX_INSTRUCTION_TOKENS, Camera, Motion

ActionName = Literal["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"]

STATUS_BY_ERROR_CODE = {
    "bad_request": 400,
    "bad_instruction": 400,
    "bad_frame": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_episode": 404,
    "too_slow": 408,
    "out_of_order": 409,
    "conflict": 409,
    "not_recording": 409,
    "episode_ended": 410,
    "too_large": 413,
    "not_an_image": 415,
    "too_many_requests": 429,
    "failed": 500,
    "starting": 503,
    "full": 503,
    "recording_failed": 507,
}


class RequestError(HTTPException):
    def __init__(self, code: str, message: str) -> None:
        challenge = {"WWW-Authenticate": "Bearer"} if code == "unauthorized" else None
        super().__init__(STATUS_BY_ERROR_CODE[code], message, challenge)
        self.code = code


class Problem(FrozenSchema):
    """The body of every error response. It never contains an action."""

    error: str = Field(description=f"One of: {', '.join(STATUS_BY_ERROR_CODE)}")
    message: str


class Limits(FrozenSchema):
    episodes: int | None = Field(default=None, description="Maximum open episodes")
    idle_seconds: float = Field(default=120, description="Idle timeout of an episode")
    upload_seconds: float = Field(default=30, description="Timeout for headers and for a body")
    frame_bytes: int = 2**24
    frame_pixels: int = 2**24
    json_bytes: int = 2**18
    instruction_tokens: int = MAX_INSTRUCTION_TOKENS
    requests_per_episode: int = Field(default=8, description="Maximum concurrent requests")


class Health(FrozenSchema):
    status: Literal["ready"] = "ready"


class Info(FrozenSchema):
    version: str = Field(description="The version of adageo-jax")
    camera: Camera = Field(description="Size in pixels, hfov in degrees, elevation in metres")
    motion: Motion = Field(description="Forward step in metres, turn in degrees")
    actions: tuple[str, ...] = tuple(Action.__members__)
    max_steps: int
    limits: Limits
    open_episodes: int
    recording: bool


class Opening(FrozenSchema):
    instruction: str = Field(description="The navigation instruction")
    hfov: float | None = Field(
        default=None,
        ge=MIN_HFOV,
        lt=MAX_HFOV,
        description="The camera's horizontal field of view in degrees, to fit frames to",
    )
    request_id: str | None = Field(
        default=None,
        min_length=16,
        max_length=128,
        description="A random idempotency key: a retry with the same key gets the same episode",
    )


class Opened(FrozenSchema):
    episode_id: str
    recording: str | None = Field(description="The recording directory's name, or null")


class Move(FrozenSchema):
    forward_m: float
    turn_left_deg: float = Field(description="Negative for a turn to the right")


class Timings(FrozenSchema):
    decode_ms: float = Field(description="Decoding and fitting the frame")
    policy_ms: float = Field(description="Inference, including any wait for other episodes")
    record_ms: float


class Answer(FrozenSchema):
    episode_id: str
    step: int
    action: ActionName
    motion: Move
    forced_stop: bool = Field(description="This is the last step that max_steps allows: STOP")
    probabilities: dict[ActionName, float]
    logprobs: tuple[float, float, float, float] = Field(description="In the order of `actions`")
    coverage: float = Field(description="The fraction of the policy's view that the frame filled")
    cropped_fraction: float = Field(description="The fraction of the frame outside that view")
    frame_is_black: bool = Field(description="The camera may be covered or have failed")
    frame_is_unchanged: bool = Field(description="Its pixels equal those of the previous step")
    timings: Timings


class Override(FrozenSchema):
    action: ActionName = Field(description="The operator's action for this step's frame")
