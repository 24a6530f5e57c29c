"""The JSON API and the CSV export, under /api. docs/api.md describes them."""

from fastapi import APIRouter, Depends

from flowsieve.console.api import alerts, export, hosts, incidents, openapi, overview, triage
from flowsieve.console.api.queries import reject_repeated_parameters

__all__ = ["router"]

router = APIRouter(prefix="/api", dependencies=[Depends(reject_repeated_parameters)])
for _module in (incidents, triage, hosts, alerts, overview, export, openapi):
    router.include_router(_module.router)
