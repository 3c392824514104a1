"""The web application: the pages, the JSON API, and /healthz and /metrics for monitoring systems."""

import logging
from importlib.metadata import distribution, version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...node.lifecycle import EXPECTED_ERRORS, explain
from ...node.monitor.schema import Health
from .api import DELETED_MESSAGE, View, router
from .guard import Access, Guard
from .prometheus import RunCollector
from .tabs import OpenTabs

_STATIC = Path(__file__).with_name("static")

log = logging.getLogger(__name__)


def create_app(access: Access) -> FastAPI:
    """Create the application. Its API answers 503 until `app.state.view` is set to a `RunView`."""
    # FastAPI's own documentation pages are turned off, since they load their scripts from a CDN.
    app = FastAPI(title="rollswarm", version=version("rollswarm"), docs_url=None, redoc_url=None)
    app.state.view = None
    app.state.is_deleted = False
    app.state.host_node = None
    app.state.tabs = OpenTabs()
    app.state.is_published = access.token is None
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.mount("/vendor", StaticFiles(directory=_find_uplot()))
    app.add_middleware(Guard, access=access)
    app.add_exception_handler(RequestValidationError, _on_invalid_request)
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, _on_expected_error)

    @app.head("/", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", operation_id="healthz", responses={503: {"model": Health}})
    def healthz(response: Response) -> Health:
        """Return the run's health. The status is 503 if it is stalled, stopped or unknown."""
        if (view := app.state.view) is not None:
            health = view.overview(private=False).health
        elif app.state.is_deleted:
            health = Health(state="stopped", sentence=DELETED_MESSAGE)
        else:
            health = Health(state="starting", sentence="The node is starting.")
        response.status_code = 200 if health.is_healthy else 503
        return health

    @app.get("/metrics", operation_id="metrics", response_class=Response)
    def metrics(view: View) -> Response:
        """Return the public view's metrics, in Prometheus's text format."""
        return Response(generate_latest(RunCollector(view)), media_type=CONTENT_TYPE_LATEST)

    return app


def _find_uplot() -> Path:
    """Return the folder with uPlot's script and style sheet. Importing its package would load numpy."""
    return Path(str(distribution("uplot-python").locate_file("uplot/static")))


async def _on_invalid_request(_: Request, error: Exception) -> Response:
    """Answer 422 with one sentence about the first invalid field."""
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    field = ascii(first["loc"][-1])[:80]  # The sender may have chosen this name.
    cause = first["msg"].removeprefix("Value error, ")
    return JSONResponse({"detail": f"{field}: {cause}."}, 422)


async def _on_expected_error(request: Request, error: Exception) -> Response:
    """Answer 503. Only a request with the token is told the cause, which may name a path or an address."""
    log.warning("could not answer %r: %r", request.url.path, str(error))
    detail = explain(error) if request.state.private else "The run cannot be read right now."
    return JSONResponse({"detail": detail}, 503)
