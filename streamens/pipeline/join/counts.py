"""The names of the join's counters."""

JOIN_OUTCOMES = (
    "joined",  # labels matched with their row, in either order of arrival
    "defaulted",  # rows that expired and got the default label
    "expired",  # rows that expired without a label
    "evicted",  # rows dropped because the buffer was full
    "unmatched",  # labels that were dropped without a row
    "duplicate_rows",
    "duplicate_labels",
    "corrected_labels",
)
# These overlap with the outcomes and with each other.
LABEL_STATISTICS = (
    "received_labels",  # labels in the input, alone or in a row; never a default label
    "early_labels",  # labels that were buffered because their row had not arrived
    "late_labels",  # labels that arrived after their row had expired or got the default label
    "learned_corrections",  # late labels that were learned
    "provisional_labels",  # reports and default labels that were learned before their row expired
)
