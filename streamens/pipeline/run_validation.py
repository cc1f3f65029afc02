"""The summary of a stream's columns, and the checks at the end of a finite run."""

from streamens.errors import ConfigError, InputError, quote_value
from streamens.pipeline.pipeline import Pipeline

MAX_LISTED_NAMES = 12
MAX_LISTED_NAME_LENGTH = 30


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def describe_columns(pipeline: Pipeline) -> dict[str, str]:
    """Return, for each role that has any, the formatted list of the columns seen so far."""
    label_column = pipeline.decoder.label_column
    names_by_role: dict[str, list[str]] = {
        "label": [quote_value(label_column)] if label_column else [],
        "numeric": [],
        "categorical": [],
        "ignored": [
            f"{quote_value(name, MAX_LISTED_NAME_LENGTH)} ({reason})"
            for name, reason in pipeline.decoder.schema.ignored_columns.items()
        ],
        "categorical, but they look like ids": list(
            map(quote_value, pipeline.evaluator.get_id_like_features())
        ),
    }
    for name, feature_type in pipeline.model.features:
        names_by_role[feature_type].append(quote_value(name, MAX_LISTED_NAME_LENGTH))
    return {role: _format_names(names) for role, names in names_by_role.items() if names}


def describe_unmatched_settings(pipeline: Pipeline) -> list[str]:
    """Return a message for each configured column or class that has matched nothing so far."""
    decoder = pipeline.decoder
    class_message = pipeline.decision_rule.describe_unmatched_class(
        pipeline.model.classes, decoder.schema.label_aliases
    )
    return [*decoder.column_tracker.describe_unmatched_names(), *filter(None, [class_message])]


def check_settings_matched(pipeline: Pipeline) -> None:
    """Raise `ConfigError` if a configured column or class has matched nothing."""
    if messages := describe_unmatched_settings(pipeline):
        raise ConfigError(". ".join(messages))


def check_rejections(pipeline: Pipeline) -> None:
    """Raise `InputError` if the fraction of rejected records is over the limit."""
    pipeline.rejections.check_limit(pipeline.decoder.record_count)


def check_scored(pipeline: Pipeline) -> None:
    """Raise `InputError` with the most likely cause if no row was learned."""
    if pipeline.models.learned_row_count:
        return
    check_rejections(pipeline)
    if not pipeline.decoder.record_count:
        raise InputError("the input has no rows")
    check_settings_matched(pipeline)
    if pipeline.decoder.schema.label_column or pipeline.join.labels:
        raise InputError(
            "no row got a label: the label column is empty, or no label's id matches a row's"
        )
    names = _format_names(list(map(quote_value, pipeline.evaluator.get_monitored_features())))
    raise InputError(
        f"no record has a label; name its field with --label. The fields are {names or 'empty'}"
    )
