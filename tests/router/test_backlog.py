"""The router with an LLM that is slower than its input: deferral, late answers, shedding and recovery."""

import json
from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from confluent_kafka import Message

from flowsieve.evaluation import logit
from flowsieve.kafka import BACKLOG_PARTITION_COUNT
from flowsieve.llm import LlmError
from flowsieve.router import CaseBuilder, LlmClassifier, LlmOptions, PromptTemplates, format_router_summary
from flowsieve.router import backlog_window as window_module
from flowsieve.router.backlog import MAX_INPUT_LAG
from flowsieve.router.backlog_entries import BacklogTiers
from flowsieve.router.backlog_window import BacklogWindow
from flowsieve.router.flow_text import FlowDescription
from flowsieve.router.grouping import build_group_key
from flowsieve.router.llm_stage import MAX_HOLD_SECONDS
from flowsieve.router.scheduler import MAX_ATTEMPTS
from tests.router.driver import (
    ALWAYS_ATTACK,
    PARTITION,
    RouterDriver,
    get_values,
    select_fields,
    write_calibration,
    write_llm_calibration,
)
from tests.support import wait_until_equal

BURST_SIZE = 60


@pytest.fixture(autouse=True)
def reuse_case_builder(ensemble, monkeypatch):
    """Skip fitting the same index for each router."""
    monkeypatch.setattr(CaseBuilder, "from_bundle", lambda *_: ensemble.case_builder)


@pytest.fixture(scope="module")
def burst(messages, ensemble, unseen_flows):
    """Benign flows with distinct texts, each less certain than the one before."""
    columns = ensemble.case_builder.column_selection
    flows = unseen_flows.select(*columns.required, *(set(columns.optional) & set(unseen_flows.columns))).head(1000)
    texts = [description.text for description in ensemble.case_builder.renderer.describe_flows(flows)]
    records = list(dict(zip(texts, flows.to_dicts(), strict=True)).values())[:BURST_SIZE]
    operating_point = ensemble.model.operating_point
    scores = np.linspace(operating_point.band[0], operating_point.threshold, BURST_SIZE + 2)[1:-1].tolist()
    return [
        messages[0] | {"id": str(index), "verdict": "benign", "score": score, "record": messages[0]["record"] | record}
        for index, (record, score) in enumerate(zip(records, scores, strict=True))
    ]


def block_llm(llm):
    llm.unblocked.clear()
    llm.scored_prompts.clear()


def wait_for_calls(llm, call_count):
    wait_until_equal(lambda: len(llm.scored_prompts), call_count)


def defer_flows(driver, llm, flows):
    """Block `llm` on the least certain of `flows`, and return once all have been read from the backlog."""
    block_llm(llm)
    driver.process_batch(flows)
    driver.run_until(lambda: llm.scored_prompts)
    driver.wall_clock.advance_time(MAX_HOLD_SECONDS + 1)
    driver.process_batch()
    driver.process_batch()


def list_late_ids(driver, revision):
    return [judgment["id"] for judgment in driver.judgments if judgment.get("revision") == revision]


def test_idle_llm_gives_a_single_judgment(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)
    block_llm(scripted_llm)
    driver.process_batch(burst[:1])
    assert not driver.judgments and driver.router.get_commit_limits() == {PARTITION: 0}
    scripted_llm.unblocked.set()
    (judgment,) = driver.run_until_idle().judgments
    assert judgment["asked"] and not judgment["cached"] and not judgment.keys() & {"revision", "pending", "why_not"}


def test_burst_gets_the_vote_at_once_and_answers_in_order_of_certainty(model_directory, burst, scripted_llm, ensemble):
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK.model_copy(update={"weights": (-1e-3, 0)}))
    driver = RouterDriver(model_directory, scripted_llm)
    block_llm(scripted_llm)
    driver.process_batch(burst)
    assert set(select_fields(driver.judgments, "verdict", "pending", "why_not")) == {("attack", True, "deferred")}
    assert len(driver.alerts) == len(driver.judgments) == BURST_SIZE and not driver.router.get_commit_limits()

    driver.run_until(lambda: scripted_llm.scored_prompts)
    driver.process_batch()
    assert driver.get_metric("router_queue_flows") == BURST_SIZE
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    assert list_late_ids(driver, 2) == get_values(burst, "id")[::-1] and len(driver.alerts) == BURST_SIZE
    assert len(scripted_llm.scored_prompts) == BURST_SIZE and driver.get_metric("opinions_total") == 2 * BURST_SIZE
    assert format_router_summary(driver.router.monitor).startswith("60 judgments (60 answered); 60 revised to attack")


