"""Markdown tables and performance targets."""

import math


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


class TargetChecker:
    """Prints each target as met or missed, and counts the missed ones for the exit status."""

    def __init__(self):
        self.missed_count = 0

    def check_bounds(self, description, value, minimum=-math.inf, maximum=math.inf):
        is_met = minimum <= value <= maximum
        self.missed_count += not is_met
        bound = f"at least {minimum:g}" if maximum == math.inf else f"at most {maximum:g}"
        print(f"{'met' if is_met else 'MISSED'}: {description} is {value:.4g}, {bound}", flush=True)

    def exit_with_status(self):
        raise SystemExit(1 if self.missed_count else 0)
