"""Bootstrap error estimates and vote statistics, through the Python API and the CLI."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import naive_bayes
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from streamens import ConfigError, InputError, estimate_error, make
from streamens.cli import estimate
from streamens.evaluation.bootstrap.estimate import compute_point632, compute_point632_plus
from streamens.monitor.votes import bias_variance, diversity, margins
from tests.streams import generate_separable_rows


@pytest.mark.parametrize(
    ("errors", "expected_632", "expected_632_plus"),
    [
        ((0.1, 0.2, 0.5), 0.1632, 0.1696),
        ((0, 0.5, 0.5), 0.316, 0.5),
        ((0, 0.6, 0.5), 0.3792, 0.5632),
        ((0.5, 0.4, 0.5), 0.4368, 0.4368),
    ],
)
def test_632_formulas_match_test_vectors(errors, expected_632, expected_632_plus):
    actual = compute_point632(*errors[:2]), compute_point632_plus(*errors)
    assert actual == pytest.approx((expected_632, expected_632_plus), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_margins_and_bias_variance_match_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    votes, labels = rng.integers(-1, 3, (3, 200)), rng.integers(3, size=200)
    expected, terms = np.full(200, np.nan), []
    for row in np.flatnonzero((votes >= 0).any(axis=0)):
        row_votes, label = votes[votes[:, row] >= 0, row], labels[row]
        vote_fractions = np.bincount(row_votes, minlength=3) / len(row_votes)
        expected[row] = vote_fractions[label] - np.delete(vote_fractions, label).max()
        majority_class = vote_fractions.argmax()
        terms.append(
            [
                np.mean(row_votes != label),
                majority_class != label,
                np.mean(row_votes != majority_class),
            ]
        )
    decomposition = bias_variance(votes, labels)
    assert margins(votes, labels) == pytest.approx(expected, nan_ok=True)
    assert decomposition[:3] == pytest.approx(np.mean(terms, axis=0))
    assert decomposition.loss == pytest.approx(
        decomposition.bias + decomposition.unbiased_variance - decomposition.biased_variance
    )


def test_diversity_matches_reference_implementation():
    rng = np.random.default_rng(0)
    is_correct = rng.random((5, 300)) < rng.random(300)
    pair_measures = []
    for first, second in itertools.combinations(is_correct, 2):
        # The contingency table, in Kuncheva and Whitaker's notation.
        n11, n10, n01, n00 = (np.mean(p & q) for p in (first, ~first) for q in (second, ~second))
        q_statistic = (n11 * n00 - n10 * n01) / (n11 * n00 + n10 * n01)
        pair_measures.append([n10 + n01, n00, q_statistic, np.corrcoef(first, second)[0, 1]])
    correct_counts, accuracy = is_correct.sum(axis=0), is_correct.mean()
    variance = np.mean(correct_counts * (5 - correct_counts)) / 25
    entropy = np.minimum(correct_counts, 5 - correct_counts).mean() / 2
    kappa = 1 - 5 * variance / (4 * accuracy * (1 - accuracy))
    actual = diversity(is_correct.astype(int), np.ones(300, int))
    assert actual == pytest.approx([*np.mean(pair_measures, axis=0), variance, entropy, kappa])
    assert actual.kohavi_wolpert == pytest.approx(0.4 * actual.disagreement)
    assert set(diversity([[1, 0]], [1, 1])) == {None}


@pytest.mark.parametrize("model", [KNeighborsClassifier(1), make("bagging", n_models=15)])
def test_632_plus_corrects_overfitting_on_random_labels(model):
    actual = estimate_error(model, *generate_separable_rows(600, noise=0.5), n_resamples=20)
    assert (actual.point632, actual.point632_plus) == pytest.approx((0.32, 0.5), abs=0.04)


@pytest.mark.parametrize("model", ["voting", naive_bayes.GaussianNB(), LogisticRegression()])
def test_estimate_is_equal_for_numpy_pandas_and_polars_input(model):
    X, y = generate_separable_rows(300, noise=0.1)
    frame, string_labels = pd.DataFrame(X, columns=list("abcd")), np.array(["no", "yes"])[y]
    frames = X, frame, pl.DataFrame(X, schema=list("abcd"))
    actual = [estimate_error(model, features, string_labels, n_resamples=4) for features in frames]
    assert actual[0] == actual[1] == actual[2] != estimate_error(model, X, y, n_resamples=4, seed=2)
    assert 0.08 < actual[0].point632_plus < 0.2


@pytest.mark.parametrize(
    ("model", "row_count", "options", "message"),
    [
        (LogisticRegression, 10, {}, "the classifier must be"),
        ("bagging", 1, {}, "2 to 100,000 rows, not 1$"),
        ("bagging", 100_001, {}, "not 100,001"),
        ("bagging", 1001, {}, "1,001 classes"),
        ("bagging", 10, {"n_resamples": 0}, "n_resamples"),
        ("bagging", 10, {"seed": -1}, "seed"),
    ],
)
def test_invalid_arguments_raise_errors_that_state_the_limit(model, row_count, options, message):
    with pytest.raises((ConfigError, InputError), match=message):
        estimate_error(model, np.zeros((row_count, 1)), np.arange(row_count), **options)


@pytest.fixture
def dataset(tmp_path):
    X, y = generate_separable_rows(300, noise=0.1)
    frame = pd.DataFrame(
        {"a": X[:, 0].round(3), "kind": np.where(X[:, 1] > 0, "p", "q"), "label": y}
    )
    frame.to_csv(tmp_path / "rows.csv", index=False)
    return pd.read_csv(tmp_path / "rows.csv")


def test_cli_output_matches_python_api(streamens, dataset):
    arguments = (
        "estimate",
        "rows.csv",
        "--model",
        "bagging",
        "--set",
        "n_models=5",
        "--resamples",
        6,
    )
    (result,) = streamens(*arguments, "--json").results
    labels, model = dataset.pop("label"), make("bagging", n_models=5)
    expected = estimate_error(model, dataset, labels, n_resamples=6).as_dict()
    assert result == {"model": "bagging", "seed": 1, "rejected": 0} | expected
    assert f"{expected['632+']:.2%}" in streamens(*arguments).out


def test_cli_reports_rejected_and_unlabelled_rows(streamens, dataset, tmp_path):
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("1,p,1,too many\n2,q,\n")
    river_model = "river.tree.HoeffdingTreeClassifier"
    result = streamens("estimate", "rows.csv", "--model", river_model, "--resamples", 2, "--json")
    assert (result.results[0]["rows"], result.results[0]["rejected"]) == (300, 1)
    assert "left out 1 " in result.err


def test_cli_errors_name_the_invalid_option_or_limit(streamens, dataset, monkeypatch):
    assert "nothing" in streamens("estimate", "rows.csv", "--label", "nothing").error
    assert "data.weight" in streamens("estimate", "rows.csv", "--set", "data.weight=a").error
    monkeypatch.setattr(estimate, "MAX_ROWS", 299)
    assert "over 299 labelled rows" in streamens("estimate", "rows.csv").error
