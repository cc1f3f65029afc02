"""`streamens demo`."""

from pathlib import Path
from typing import Annotated

import typer

from streamens.cli.replay import replay_input
from streamens.cli.terminal import print_notice

SCENARIO_NAME = "tour"
DEFAULT_REPORT_PATH = Path("streamens-demo.html")


def run_demo(
    report_path: Annotated[
        Path, typer.Option("--report", metavar="FILE", help="The HTML page to write.")
    ] = DEFAULT_REPORT_PATH,
) -> None:
    """Learn a generated stream that drifts, and write an HTML report. It needs no download."""
    from streamens.replay.scenario import find_bundled_scenarios

    print_notice("Learning a stream whose concept changes twice, and which then loses a feature.")
    replay_input(str(find_bundled_scenarios()[SCENARIO_NAME]), report_path=report_path)
    print(f"\nThe report is at {report_path.resolve()}")
