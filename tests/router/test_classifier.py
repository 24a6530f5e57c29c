import json
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.llm import CONTEXT_TOKENS, LlmError, open_llm
from flowsieve.router import LlmClassifier, LlmOptions, PromptTemplates
from flowsieve.router.prompts import PromptBuilder
from tests.llm.mock_server import APIS, serve_mock_llm
from tests.support import wait_until_equal


@pytest.fixture(scope="module")
def real_llm(gguf):
    with open_llm(gguf, context_tokens=CONTEXT_TOKENS, thread_count=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def case_builder(ensemble):
    return ensemble.case_builder


@pytest.fixture(scope="module")
def cases(case_builder, unseen_flows):
    return case_builder.build_cases(unseen_flows.head(100))


def test_prompt_builder_adds_the_content_of_each_mode(case_builder, cases):
    def build_contents(mode):
        builder = PromptBuilder(PromptTemplates.load(), mode, case_builder)
        return [message["content"] for message in builder.build_messages(builder.build_question(cases[0]))]

    (zero_shot_prompt,) = build_contents("zero-shot")
    (instruction_prompt,) = build_contents("instruction")
    (precedents_prompt,) = build_contents("precedents")
    few_shot_contents = build_contents("few-shot")
    for text in zero_shot_prompt, instruction_prompt, few_shot_contents[-1], precedents_prompt:
        assert cases[0].description.text in text
    assert "flood" in instruction_prompt and "flood" in few_shot_contents[0] and "flood" not in zero_shot_prompt
    assert [json.loads(answer)["prediction"] for answer in few_shot_contents[1::2]] == ["benign", "attack"]
    assert precedents_prompt.count("same flow") == 4


def test_prompt_templates_reject_an_unknown_placeholder(tmp_path):
    (tmp_path / "prompts.toml").write_text('role = ""\ninstructions = "$hnits"')
    with pytest.raises(InputError, match=r"instructions.*hints"):
        PromptTemplates.load(tmp_path / "prompts.toml")


def test_classifier_with_a_real_llm_follows_unanimous_precedents(real_llm, case_builder, cases):
    classifier = LlmClassifier(real_llm, LlmOptions(), case_builder)
    attack_case = next(case for case in cases if case.vote == pytest.approx(1, abs=1e-6))
    benign_case = next(case for case in cases if case.vote == pytest.approx(0, abs=1e-6))
    assert classifier.classify_case(attack_case).probability > 0.5 > classifier.classify_case(benign_case).probability


def test_classifier_with_a_real_llm_generates_the_papers_json(real_llm, case_builder, cases):
    prediction = LlmClassifier(real_llm, LlmOptions("zero-shot", "written"), case_builder).classify_case(cases[0])
    assert prediction.generated_verdict in ("attack", "benign") and 0 <= prediction.probability <= 1


def test_classifier_drops_a_note_with_invented_evidence(scripted_llm, case_builder, cases):
    case = cases[0]
    classifier = LlmClassifier(scripted_llm, LlmOptions(with_notes=True), case_builder)
    evidence = case_builder.rank_supporting_fields(case.description, is_attack=True)[0]
    scripted_llm.generated_text = json.dumps({"evidence": [evidence, "ttl=1"], "next": "capture the packets"})
    prediction = classifier.classify_case(case)
    assert prediction.note is None and prediction.note_error.cause == "invalid" and prediction.probability > 0.5

    scripted_llm.generated_text = json.dumps({"evidence": [evidence, evidence], "next": "capture the packets"})
    attack_count = sum(precedent.is_attack for precedent in case.precedents)
    assert classifier.classify_case(case).note.format_text(PromptTemplates.load().note, case, "attack") == (
        f"Looks like attack traffic: {evidence}. {attack_count} of 4 precedents agree. Next: capture the packets."
    )


@pytest.mark.parametrize(
    "text", ["Sure!", "[]", '{"prediction":"maybe","p_attack":0}', '{"prediction":"attack","p_attack":7}']
)
def test_startup_check_detects_a_server_that_ignores_the_grammar(scripted_llm, case_builder, cases, text):
    classifier = LlmClassifier(scripted_llm, LlmOptions(probability_source="written"), case_builder)
    scripted_llm.generated_text = text
    with pytest.raises(FlowsieveError, match="startup check"):
        classifier.run_startup_check()
    with pytest.raises(LlmError):
        classifier.classify_case(cases[0])


def test_fingerprint_depends_on_the_prompt_but_not_on_notes(scripted_llm, case_builder):
    def compute_fingerprint(**options):
        return LlmClassifier(scripted_llm, LlmOptions(**options), case_builder).fingerprint

    fingerprints = {
        compute_fingerprint(),
        compute_fingerprint(mode="few-shot"),
        compute_fingerprint(probability_source="written"),
        compute_fingerprint(templates=PromptTemplates.load().model_copy(update={"role": "Decide."})),
    }
    assert len(fingerprints) == 4 and compute_fingerprint(with_notes=True) == compute_fingerprint()


@pytest.mark.parametrize("failure_cause", [None, "crash"])
def test_classifier_makes_one_call_for_concurrent_equal_questions(
    scripted_llm, case_builder, cases, monkeypatch, failure_cause
):
    waiting_futures = []

    class ObservedFuture(Future):
        def result(self):
            waiting_futures.append(self)
            return super().result()

    monkeypatch.setattr("flowsieve.router.classifier.Future", ObservedFuture)
    classifier = LlmClassifier(scripted_llm, LlmOptions(), case_builder)
    scripted_llm.failure_cause = failure_cause
    scripted_llm.unblocked.clear()
    with ThreadPoolExecutor(3) as executor, scripted_llm:  # closing the LLM unblocks it
        futures = [executor.submit(classifier.classify_case, cases[0]) for _ in range(3)]
        wait_until_equal(lambda: len(waiting_futures), 2)
    assert len(scripted_llm.scored_prompts) == 1
    if failure_cause:
        assert [future.exception().cause for future in futures] == [failure_cause] * 3
        scripted_llm.failure_cause = None
        assert not classifier.classify_case(cases[0]).is_cached
    else:
        assert sorted(future.result().is_cached for future in futures) == [False, True, True]


@pytest.mark.parametrize("api", APIS)
def test_classify_cases_fills_the_slots_and_matches_serial_results(api, case_builder, cases):
    with serve_mock_llm(api, slot_count=4) as server, open_llm(server.url, slot_count=4) as llm:
        classifier = LlmClassifier(llm, LlmOptions(), case_builder)
        cases_by_question = {classifier.prompt_builder.build_question(case): case for case in cases}
        distinct_cases = dict(enumerate(list(cases_by_question.values())[:8]))
        server.unblocked.clear()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(dict, classifier.classify_cases(distinct_cases, ""))
            wait_until_equal(lambda: server.in_flight_count, 4)
            server.unblocked.set()
        serial_classifier = LlmClassifier(llm, LlmOptions(), case_builder)
        expected = {key: serial_classifier.classify_case(case).probability for key, case in distinct_cases.items()}
    assert {key: prediction.probability for key, prediction in future.result().items()} == expected
    assert len(set(expected.values())) > 1
