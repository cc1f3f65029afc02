"""Built-in members in single-member ensembles, against references and synthetic concepts."""

import numpy as np
import pytest

import streamens
from streamens.data.block import Block
from streamens.members import Bayes, Linear, Tree
from streamens.members.pool import Shape
from streamens.models.online.kernel import run_online
from tests.streams import compute_accuracy, generate_evolving_stream, generate_separable_rows


def create_single_member_model(member):
    return streamens.make(
        "online-bagging", seed=1, n_models=1, resample_rate=6, member=member, calibrate=False
    )


def run_interpreted(member, X, y, w):
    """Run one member's kernel uncompiled. Return its pool and its prediction before each row."""
    n_classes = y.max() + 1
    pool = member.allocate_pool(Shape(1, X.shape[1], n_classes, 0, 1024), None, 0)
    pool.feature_mask[:] = True
    votes = np.zeros((len(y), n_classes), np.float32)
    for step in range(len(y)):
        row_range = slice(step, step + 1)
        row = Block(
            X[row_range],
            np.zeros(X.shape[1], bool),
            y[row_range],
            w[row_range],
            None,
            votes[row_range],
        )
        pool.prepare_segment(row, step)
        pool.predict_row(0, row, 0, votes[step])
        pool.learn_row(0, row, 0, w[step], step, step)
    return pool, votes


@pytest.mark.parametrize("seed", range(4))
def test_new_leaf_state_equals_learning_its_rows_sequentially(seed):
    rng, member = np.random.default_rng(seed), Tree(max_depth=1)
    X, w = rng.random((200, 2)), rng.uniform(0.5, 2, 200)
    y = (3 * X[:, 0]).astype(int)
    n_rows = next(
        n for n in range(5, 200) if run_interpreted(member, X[:n], y[:n], w[:n])[0].trees[0][0]
    )
    pool, _ = run_interpreted(member, X[:n_rows], y[:n_rows], w[:n_rows])
    root = pool.nodes[0, 0]
    for side in (0, 1):
        rows = np.flatnonzero((X[:n_rows, root.feature] > root.threshold) == side)
        assert pool.details[0, 1 + side].last_row_end == rows[-1] + 1
        assert pool.links["previous_offset"][0, rows].tolist() == [0, *np.diff(rows)]
        for decay_index, decay in enumerate((member.slow_fade, member.fast_fade)):
            counts = w[n_rows - 1] * pool.class_probabilities[0, 0, decay_index]
            for row in rows:
                counts = decay * counts + w[row] * (np.arange(len(counts)) == y[row])
            assert pool.class_probabilities[0, 1 + side, decay_index] == pytest.approx(
                counts / counts.sum(), abs=1e-5
            )


def test_bayes_stores_weighted_moments_per_class():
    rng = np.random.default_rng(0)
    X, y, w = rng.random((300, 2)), rng.integers(3, size=300), rng.uniform(0.5, 2, 300)
    X[:3] = [[0.5, 0.5], [0.0, 0.0], [1.0, 1.0]]
    X[3:5] = [[0.1, 0.1], [0.9, 0.9]]
    pool, _ = run_interpreted(Bayes(), X, y, w)
    for label in range(3):
        rows = np.flatnonzero(y == label)
        rows = rows[rows >= 3]
        mean = np.average(X[rows], axis=0, weights=w[rows])
        variance = np.average((X[rows] - mean) ** 2, axis=0, weights=w[rows])
        gaussians = pool.gaussians[0, :, label]
        assert gaussians["running_mean"] == pytest.approx(mean)
        assert gaussians["squared_deviations"] / gaussians["weight"] == pytest.approx(variance)


def test_bayes_matches_sklearn_gaussian_nb():
    from sklearn.naive_bayes import GaussianNB

    X, y = generate_separable_rows(5000, noise=0.1)
    model = create_single_member_model("bayes")
    model.learn_many(X, y)
    expected = GaussianNB().fit(X, y).predict_proba(X)[:, model.classes]
    assert np.abs(model.predict_proba_many(X) - expected).mean() < 0.01


def test_linear_converges_to_true_probabilities():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    true_probabilities = 1 / (1 + np.exp(-X @ [1.0, -2.0, 0.0]))
    model = create_single_member_model(Linear(learning_rate=0.002))
    model.learn_many(X * [1e-3, 1e6, 1] + 1e3, rng.random(20_000) < true_probabilities)
    predicted_probabilities = model.predict_proba_many(X * [1e-3, 1e6, 1] + 1e3)[
        :, model.classes.index(True)
    ]
    assert np.abs(predicted_probabilities - true_probabilities).mean() < 0.03


