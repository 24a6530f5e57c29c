"""The "tuned" consumer: confluent-kafka, batches, orjson and ONNX Runtime.

usage: tuned.py BUNDLE HOST:PORT PREFIX [BATCH_SECONDS]
"""

import sys

from confluent_kafka import Consumer, Producer
from scoring import OnnxScorer

bundle_directory, bootstrap, prefix = sys.argv[1:4]
batch_seconds = float(sys.argv[4]) if sys.argv[4:] else 0.1
scorer = OnnxScorer(bundle_directory)
producer = Producer({"bootstrap.servers": bootstrap})
consumer_config = {
    "group.id": f"{prefix}.bench",
    "auto.offset.reset": "earliest",
    "enable.auto.commit": False,
    "fetch.queue.backoff.ms": 10,
}
consumer = Consumer({"bootstrap.servers": bootstrap, **consumer_config})
consumer.subscribe([f"{prefix}.flows"])
while True:
    if values := [message.value() for message in consumer.consume(8192, batch_seconds) if not message.error()]:
        for alert in scorer.score_messages(values):
            producer.produce(f"{prefix}.alerts", alert)
        producer.flush()
        consumer.commit(asynchronous=True)
