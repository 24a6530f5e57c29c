"""The demo from start to finish."""

from flowsieve.demo.llm_results import print_llm_results
from flowsieve.demo.pipeline import Pipeline
from flowsieve.demo.ranking import print_ranked_hosts
from flowsieve.demo.services import DemoOptions, prepare_demo
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records


def run_demo(options: DemoOptions) -> None:
    """Train, replay, detect and route, showing progress on standard error. Then print a summary and the ranking.

    The LLM's results come last, so that nothing else waits for them.
    """
    with prepare_demo(options) as setup:
        pipeline = Pipeline(setup.broker, setup.traffic, setup.detector, setup.router)
        with pipeline.start_services():
            pipeline.replay_traffic()
            print(pipeline.format_summary())
            if not options.summarizer:
                print(pipeline.format_router_counts())
                print("No LLM was asked, only similar training flows. To add one: make demo LLM=auto (or --llm).")
            print()
            incidents = aggregate_records(
                pipeline.records, AggregationLimits(), setup.behavior.home_networks, None, AggregationStatistics()
            )
            main_incidents = print_ranked_hosts(list(incidents), setup.traffic.office_day)
            if options.summarizer:
                print_llm_results(
                    options.summarizer, main_incidents, pipeline.opinions, pipeline.poll_outputs, options.llm_wait
                )
                print(pipeline.format_router_counts())
