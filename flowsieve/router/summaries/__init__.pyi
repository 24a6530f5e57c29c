from .metrics import format_summary_counts as format_summary_counts
from .scheduler import SUMMARY_STATUSES as SUMMARY_STATUSES
from .scheduler import SummaryOutcome as SummaryOutcome
from .scheduler import SummaryScheduler as SummaryScheduler
from .scheduler import needs_summary as needs_summary
from .service import SummaryService as SummaryService
from .site_notes import SiteNotes as SiteNotes
from .summarizer import IncidentSummarizer as IncidentSummarizer
