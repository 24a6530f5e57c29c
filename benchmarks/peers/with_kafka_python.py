"""kafka-python, batches, orjson and ONNX Runtime. usage: with_kafka_python.py BUNDLE HOST:PORT PREFIX"""

import sys

from kafka import KafkaConsumer, KafkaProducer
from scoring import OnnxScorer

bundle_directory, bootstrap, prefix = sys.argv[1:]
scorer = OnnxScorer(bundle_directory)
producer = KafkaProducer(bootstrap_servers=bootstrap, linger_ms=5, batch_size=1 << 18)
consumer_config = {"group_id": f"{prefix}.bench", "auto_offset_reset": "earliest", "enable_auto_commit": False}
consumer = KafkaConsumer(f"{prefix}.flows", bootstrap_servers=bootstrap, **consumer_config)
while True:
    if values := [record.value for records in consumer.poll(100, 8192).values() for record in records]:
        for alert in scorer.score_messages(values):
            producer.send(f"{prefix}.alerts", alert)
        producer.flush()
        consumer.commit()