def test_backlog_is_not_read_while_many_flows_await_their_vote(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)
    driver.backlog.input_lag = MAX_INPUT_LAG + 1
    block_llm(scripted_llm)
    driver.process_batch(burst)
    driver.process_batch(elapsed_seconds=60)
    assert not any(driver.backlog.positions.values()) and driver.get_metric("router_queue_flows") == BURST_SIZE
    driver.backlog.input_lag = 0
    scripted_llm.unblocked.set()
    assert len(list_late_ids(driver.run_until_idle(), 2)) == BURST_SIZE


def test_router_fills_every_slot(bundle, burst, scripted_llm):
    scripted_llm.slot_count = 8
    driver = RouterDriver(bundle, scripted_llm)
    block_llm(scripted_llm)
    driver.process_batch(burst)
    driver.run_until(lambda: len(scripted_llm.scored_prompts) == 8)


@pytest.mark.parametrize(
    ("vote", "attack_logit", "expected_alerts"),
    [
        (ALWAYS_ATTACK, -3, [(1, "attack", "tree+vote"), (2, "benign", "tree+vote+llm")]),
        (ALWAYS_ATTACK, 3, [(1, "attack", "tree+vote")]),
        (None, 3, [(1, "attack", "tree+vote+llm")]),
        (None, -3, []),
    ],
)
def test_late_answer_revises_the_alert(model_directory, burst, scripted_llm, vote, attack_logit, expected_alerts):
    write_llm_calibration(model_directory, scripted_llm, vote)
    scripted_llm.get_attack_logit = lambda _: attack_logit
    driver = RouterDriver(model_directory, scripted_llm)
    defer_flows(driver, scripted_llm, burst[:1])
    scripted_llm.unblocked.set()
    _, late_judgment = driver.run_until_idle().judgments
    assert select_fields(driver.alerts, "revision", "verdict", "decided_by") == expected_alerts
    assert (late_judgment["revised"], late_judgment["cached"]) == (attack_logit > 0, False)
    assert late_judgment["seconds"] == MAX_HOLD_SECONDS + 1


def test_redelivered_flow_ends_with_the_answer_as_current(model_directory, burst, scripted_llm):
    write_llm_calibration(model_directory, scripted_llm, ALWAYS_ATTACK)
    scripted_llm.get_attack_logit = lambda _: -3
    driver = RouterDriver(model_directory, scripted_llm, max_wait=100)
    defer_flows(driver, scripted_llm, burst[:2])
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    assert driver.router.pop_commit_request()

    driver.wall_clock.advance_time(100)
    driver.start_router()  # nothing was committed, and the entries have expired
    defer_flows(driver, scripted_llm, burst[:2])
    assert "1" in list_late_ids(driver, 1)
    assert select_fields([driver.get_current_judgments()["1"]], "verdict", "asked") == [("benign", True)]
    assert max((alert["revision"], alert["verdict"]) for alert in driver.alerts if alert["id"] == "1") == (2, "benign")


