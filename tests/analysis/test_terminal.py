import json

from msgspec.structs import replace

from flowsieve.analysis import JsonOutput, TableOutput, show_progress
from tests.alerts.samples import make_finding
from tests.analysis.samples import build_result
from tests.store.support import add_llm_summary
from tests.support import FakeClock


def print_table(capsys, findings, min_severity=None):
    TableOutput(min_severity).print_result(build_result(findings))
    return capsys.readouterr().out


def test_empty_result_says_so_and_names_skipped_detectors(capsys):
    text = print_table(capsys, [])
    assert text.startswith("No incidents found.\n")
    assert "Not run    DNS tunnel: it needs DNS records" in text


def test_minor_incidents_are_summarized_unless_requested(capsys):
    findings = [make_finding(index, src_ip=f"10.0.0.{index}", severity="low") for index in range(5)]
    text = print_table(capsys, findings)
    assert text.startswith("No incidents of medium severity or above found.")
    assert "Beacon: 5 incidents" in text
    assert "one every 10 s" not in text
    assert print_table(capsys, findings, "low").count("one every 10 s") == 5


def test_model_incidents_do_not_displace_findings(capsys):
    result = build_result([make_finding(1, severity="medium"), make_finding(2, category="Scan", severity="low")])
    template = replace(result.incidents[0], evidence=None, technique=None, severity="high", category="DoS")
    result.incidents[:0] = [replace(template, id=f"inc-{index}") for index in range(8)]
    TableOutput(None).print_result(result)
    text = capsys.readouterr().out
    assert "high      DoS, Beacon\n" in text
    assert "one every 10 s" in text
    assert "and 3 more incidents" in text


def test_victim_is_ranked_and_the_evidence_stands_under_the_source(capsys):
    finding = make_finding(1, category="Brute force", kind="success", src_ip="10.0.0.8", dst_ip="10.0.0.1")
    text = print_table(capsys, [finding])
    assert "2. 10.0.0.1\n  high      Target of Brute force from 10.0.0.8\n" in text
    assert text.count("one every 10 s") == 1


def test_json_lines_respect_the_minimum_severity(capsys):
    result = build_result([make_finding(1, src_ip="10.0.0.8", severity="low"), make_finding(2)])
    for min_severity, expected in [(None, ["high", "low"]), ("medium", ["high"])]:
        JsonOutput(min_severity, "native").print_result(result)
        assert [json.loads(line)["severity"] for line in capsys.readouterr().out.splitlines()] == expected


def test_control_characters_are_escaped(capsys):
    text = print_table(capsys, [make_finding(1, summary="to a\x1b[2J\x9b\u202e\r\nb.example", sensor="s\x07")])
    assert text.replace("\n", "").isprintable()
    assert r"a\x1b[2J\x9b\u202e\r\nb.example" in text


def test_many_hosts_fit_in_bounded_output_of_80_columns(capsys):
    findings = [
        make_finding(index, src_ip=f"2001:db8:aaaa:bbbb:cccc:dddd:eeee:{index + 4096:x}") for index in range(300)
    ]
    lines = print_table(capsys, findings).splitlines()
    assert lines[0].startswith("300 hosts")
    assert len(lines) < 300
    assert max(map(len, lines)) <= 80


def test_progress_without_a_terminal_is_sparse(capsys):
    clock = FakeClock()
    with show_progress(clock) as report_progress:
        for second in range(40):
            report_progress(1000 * second, second / 40)
            clock.advance_time(1)
    assert capsys.readouterr() == ("", "Read 15,000 flows, 38% of the input\nRead 30,000 flows, 75% of the input\n")


def test_llm_summary_is_printed_as_escaped_text_unless_its_incident_is_hidden(capsys):
    result = build_result([make_finding(1)])
    result.incidents[0] = incident = add_llm_summary(
        result.incidents[0], what_happened="It asked for \x1b[2Ja.example."
    )
    for output, expected_count in [
        (TableOutput(None), 3),
        (TableOutput("critical"), 0),
        (TableOutput(None, lambda _incident: "silenced"), 0),
    ]:
        output.print_result(result)
        output.print_summary(incident)
        output.print_change(incident, "summarized")
        text = capsys.readouterr().out
        expected_phrases = ["LLM summary", "tiny-llm", r"\x1b[2Ja.example", "2. Ask the owner."]
        assert [text.count(phrase) for phrase in expected_phrases] == [expected_count] * len(expected_phrases)
