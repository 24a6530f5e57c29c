"""Native lines for the SIEM formats, and the Community ID that those give to a flow."""

import orjson

from flowsieve.alerts.siem_alerts import convert_alert_lines
from tests.alerts.samples import make_alert


def encode_native_line(alert):
    """Return the dict `alert` in the layout of `AlertBatch.encode_json`."""
    scalars = {name: value for name, value in alert.items() if value is not None and name not in ("reasons", "flow")}
    return orjson.dumps(scalars | {"reasons": alert.get("reasons", []), "flow": alert.get("flow", {})})


def compute_community_id(proto, src_ip, dst_ip, src_port, dst_port):
    endpoints = {"proto": proto, "src_ip": src_ip, "dst_ip": dst_ip, "src_port": src_port, "dst_port": dst_port}
    (record,) = convert_alert_lines([encode_native_line(make_alert(1, None) | endpoints)], "eve")
    return orjson.loads(record).get("community_id")
