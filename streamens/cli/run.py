"""`streamens run`."""

import logging

from streamens.cli import options

logger = logging.getLogger(__name__)


def start_service(config_path: options.CONFIG) -> None:
    """Run the service until its source ends, or until SIGTERM or Ctrl-C."""
    from streamens.pipeline.summary import build_summary
    from streamens.service.application import install_stop_handlers, run_service
    from streamens.service.logs import configure_json_logging

    stop_event = install_stop_handlers()
    configure_json_logging()
    for pipeline in run_service(config_path, stop_event):
        summary = build_summary(pipeline)
        metrics = {
            "rows": summary.predicted_count,
            "learned": summary.learned_count,
            "rejected": summary.rejected_count,
            "accuracy": summary.evaluation.overall.accuracy,
        }
        logger.info("finished", extra=metrics)
        pipeline.rejections.check_limit(pipeline.decoder.record_count, quote_values=False)
