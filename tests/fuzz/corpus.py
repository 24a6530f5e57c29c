"""Inputs for each fuzz target. The fuzzer starts from all of them, and test_corpus.py runs each one."""

import gzip
import json

from tests.alerts.samples import make_alert, make_finding
from tests.flows.samples import CLIENT_IP, SERVER_IP, make_goflow_record, make_zeek_log, to_json_lines
from tests.flows.shippers import LINE_WRAPPERS
from tests.flows.sources.archives import make_tar, make_zip
from tests.flows.sources.captures import (
    make_ethernet_frames,
    make_ipv6_packet,
    make_pcap,
    make_pcapng,
    make_udp_segments,
)
from tests.flows.sources.encapsulations import LINK_TYPES, TAGS, TUNNELS, make_fragments, make_frame

_ZEEK_RECORD = {
    "n": 1,
    "ts": 1.5e9,
    "uid": "C1",
    "id.orig_h": "192.0.2.1",
    "id.orig_p": 9,
    "id.resp_h": "::1",
    "id.resp_p": 53,
    "proto": "udp",
    "conn_state": "S0",
    "orig_pkts": 1,
    "orig_ip_bytes": 60,
    "resp_pkts": 0,
    "resp_ip_bytes": 0,
}
_PCAP = make_pcap(make_ethernet_frames(make_udp_segments(9, 1, 60)), snap_length=64)
_PCAPNG = make_pcapng([(1, bytes(60)), (276, bytes(70)), (101, b"\x60")], byte_order=">")
(_PACKET,) = map(make_ipv6_packet, make_udp_segments(9, 16))
_ENCAPSULATED_PCAPS = [
    *(make_pcap([add_tags(_PACKET)]) for add_tags in TAGS.values()),
    *(make_pcap([make_link_frame(_PACKET)], link_type) for link_type, make_link_frame in LINK_TYPES.values()),
    *(make_pcap(map(make_frame, make_fragments(wrap(_PACKET), 96))) for wrap in TUNNELS.values()),
]


def _encode_alert(**fields):
    return json.dumps(make_alert(1) | fields).encode()


SEEDS = {
    "envelope": [
        *(LINE_WRAPPERS[name]('{"n":1.5,"s":"x"}').encode() for name in ("docker", "cri", "rfc3164", "octet-count")),
        b'[{"n":1},{"log":"{\\"n\\":2}"}]',
        b'tag: [[1.5,{}],{"@version":"1","json":{"n":1,"proto":6}}]',
        b'13 <1>a: {"n":1}13 <1>a: {"n":2}',
        b"#separator \\x09\n#fields\tn\ts\n1\ta",
        b"n,s,t\n1,a,b",
    ],
    "message": [
        b'{"n":1,"s":"x"}',
        b'{"n":-1.25e3,"s":"a\\u00e9\\n","label":"DoS","o":{"l":[1,null]}}',
        json.dumps(_ZEEK_RECORD).encode(),
    ],
    "file": [
        b'n,s,label\n1.5,"a,b",normal\n2,c,dos\n',
        b"Title\r\n\r\nN;S;time\r\n1,5;a;2026-01-02 03:04:05\r\n",
        make_zeek_log(_ZEEK_RECORD).encode(),
        to_json_lines(
            make_goflow_record(CLIENT_IP, 9, SERVER_IP, 80, n=1), make_goflow_record(SERVER_IP, 80, CLIENT_IP, 9, n=1)
        ).encode(),
        b'[\n{"n": 1},\n{"n": 2, "s": "]"}\n]',
        b"src_ip dst_ip  n\n192.0.2.1 192.0.2.2 1\n",
        b" #separator \\t\n#unset_field\tx\n#set_separator\t|\n#fields\tn\ts  t\n#types\ta\tset[a]\tb\n1 a|b   x\n",
        make_zeek_log(_ZEEK_RECORD).replace("\tconn", "\topen_conn").encode(),
        make_tar({"a" * 101: b"n,s\n1,a\n", "b": gzip.compress(b"n,s\n2,b\n", mtime=0)})[:4608],
        make_zip({"a": b"n,s\n1,a\n", "b": b"n,s\n2,b\n"}),
    ],
    "capture": [_PCAP, _PCAPNG, *_ENCAPSULATED_PCAPS],
    "stamp": [b"a:0:1\tedge\t1\t1\tDoS\nb\0{}\n{}", b'\0{\n"n": 1\n}'],
    "alert": [_encode_alert(), json.dumps(make_finding(1)).encode()],
    "allow": [b"source,port,protocol,category,expires,comment\n10.0.0.0/8,80-90,tcp,DoS,2030-01-02,x\n", b"::1\n"],
}
"""Well-formed inputs."""

