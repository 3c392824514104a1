"""The routes of the JSON API. The replies are the panels of `node.monitor.schema`.

A route's function name is its OpenAPI operation id, and its docstring is its description there.
"""

from typing import Annotated, Literal, Self

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...node.errors import NodeError
from ...node.monitor import schema
from ...node.monitor.archive import Unavailable
from ...node.monitor.group_search import GroupOrder, GroupSearch
from ...node.monitor.schema import Groups, HeldOut, Transcript, Transcripts
from ...node.monitor.view import RunView
from ...node.records import OrderKind
from .tabs import TAB_HEADER

DELETED_MESSAGE = "The run that was in this folder has been deleted. The next run in it will show here."
_MAX_NUMBER = 1 << 48
"""The largest step or index that a request may name."""
_MAX_NAME_LENGTH = 128
_bearer = HTTPBearer(
    auto_error=False, description="The dashboard's token. Without it, a request gets the public view."
)


async def _get_view(request: Request) -> RunView:
    if request.app.state.is_deleted:
        raise HTTPException(410, DELETED_MESSAGE)
    if (view := request.app.state.view) is None:
        raise HTTPException(503, "The node is starting, and has not opened the run yet.")
    return view


async def _has_token(request: Request, _: Annotated[object, Security(_bearer)]) -> bool:
    """Return what `Guard` found. The unused parameter declares the token in the OpenAPI schema."""
    return request.state.private


async def _record_poll(request: Request) -> None:
    if tab := request.headers.get(TAB_HEADER):
        request.app.state.tabs.record_poll(tab[:_MAX_NAME_LENGTH])


View = Annotated[RunView, Depends(_get_view)]
Private = Annotated[bool, Depends(_has_token)]
Number = Annotated[int, Path(ge=0, le=_MAX_NUMBER)]
Reward = Annotated[float | None, Query(allow_inf_nan=False)]


async def _require_rollout_access(request: Request, view: View, private: Private) -> None:
    """Refuse a private run's rollouts without the token, unless the dashboard was started with --public."""
    if view.run.state.recipe.access.private and not (private or request.app.state.is_published):
        raise HTTPException(403, "This run is private, so its rollouts need the dashboard's token.")


class Order(BaseModel):
    """A command from the run's owner. Give only the fields that its kind needs."""

    model_config = ConfigDict(extra="forbid", strict=True)

    kind: Literal["pause", "resume", "rollback", "ban", "unban", "admit", "revoke"]
    peer: str | None = Field(default=None, max_length=_MAX_NAME_LENGTH)
    role: Literal["worker", "trainer"] | None = None
    step: int | None = Field(default=None, ge=0, le=_MAX_NUMBER)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        given = {name for name, value in self if value is not None} - {"kind"}
        OrderKind(self.kind).require_fields(given)
        return self


class Done(BaseModel):
    """The confirmation that an order was committed."""

    message: str


router = APIRouter(prefix="/api/v1", generate_unique_id_function=lambda route: route.name)


def _json_response(panel: schema.Panel) -> Response:
    """Send a panel's cached JSON, which FastAPI would otherwise validate and encode for every request."""
    return Response(panel.encoded, media_type="application/json")


@router.get("/overview", response_model=schema.Overview, dependencies=[Depends(_record_poll)])
def overview(request: Request, view: View, private: Private) -> Response:
    """Return the run's health, alerts and totals."""
    return _json_response(view.overview(private=private, host=request.app.state.host_node))


@router.get("/series", response_model=schema.Series)
def series(view: View) -> Response:
    """Return each metric over the whole run, averaged down to a chart's width."""
    return _json_response(view.series())


@router.get("/peers", response_model=schema.Peers)
def peers(view: View, private: Private) -> Response:
    """Return every peer's condition and contribution."""
    return _json_response(view.peers(private=private))


@router.get("/trainers", response_model=schema.Trainers)
def trainers(view: View, private: Private) -> Response:
    """Return the trainers, their quorum, where a step's time goes, and the versions that workers hold."""
    return _json_response(view.trainers(private=private))


@router.get("/learners", response_model=schema.Learners)
def learners(view: View) -> Response:
    """Return a share run's learners, and the groups that flow between them. A joint run has none."""
    return _json_response(view.learners())


@router.get("/groups", dependencies=[Depends(_require_rollout_access)])
async def groups(
    view: View,
    step: Annotated[int | None, Query(ge=0, le=_MAX_NUMBER)] = None,
    peer: Annotated[str | None, Query(max_length=_MAX_NAME_LENGTH)] = None,
    source: Annotated[str | None, Query(max_length=_MAX_NAME_LENGTH)] = None,
    least: Reward = None,
    most: Reward = None,
    sort: GroupOrder = "newest",
) -> Groups:
    """Search the groups of one step, or else those of recent steps.

    `peer` is any part of the id or the name of a worker of any turn. `least` and `most` bound a group's mean
    reward. `sort` may put the lowest (`reward`) or the highest (`-reward`) of all searched groups first.
    """
    search = GroupSearch(step=step, peer=peer, source=source, least=least, most=most, sort=sort)
    return await view.archive.groups(search, await run_in_threadpool(view.names))


@router.get("/groups/{step}/{index}", dependencies=[Depends(_require_rollout_access)])
async def transcript(view: View, private: Private, step: Number, index: Number) -> Transcript:
    """Return one group in full, with what verification measured on each token."""
    try:
        return await view.archive.transcript(step, index, private=private)
    except Unavailable as error:
        raise HTTPException(404, str(error)) from None


@router.get("/peers/{peer}/refused", dependencies=[Depends(_require_rollout_access)])
async def refused(view: View, peer: Annotated[str, Path(max_length=_MAX_NAME_LENGTH)]) -> Transcripts:
    """Return the evidence for a ban: the groups for which the trainers banned a peer."""
    return await view.archive.ban_evidence(peer)


@router.get("/held-out/{task}")
async def held_out(
    view: View,
    private: Private,
    task: Number,
    first: Annotated[int, Query(ge=0, le=_MAX_NUMBER)] = 0,
    last: Annotated[int | None, Query(ge=0, le=_MAX_NUMBER)] = None,
) -> HeldOut:
    """Return one held-out task as the versions from `first` to `last` answered it. This needs the token."""
    if not private:
        raise HTTPException(403, "Held-out tasks are not public, so they need the dashboard's token.")
    return await view.archive.held_out(task, first, last)


@router.post("/orders", dependencies=[Depends(_has_token)])
async def order(view: View, order: Order) -> Done:
    """Give an order as the run's owner, and wait until it is committed. This needs the token."""
    try:
        await view.give_order(OrderKind(order.kind), order.peer, order.role, order.step)
    except NodeError as error:
        raise HTTPException(409, str(error)) from None
    verb = "roll back" if order.kind == "rollback" else order.kind
    return Done(message=f"The order to {verb} is committed.")
