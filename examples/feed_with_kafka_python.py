"""Send a CSV file's flows to the detector with kafka-python, and print the alerts that they raise.

    python examples/feed_with_kafka_python.py flows.csv --bootstrap 127.0.0.1:9092

A message is a JSON object with the columns that the model was trained on. Numbers may be sent as text.
"""

import argparse
import csv
import json

from kafka import KafkaConsumer, KafkaProducer, TopicPartition

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--bootstrap", default="127.0.0.1:9092")
parser.add_argument("--prefix", default="flowsieve")
parser.add_argument("--sensor", default="kafka-python", help="the name that these flows' alerts carry")
parser.add_argument("--wait", type=float, default=5, help="seconds without an alert after which to stop")
options = parser.parse_args()

# Seek to the end offsets before sending, so that only new ones are read.
alerts_topic = f"{options.prefix}.alerts"
consumer = KafkaConsumer(bootstrap_servers=options.bootstrap, consumer_timeout_ms=int(options.wait * 1000))
partitions = [TopicPartition(alerts_topic, number) for number in consumer.partitions_for_topic(alerts_topic)]
consumer.assign(partitions)
for partition, end in consumer.end_offsets(partitions).items():
    consumer.seek(partition, end)

producer = KafkaProducer(bootstrap_servers=options.bootstrap, acks="all", linger_ms=20)
failures: list[Exception] = []
with open(options.file, newline="", encoding="utf-8-sig") as file:  # noqa: PTH123
    for flow in csv.DictReader(file):
        message = json.dumps(flow | {"sensor": options.sensor}).encode()
        producer.send(f"{options.prefix}.flows", message).add_errback(failures.append)  # `send` itself does not raise
producer.close()
if failures:
    raise SystemExit(f"Kafka rejected {len(failures)} flows: {failures[0]}")

for record in consumer:
    alert = json.loads(record.value)
    if alert["sensor"] == options.sensor:
        print(alert.get("flow_id", alert["id"]), alert["category"], alert["score"], sep="\t")
consumer.close()