def test_leaf_probabilities_decay_exponentially():
    rng = np.random.default_rng(0)
    y, w = rng.integers(3, size=200), rng.uniform(0.5, 2, 200)
    member = Tree(grace=1000, slow_fade=0.95, fast_fade=0.5)
    pool, _ = run_interpreted(member, np.zeros((200, 1)), y, w)
    for decay_index, decay in enumerate((0.95, 0.5)):
        counts = np.bincount(y, w * decay ** np.arange(199, -1, -1))
        assert pool.class_probabilities[0, 0, decay_index] == pytest.approx(
            counts / counts.sum(), abs=1e-5
        )


@pytest.mark.parametrize("member", ["tree", "bayes", "linear", "neighbors"])
def test_compiled_and_interpreted_kernels_agree(member):
    rows, labels, weights = generate_evolving_stream(400)
    compiled, interpreted = (
        streamens.make("forest", seed=1, n_models=2, member=member) for _ in range(2)
    )
    # Interpreted kernels check array bounds, which compiled kernels do not.
    interpreted._learner.create_runner = lambda _: (
        lambda b: run_online(interpreted._learner.pool, interpreted._learner.loop, b, 0)
    )
    for model in (compiled, interpreted):
        model.learn_many(rows, labels, weights)
    expected = interpreted.predict_proba_many(rows)
    assert compiled.predict_proba_many(rows) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("member", ["tree", "bayes", "linear"])
def test_member_learns_high_cardinality_feature(member):
    rng = np.random.default_rng(0)
    codes = rng.integers(3000, size=40_000)
    y = rng.integers(3, size=3000)[codes]
    rows = [{"shop": f"s{code}", "noise": rng.random()} for code in codes]
    assert (
        np.mean(create_single_member_model(member).predict_learn_many(rows, y)[-5000:] == y[-5000:])
        > 0.97
    )


def test_tree_learns_interaction_of_categorical_features():
    rng = np.random.default_rng(0)
    first, second = rng.integers(12, size=(2, 10_000))
    y = (first % 2) ^ (second % 2)
    rows = [{"first": f"a{a}", "second": f"b{b}"} for a, b in zip(first, second, strict=True)]
    assert (
        np.mean(create_single_member_model("tree").predict_learn_many(rows, y)[-2000:] == y[-2000:])
        > 0.97
    )


def test_tree_learns_informative_missing_values():
    X, y = generate_separable_rows(3000)
    is_missing = np.random.default_rng(1).random(3000) < 0.3
    X[is_missing, 0], y[is_missing] = np.nan, 2
    model = create_single_member_model("tree")
    model.learn_many(X, y)
    assert compute_accuracy(model, X, y) > 0.97


def test_tree_stays_within_max_bytes_as_class_count_grows():
    rng = np.random.default_rng(0)
    model = create_single_member_model(Tree(max_bytes=20_000))
    for n_classes in (2, 8, 30):
        X = rng.random((20_000, 2))
        y = ((X[:, 0] + X[:, 1]) / 2 * n_classes).astype(int)
        model.learn_many(X, y)
        pool = model._learner.pool
        assert pool.nodes.nbytes + pool.details.nbytes + pool.class_probabilities.nbytes <= 20_000
        assert compute_accuracy(model, X, y) > 4 / (n_classes + 4)


def test_tree_at_max_nodes_adapts_to_covariate_shift():
    rng = np.random.default_rng(0)
    model = create_single_member_model(Tree(max_nodes=31))
    for offset in range(4):
        X = rng.random((40_000, 1))
        y = (X[:, 0] * 4).astype(int) % 2
        model.learn_many(X + offset, y)
    assert compute_accuracy(model, X + offset, y) > 0.9


def test_tree_window_shrinks_with_new_features_independently_of_batching():
    X, y = generate_separable_rows(24_000, n_features=300)
    X[:20_000, 3:] = np.nan
    one_batch_model, two_batch_model = (
        create_single_member_model("tree"),
        create_single_member_model("tree"),
    )
    one_batch_model.learn_many(X, y)
    for row_range in (slice(19_990), slice(19_990, None)):
        two_batch_model.learn_many(X[row_range], y[row_range])
    assert (one_batch_model.predict_proba_many(X) == two_batch_model.predict_proba_many(X)).all()
    assert one_batch_model._learner.pool.window.nbytes <= 1 << 22
    assert compute_accuracy(one_batch_model, X, y) > 0.97
