"""Score flows inside a Faust agent, with no detector service.

    MODEL=model BOOTSTRAP=127.0.0.1:9092 python examples/score_in_faust.py worker --without-web --web-bind 127.0.0.1

It reads one JSON flow a message from PREFIX.flows, and writes each attack to PREFIX.faust-alerts.
"""

import logging
import os
from collections.abc import Iterator
from typing import Any

import faust
import orjson
import polars as pl

import flowsieve

log = logging.getLogger(__name__)
prefix = os.environ.get("PREFIX", "flowsieve")
model = flowsieve.load(os.environ["MODEL"])

broker = f"kafka://{os.environ['BOOTSTRAP']}"
app = faust.App(f"{prefix}.faust", broker=broker, topic_disable_leader=True, web_bind="127.0.0.1")
# Bytes, decoded below: a message that fails in Faust's own decoder never reaches the agent.
flows = app.topic(f"{prefix}.flows", key_serializer="raw", value_serializer="raw")
alerts = app.topic(f"{prefix}.faust-alerts", value_serializer="json", internal=True, partitions=1)


def find_attacks(messages: list[bytes]) -> Iterator[dict[str, Any]]:
    """Yield each attack in `messages`. A batch that fails is bisected until the invalid message is isolated."""
    try:
        records = list(map(orjson.loads, messages))
        verdicts = model.score(pl.from_dicts(records, infer_schema_length=None))
    except (flowsieve.InputError, ValueError, TypeError, pl.exceptions.PolarsError) as error:
        if len(messages) == 1:
            log.warning("Skipped a message: %s", error)
            return
        yield from find_attacks(messages[: len(messages) // 2])
        yield from find_attacks(messages[len(messages) // 2 :])
        return
    for record, verdict in zip(records, verdicts.iter_rows(named=True), strict=True):
        if verdict["verdict"] == "attack":
            yield {**verdict, "flow": record}


@app.agent(flows)
async def detect_attacks(stream: faust.StreamT[bytes]) -> None:
    async for batch in stream.take(1000, within=0.25):
        # Faust acknowledges the batch on the next iteration, so wait until Kafka has its alerts.
        for delivery in [await alerts.send(value=alert) for alert in find_attacks(batch)]:
            await delivery


if __name__ == "__main__":
    app.main()