@pytest.mark.parametrize("event", ["crash", "stop", "rebalance", "reload"])
def test_each_flow_is_answered_once_across(event, model_directory, burst, scripted_llm, ensemble):
    driver = RouterDriver(model_directory, scripted_llm)
    defer_flows(driver, scripted_llm, burst)

    def block_after_ten_calls(_):
        if len(scripted_llm.scored_prompts) == 10:
            scripted_llm.unblocked.clear()
        return 2.0

    scripted_llm.get_attack_logit = block_after_ten_calls
    scripted_llm.unblocked.set()
    wait_for_calls(scripted_llm, 11)
    driver.process_batch()
    assert len(list_late_ids(driver, 2)) == 10
    if event == "reload":
        write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    elif event == "crash":
        driver.commit_offsets()
    else:
        driver.revoke_partitions(stopping=event == "stop")
    scripted_llm.unblocked.set()
    if event in ("crash", "stop"):
        driver.start_router()
    driver.run_until_idle()
    assert sorted(list_late_ids(driver, 2)) == sorted(get_values(burst, "id"))
    assert len(driver.judgments) == 2 * BURST_SIZE and not driver.alerts
    assert set(get_values(driver.judgments, "verdict")) == {"benign"}  # a new calibration does not repeat the vote


def test_stop_defers_a_held_flow(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)
    block_llm(scripted_llm)
    driver.process_batch(burst[:1])
    driver.revoke_partitions(stopping=True)
    assert format_router_summary(driver.router.monitor).startswith("1 judgment (1 still waiting for the LLM)")
    scripted_llm.unblocked.set()
    driver.start_router()
    assert get_values(driver.run_until_idle().judgments, "asked") == [False, True]


def test_outage_fails_no_flow(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)
    scripted_llm.failure_cause = "timeout"
    driver.process_batch(burst[:3])
    driver.run_until(lambda: driver.get_metric("llm_failures_total") > 3 * MAX_ATTEMPTS)
    driver.wall_clock.advance_time(MAX_HOLD_SECONDS + 1)
    driver.process_batch()
    assert select_fields(driver.judgments, "pending", "failure") == [(True, "timeout")] * 3
    assert driver.get_metric("llm_outage") == 1
    scripted_llm.failure_cause = None
    driver.run_until_idle()
    assert sorted(list_late_ids(driver, 2)) == ["0", "1", "2"] and driver.get_metric("llm_outage") == 0


def test_flow_that_always_fails_does_not_block_the_others(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)

    def fail_first_prompt(prompt):
        if prompt == scripted_llm.scored_prompts[0]:
            raise LlmError("timeout", "scripted failure")
        return 2.0

    scripted_llm.get_attack_logit = fail_first_prompt
    defer_flows(driver, scripted_llm, burst[-1:])
    scripted_llm.unblocked.set()
    for flow in burst[:-1]:
        driver.process_batch([flow])
        driver.run_until(lambda flow=flow: "llm_verdict" in driver.get_current_judgments().get(flow["id"], {}))
        if list_late_ids(driver, 1):
            break
    assert select_fields([driver.get_current_judgments()[burst[-1]["id"]]], "revision", "failure") == [(1, "timeout")]


@pytest.mark.parametrize("cause", ["cut_off", "context_full", "invalid", "refused"])
def test_permanent_failure_keeps_the_tree_verdict_and_is_counted(model_directory, burst, scripted_llm, cause):
    write_llm_calibration(model_directory, scripted_llm, ALWAYS_ATTACK)
    driver = RouterDriver(model_directory, scripted_llm)
    scripted_llm.failure_cause = cause
    driver.run_until_idle(burst[:1])
    assert select_fields(driver.judgments, "verdict", "failure") == [("benign", cause)] and not driver.alerts
    assert driver.get_metric("llm_failures_total", cause=cause) == driver.get_metric("judgments_total") == 1


def test_full_queue_sheds_the_most_certain_flows(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm, queue_capacity=5)
    defer_flows(driver, scripted_llm, burst)
    driver.process_batch()
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    assert list_late_ids(driver, 2) == get_values(burst[-5:], "id")[::-1]
    assert len(list_late_ids(driver, 1)) == driver.get_metric("judgments_total", outcome="queue_full") == BURST_SIZE - 5


def test_old_flows_are_shed_except_the_one_in_progress(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm, max_wait=100)
    defer_flows(driver, scripted_llm, burst)
    assert driver.get_metric("router_queue_age_seconds") == MAX_HOLD_SECONDS + 1 and not list_late_ids(driver, 1)
    driver.wall_clock.advance_time(100)
    driver.process_batch()
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    assert list_late_ids(driver, 2) == [burst[-1]["id"]]
    outcomes = Counter(judgment.get("why_not") for judgment in driver.get_current_judgments().values())
    assert outcomes == {"waited_too_long": BURST_SIZE - 1, None: 1}


