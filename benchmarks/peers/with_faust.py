"""A Faust agent that runs ONNX Runtime on each flow. usage: with_faust.py BUNDLE HOST:PORT PREFIX"""

import sys

import faust
from scoring import OnnxScorer

bundle_directory, bootstrap, prefix = sys.argv[1:]
scorer = OnnxScorer(bundle_directory)
app = faust.App(f"{prefix}.bench", broker=f"kafka://{bootstrap}", topic_disable_leader=True, broker_commit_interval=0.5)
flows_topic, alerts_topic = (app.topic(f"{prefix}.{name}", value_serializer="raw") for name in ("flows", "alerts"))


@app.agent(flows_topic)
async def score_flows(stream):
    async for value in stream:
        for alert in scorer.score_messages([value]):
            await alerts_topic.send(value=alert)


sys.argv[1:] = ["worker", "--without-web", "--web-bind", "127.0.0.1"]
app.main()
