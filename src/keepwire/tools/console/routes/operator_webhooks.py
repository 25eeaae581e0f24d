"""What the operator has been told about tenants."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel

from keepwire.tenants.operator_events import Status
from keepwire.tools.console.access import Name, Operator
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.services import Console

router = APIRouter(prefix="/operator-webhooks", tags=["accounts and plans"])


class OperatorDelivery(BaseModel):
    id: str
    created: float
    event: dict[str, Any]
    status: Status
    attempts: int
    answer: str | None


class OperatorDeliveries(BaseModel):
    enabled: bool
    undelivered: dict[str, int]
    deliveries: list[OperatorDelivery]


@router.get("")
def list_operator_webhooks(
    _: Operator,
    console: Console,
    status: Status | None = None,
    limit: Annotated[int, Query(gt=0, le=1000)] = 100,
) -> OperatorDeliveries:
    """Newest first."""
    queue = console.operator_queue
    return OperatorDeliveries(
        enabled=console.settings.operator_webhook is not None,
        undelivered=queue.undelivered(),
        deliveries=[OperatorDelivery(**each._asdict()) for each in queue.latest(limit, status)],
    )


@router.post("/{delivery}/retry", status_code=204)
def retry_operator_webhook(delivery: Name, caller: Operator, console: Console) -> None:
    if console.settings.operator_webhook is None:
        raise Refused(409, "conflict", "this server's settings have no operator_webhook")
    console.operator_queue.retry(delivery, time.time())
    console.registry.record_action("webhook.retry", "operator", detail=delivery, actor=caller.actor)
