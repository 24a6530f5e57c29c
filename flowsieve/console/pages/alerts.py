"""The page of one stored alert: the model's inputs and reasons, and the router's judgment."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Response

from flowsieve.console.pages.rendering import PageDependency
from flowsieve.console.pages.samples import convert_alert
from flowsieve.store import get_alert

router = APIRouter()


@router.get("/alerts/{alert_id:path}")
def show_alert(page: PageDependency, alert_id: str) -> Response:
    document = get_alert(page.store, alert_id)
    if document is None:
        message = f"The store has no alert {alert_id!r}. It keeps only a sample of each incident's alerts"
        raise HTTPException(HTTPStatus.NOT_FOUND, message)
    return page.render_template("alert.html", alert=convert_alert(document))