def test_fresh_uncertain_flow_overtakes_a_backlog_that_exceeds_memory(bundle, burst, scripted_llm, monkeypatch):
    monkeypatch.setattr(window_module, "MAX_FLOWS", 4)
    driver = RouterDriver(bundle, scripted_llm)
    driver.backlog_batch_size = 4
    *old_flows, fresh_flow = burst
    defer_flows(driver, scripted_llm, [flow | {"score": burst[0]["score"]} for flow in old_flows])
    driver.process_batch([fresh_flow])
    driver.wall_clock.advance_time(MAX_HOLD_SECONDS + 1)
    driver.run_until(lambda: sum(driver.backlog.positions.values()) == 4 + 1)
    driver.run_until(lambda: driver.get_metric("router_queue_flows") == BURST_SIZE)
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    assert list_late_ids(driver, 2)[1] == fresh_flow["id"] and len(list_late_ids(driver, 2)) == BURST_SIZE


def test_router_without_a_backlog_sheds_after_the_hold(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm, has_backlog=False)
    defer_flows(driver, scripted_llm, burst)
    driver.revoke_partitions(stopping=True)
    assert get_values(driver.judgments, "why_not") == ["waited_too_long"] * (BURST_SIZE - 1) + ["stopping"]


def test_entry_that_the_model_cannot_read_gets_a_last_judgment(bundle, burst, scripted_llm):
    driver = RouterDriver(bundle, scripted_llm)
    defer_flows(driver, scripted_llm, burst[:1])
    (entry,) = chain.from_iterable(driver.backlog.messages.values())
    entry.set_value(json.dumps(burst[0] | {"record": {"input_of_another_model": 1}}).encode())
    partition = entry.topic(), entry.partition()
    driver.backlog.messages[partition].append(Message(*partition, 1, value=b"{}"))
    scripted_llm.unblocked.set()
    driver.start_router()
    driver.run_until_idle()
    assert get_values(driver.judgments, "why_not") == ["deferred", "model_changed"] and list_late_ids(driver, 1)
    assert get_values(driver.dead_letters, "offset") == [1] and not driver.router.get_commit_limits()


@pytest.mark.parametrize("is_llm_decisive", [False, True])
def test_one_call_serves_a_group(model_directory, burst, scripted_llm, ensemble, monkeypatch, is_llm_decisive):
    build_cases = CaseBuilder.build_cases

    def vary_last_precedent(*arguments):
        *cases, last_case = build_cases(*arguments)
        nearest, *others = last_case.precedents
        nearest = nearest._replace(description=nearest.description._replace(fields={"ttl": "ttl=7"}))
        return [*cases, last_case._replace(precedents=(nearest, *others))]

    if is_llm_decisive:
        write_llm_calibration(model_directory, scripted_llm)
    scripted_llm.slot_count = 3
    driver = RouterDriver(model_directory, scripted_llm)
    scripted_llm.scored_prompts.clear()
    monkeypatch.setattr(CaseBuilder, "build_cases", vary_last_precedent)
    judgments = driver.run_until_idle([burst[0] | {"id": name} for name in "abc"]).get_current_judgments()
    sharing = [(judgments[name]["cached"], judgments[name].get("answer_from")) for name in "abc"]
    assert sharing == [(False, None), (True, None), (False, None) if is_llm_decisive else (True, "a")]
    assert len(scripted_llm.scored_prompts) == 1 + is_llm_decisive
    assert driver.get_metric("judgments_total", outcome="grouped") == (not is_llm_decisive)


