"""The HTTP routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from adageo_jax.core.actions import Action
from adageo_jax.core.schema import format_validation_errors
from adageo_jax.serve import protocol
from adageo_jax.serve.guard import RequestGuard, create_error_response
from adageo_jax.serve.protocol import RequestError
from adageo_jax.serve.service import VERSION, Service

StepIndex = Annotated[int, Path(ge=0, description="The step index, counted from 0")]
_STEP_PATH = "/episodes/{episode_id}/steps/{step}"
_BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
_IMAGE_CONTENT = dict.fromkeys(["image/jpeg", "image/png"], _BINARY_SCHEMA)
_IMAGE_BODY = {"requestBody": {"required": True, "content": _IMAGE_CONTENT}}
_ERROR_RESPONSES: dict[int | str, Any] = {
    "4XX": {"model": protocol.Problem, "description": "The request was rejected"},
    "5XX": {"model": protocol.Problem, "description": "The server is starting, is full or failed"},
}


def create_app(service: Service, token: str | None) -> FastAPI:
    app = FastAPI(
        title="adageo serve",
        summary="Open an episode, post its frames in order, execute each action, and close it.",
        version=VERSION,
        responses=_ERROR_RESPONSES,
        docs_url=None,  # the Swagger and ReDoc pages would load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(RequestGuard, token=token, limits=service.limits)
    for error_type in HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(error_type, _handle_error)

    @app.get("/healthz")
    async def health() -> protocol.Health:
        """Returns 503 until the policy is compiled. It needs no token."""
        service.require_ready()
        return protocol.Health()

    # HTTPBearer only documents the token. RequestGuard checks it before the body is read.
    router = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])

    @router.get("/info")
    async def info() -> protocol.Info:
        """Returns the camera and motion that the policy expects, and the server's limits."""
        return service.get_info()

    @router.post("/episodes", status_code=201)
    async def open_episode(request: protocol.Opening) -> protocol.Opened:
        """Starts an episode with empty KV caches."""
        return await service.open_episode(request)

    @router.post(_STEP_PATH, response_model=protocol.Answer, openapi_extra=_IMAGE_BODY)
    async def post_frame(episode_id: str, step: StepIndex, request: Request) -> Response:
        """Returns the action for a frame. It is idempotent: a retry gets the same response."""
        answer = await service.get_session(episode_id).run_step(step, request.body)
        return Response(answer, media_type="application/json")

    @router.post(f"{_STEP_PATH}/operator", status_code=204)
    async def post_operator_action(
        episode_id: str, step: StepIndex, override: protocol.Override
    ) -> None:
        """Records the operator's action at an answered step, as a training label."""
        await service.get_session(episode_id).record_operator_action(step, Action[override.action])

    @router.delete("/episodes/{episode_id}", status_code=204)
    async def close_episode(episode_id: str) -> None:
        """Ends the episode and frees its KV caches."""
        await service.close_episode(episode_id)

    app.include_router(router)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return create_error_response(error)
    if isinstance(error, RequestValidationError):
        validation_error: Any = error  # has the same `errors()` as pydantic's ValidationError
        message = "; ".join(text[:200] for text in format_validation_errors(validation_error)[:5])
        if isinstance(error.body, bytes):
            message = "send JSON, with `Content-Type: application/json`"
        message = message.encode(errors="replace").decode()  # may contain a lone surrogate
        return create_error_response(RequestError("bad_request", message))
    if isinstance(error, HTTPException):  # such as an unknown path
        request_error = RequestError("bad_request", f"{error.detail}; see /openapi.json")
        request_error.status_code, request_error.headers = error.status_code, error.headers
        return create_error_response(request_error)
    return create_error_response(RequestError("failed", "the server failed; see its log"))
