"""False alarms and detection delay of the streamens and river detectors on the same error streams.

python -m benchmarks.detectors
"""

import statistics

import numpy as np
from river import drift

from benchmarks.reporting import print_table
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.evaluator import Evaluator

CHANGE_ROW = 10_000
HORIZON_ROWS = 3000
TRIAL_COUNT = 30
# The changed error rate and its duration in rows. The error rate is 10% at all other rows.
CHANGES = {
    "to 50%": (0.5, HORIZON_ROWS),
    "to 20%": (0.2, HORIZON_ROWS),
    "to 15%": (0.15, HORIZON_ROWS),
    "to 60% for 40 rows": (0.6, 40),
}


def find_streamens_alarms(errors):
    """Return the alarm rows. This uses `Evaluator` directly: no public API takes bare errors."""
    evaluator = Evaluator()
    evaluator.register_classes([0, 1])
    true_labels = np.arange(len(errors)) % 2
    classes, zeros = true_labels ^ errors, np.zeros((len(errors), 2), np.float32)
    predictions = EmittedPredictionBatch(
        classes >= 0, classes, classes, classes, zeros, 0 * classes
    )
    events = evaluator.score_predictions(np.arange(len(errors)), true_labels, predictions, classes)
    return [event.offset for event in events]


def create_river_alarm_finder(detector_class):
    """Return a function like `find_streamens_alarms` for one of river's detector classes."""

    def find_alarms(errors):
        detector, rows = detector_class(), []
        for row, is_error in enumerate(errors.tolist()):
            detector.update(is_error)
            rows += [row] * detector.drift_detected
        return rows

    return find_alarms


def generate_errors(seed, error_rates, lengths):
    error_rates = np.repeat(error_rates, lengths)
    return np.random.default_rng(seed).random(len(error_rates)) < error_rates


def format_detection_delay(find_alarms, error_rate, length):
    """Return the median detection delay and, in brackets, the number of trials with an alarm."""
    delays = []
    for seed in range(TRIAL_COUNT):
        rows = find_alarms(
            generate_errors(
                seed, [0.1, error_rate, 0.1], [CHANGE_ROW, length, HORIZON_ROWS - length]
            )
        )
        delays += [row - CHANGE_ROW for row in rows if row >= CHANGE_ROW][:1]
    return f"{statistics.median(delays):.0f} ({len(delays)})" if delays else "- (0)"


def main():
    detectors = {
        "streamens": find_streamens_alarms,
        "river ADWIN": create_river_alarm_finder(drift.ADWIN),
        "river DDM": create_river_alarm_finder(drift.binary.DDM),
        "river Page-Hinkley": create_river_alarm_finder(drift.PageHinkley),
    }
    stationary_streams = [generate_errors(seed, [0.1], [1_000_000]) for seed in range(5)]
    improving_streams = [
        generate_errors(seed, [0.3, 0.1], [CHANGE_ROW, HORIZON_ROWS]) for seed in range(TRIAL_COUNT)
    ]
    rows = [
        [
            name,
            f"{statistics.mean(len(find_alarms(errors)) for errors in stationary_streams):.1f}",
            sum(
                any(row >= CHANGE_ROW for row in find_alarms(errors))
                for errors in improving_streams
            ),
            *(format_detection_delay(find_alarms, *change) for change in CHANGES.values()),
        ]
        for name, find_alarms in detectors.items()
    ]
    print_table(
        [
            "detector",
            "false alarms a million rows",
            f"alarms on {TRIAL_COUNT} improvements",
            *CHANGES,
        ],
        rows,
    )


if __name__ == "__main__":
    main()
