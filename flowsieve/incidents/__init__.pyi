from .aggregator import AggregationLimits as AggregationLimits
from .archives import FileArchive as FileArchive
from .archives import TopicArchive as TopicArchive
from .file_aggregation import AggregationStatistics as AggregationStatistics
from .file_aggregation import aggregate_records as aggregate_records
from .file_aggregation import aggregate_to_sinks as aggregate_to_sinks
from .metrics import format_summary as format_summary
from .service import IncidentService as IncidentService