EDGE_CASES = {
    "envelope": {
        "colon only": b":\n:",
        "unclosed structured data": b'<1>1 - - - - - [a b="\\',
        "octet count past the end": b'99 <1>a: {"n":1}',
        "escape at the end of an array": b'[{"n":1},{"s":"\\',
        "surrogate at the end of a string": b'{"message":"\\ud83d"}',
    },
    "message": {
        "empty": b"",
        "escape at the end of the line": b'{"n":1,"s":"\\',
        "short unicode escape": b'{"n":1,"s":"\\u1"}',
        "lone surrogate": b'{"n":1,"s":"\\ud83d"}',
        "invalid UTF-8": b'{"n":1,"s":"\xc3"}',
        "mantissa above 2**53": b'{"n":9007199254740993.0}',
        "inexact power of ten": b'{"n":1e23}\n{"n":4.9e-324}',
        "same shape with a missing value": b'{"n":,"s":"x"}',
        "more values than commas": b"[1 2 3 4 5 6 7 8 9]",
        "unbalanced brackets": b']}{"n":1',
        "percent sign in a key beside a label": b'{"n":NaN,"%s":1,"label":"DoS"}',
        "wrapper object": b'{"conn":{"n":2.5,"label":1}}',
    },
    "file": {
        "empty": b"",
        "byte order mark only": b"\xef\xbb\xbf",
        "unclosed quote": b'n,s\n1,a\n2,"b',
        "quoted newline": b'n,s\n1,a\n2,"b\nc"\n3,d\n',
        "leading zeros and signs": b"n,s\n007,a\n+1,b\n-,c\n.5,d\n",
        "UTF-16 with an odd length": "n\ts\n1\ta\n".encode("utf-16") + b"2",
        "truncated gzip": gzip.compress(b"n,s\n1,a\n", mtime=0)[:-9],
        "zip magic only": b"PK\x03\x04",
        "Zeek row before #fields": b"#separator \\x09\n1\t2\n",
        "Zeek separator of two bytes": b"#separator \\xff\n#fields\tn\n1\n",
        "unterminated JSON array": b'[{"n": 1}, {"n": "',
    },
    "capture": {
        "empty": b"",
        "incomplete file header": _PCAP[:23],
        "incomplete last packet": _PCAP[:-1],
        "oversized packet length": _PCAP[:32] + b"\xff" * 8,
        "empty raw IP packet": make_pcap([b""], link_type=101),
        "invalid byte order mark": _PCAPNG[:8] + bytes(4) + _PCAPNG[12:],
        "block sizes that differ": _PCAPNG[:-1] + b"\xff",
    },
    "stamp": {
        "empty": b"",
        "fewer header lines than value lines": b"a\0{}\n{}\n{}",
        "more header lines than value lines": b"a\nb\nc\0{}",
        "only tabs": b"\t\t\t\t\t\0{}",
        "invalid UTF-8": b"a\t\xff\t1\0{}",
    },
    "alert": {
        "empty": b"",
        "not an object": b"[]",
        "invalid address": _encode_alert(src_ip="300.0.0.1"),
        "last representable time": _encode_alert(time="9999-12-31T23:59:59.999999Z"),
        "port out of range": _encode_alert(dst_port=1 << 40),
    },
    "allow": {
        "empty": b"",
        "UTF-16": "source\n10.0.0.1\n".encode("utf-16"),
        "unclosed quote": b'source,comment\n10.0.0.1,"a\n',
        "reversed port range": b"source,port\n10.0.0.1,90-80\n",
        "last representable date": b"source,expires\n10.0.0.1,9999-12-31\n",
    },
}
"""Boundary and malformed inputs, by description. Add each input with which the fuzzer finds a bug."""


def list_inputs(target_name):
    """Return `(description, data)` for each seed and edge case of the target."""
    seeds = [(f"seed {index}", data) for index, data in enumerate(SEEDS[target_name])]
    return [*seeds, *EDGE_CASES[target_name].items()]