@pytest.mark.parametrize("with_notes", [False, True])
def test_group_key_joins_only_near_identical_cases(ensemble, unseen_flows, scripted_llm, with_notes):
    classifier = LlmClassifier(scripted_llm, LlmOptions(with_notes=with_notes), ensemble.case_builder)
    (sample_case,) = ensemble.case_builder.build_cases(unseen_flows.head(1))
    nearest, *others = sample_case.precedents

    def build_key(flags=(), case_fields=None, **field_texts):
        fields = {"proto": "tcp", "ttl": "ttl=62", "seconds": "time=40ms", "packet_rate": "rate=600"} | field_texts
        description = FlowDescription(flags, fields, f"{flags}: {' '.join(fields.values())}")
        case = sample_case._replace(description=description, **case_fields or {})
        return build_group_key(classifier, ensemble.case_builder.renderer.rules, case)

    assert (build_key(seconds="time=60ms", packet_rate="rate=1k") == build_key()) != with_notes
    keys = [
        build_key(),
        build_key(flags=("short_burst",)),
        build_key(proto="udp"),
        build_key(ttl="ttl=63"),
        build_key(seconds="time=80ms"),
        build_key(seconds="time=40us"),
        build_key(seconds="time=4e-09s"),
        build_key(packet_rate="rate=-600"),
        build_key(case_fields={"precedents": (nearest._replace(attack_share=float(not nearest.is_attack)), *others)}),
        build_key(case_fields={"vote": float(sample_case.vote <= 0.5)}),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("decider", ["tree", "tree+vote", "tree+vote+llm"])
@pytest.mark.parametrize("attack_logit", [-3, 3])
def test_note_agrees_or_says_that_it_dissents(model_directory, burst, scripted_llm, ensemble, decider, attack_logit):
    templates = PromptTemplates.load()
    released_note = templates.note.model_validate(templates.note.model_dump(exclude={"dissent"}))
    options = replace(LlmOptions(with_notes=True), templates=templates.model_copy(update={"note": released_note}))
    if decider == "tree+vote":
        write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    elif decider == "tree+vote+llm":
        write_llm_calibration(model_directory, scripted_llm)
    driver = RouterDriver(model_directory, scripted_llm, llm_options=options)
    scripted_llm.get_attack_logit = lambda _: attack_logit
    scripted_llm.generated_text = None
    defer_flows(driver, scripted_llm, burst[:1])
    scripted_llm.unblocked.set()
    driver.run_until_idle()
    driver.run_until_idle([burst[0] | {"id": "cached", "verdict": "attack"}])
    for judgment in driver.get_current_judgments().values():
        expected_start = f"Looks like {judgment['llm_verdict']} traffic"
        if judgment["llm_verdict"] != judgment["verdict"]:
            expected_start = f"The LLM dissents from the final verdict, {judgment['verdict']}. {expected_start}"
        assert judgment["decided_by"] == decider and judgment["note"].startswith(expected_start)


@pytest.mark.parametrize("partition_count", [1, 4, BACKLOG_PARTITION_COUNT, 50])
def test_tiers_ascend_with_certainty(partition_count):
    tiers = BacklogTiers(partition_count)
    certainties = [0, *np.geomspace(1e-9, 100, 200), abs(logit(1.0)), float("inf")]
    ranks = [tiers.partition_numbers.index(tiers.select_partition(certainty)) for certainty in certainties]
    assert ranks == sorted(ranks) and len(set(ranks)) == min(partition_count, BACKLOG_PARTITION_COUNT)


def test_window_metadata_fits_a_commit_and_restores_the_finished_offsets():
    window = BacklogWindow(100, "")
    offsets = range(100, 100 + window_module.MAX_SPAN + 2048)
    for offset in [*offsets, 10**6]:  # retention can skip offsets
        window.accept_offset(offset)
        window.flows[offset] = None
        if offset not in (105, 9000):
            window.finish_offset(offset)
    metadata = window.encode_commit_metadata()
    assert window.is_full and window.start_offset == 105 and len(metadata) < 3000
    restored_window = BacklogWindow(105, metadata)
    assert list(filter(restored_window.accept_offset, offsets[5:])) == [105, 9000]


@pytest.mark.parametrize("metadata", ["", "reset by a tool", "x:/w==", "0:?/", "9:/w==", "-99999999999999:/w=="])
def test_window_ignores_foreign_metadata(metadata):
    assert BacklogWindow(0, metadata).accept_offset(0)
