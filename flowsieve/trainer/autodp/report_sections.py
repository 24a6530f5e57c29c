"""The method's summary note and its section of the training report."""

from flowsieve.trainer.autodp.candidate_selection import F1_TOLERANCE
from flowsieve.trainer.autodp.design import PipelineDesign
from flowsieve.trainer.autodp.stored_plan import PLAN_FILE
from flowsieve.trainer.report import CollapsibleText, ReportElement, Section, Table, format_percent


def summarize_design(design: PipelineDesign) -> str:
    """Return two sentences that state the selected resampling and the number of selected columns."""
    candidate = design.best_result.candidate
    if candidate.intensity != "none":
        resampling = f"Validation chose {candidate.intensity} {candidate.family}"
    elif design.best_result.weighted_f1 is None:
        resampling = "No resampling was used"
    else:
        resampling = "Validation chose no resampling"
    selected_count = len(design.selected_columns)
    semantic_count = len(design.semantic_groups)
    return (
        f"{resampling}. Of {len(design.layout.columns)} encoded columns, {selected_count} were kept: "
        f"{semantic_count} for their meaning and {selected_count - semantic_count} on statistical evidence."
    )


def build_report_section(design: PipelineDesign) -> Section:
    """Return the section that shows the candidates, the columns, and the LLM's prompts and replies."""
    elements: list[ReportElement] = [
        f"{summarize_design(design)} The whole plan is in {PLAN_FILE}.",
        "Candidates are scored by an untuned LightGBM on a random fifth of each class, unless they are all alike "
        f"or time is short. Within {format_percent(F1_TOLERANCE)}, the gentler one wins.",
        _build_candidate_table(design),
        _build_column_table(design),
    ]
    if dropped_features := design.profile.dropped_features:
        rows = [[name, reason["evidence"]] for name, reason in dropped_features.items()]
        elements.append(Table(["Dropped", "Evidence"], rows))
    for result in design.recommendation.task_results:
        elements.append(CollapsibleText(f"The prompt for {result.task.topic}", result.task.prompt))
        for attempt in result.attempts:
            elements.append(CollapsibleText(f"The reply: {attempt.diagnostic or 'accepted'}", attempt.reply_text))
    return Section("AutoDP-LLM", elements)


def _build_candidate_table(design: PipelineDesign) -> Table:
    rows = []
    for result in design.candidate_results:
        candidate = result.candidate
        name = f"{candidate.intensity} (kept)" if result is design.best_result else candidate.intensity
        row_count = result.examples.weights.sum()
        rows.append([name, candidate.family, f"{row_count:,.0f}", format_percent(result.weighted_f1, 2)])
    return Table(["Candidate", "Family", "Rows", "Weighted F1"], rows)


def _build_column_table(design: PipelineDesign) -> Table:
    nominations_by_column = {group.representative_index: group.nomination for group in design.semantic_groups}
    rows = []
    for index in design.selected_columns:
        column = design.layout.columns[index]
        encoding = "logarithm" if column.feature.log else column.encoding.replace("_", " ")
        reason = "statistics"
        if nomination := nominations_by_column.get(index):
            reason = f"{nomination.role}, tier {nomination.tier}"
            if nomination.protected:
                reason += ", protected"
        score = design.evidence.scores[index]
        rows.append([column.feature.name, column.feature.source, encoding, reason, f"{score:.2f}"])
    return Table(["Column", "From", "Encoding", "Kept for", "RF-MI score"], rows)
