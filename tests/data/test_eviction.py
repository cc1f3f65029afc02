"""Batch independence while features, categories and classes are evicted and expire."""

import itertools
import pickle

import numpy as np
import pytest

import streamens
from streamens.data import batch, categories, classes, schema
from tests.streams import serialize_model


def set_small_limits(monkeypatch):
    monkeypatch.setattr(schema, "MAX_FEATURES", 12)
    monkeypatch.setattr(categories, "MAX_CATEGORIES_PER_FEATURE", 20)
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 32)
    monkeypatch.setattr(classes, "MAX_CLASSES", 8)
    monkeypatch.setattr(classes, "MAX_PERMANENT_CLASSES", 4)
    monkeypatch.setattr(classes, "EXPIRY_ROWS", 30)
    monkeypatch.setattr(classes, "EXPIRY_INTERVAL_ROWS", 25)
    monkeypatch.setattr(batch, "MAX_CLASS_CELLS", 800)


def generate_churning_stream(row_count, seed):
    """Return `(rows, labels)`. The first rows have every feature, and later ones junk in bursts."""
    rng = np.random.default_rng(seed)
    rows, labels = [], []
    for index in range(row_count):
        row = {"a": rng.normal(), "card": f"card{rng.integers(5 + index // 4)}"}
        row["shop"] = f"shop{rng.zipf(1.5)}"
        label = "up" if row["a"] > 0 else "down"
        junk_rate = 0.0 if index < 150 else 0.6 if index // 50 % 3 == 0 else 0.02
        if rng.random() < junk_rate:
            row[f"amounts.{rng.integers(40)}"] = rng.normal()
        if rng.random() < junk_rate / 2:
            row[f"tags.{rng.integers(20)}"] = f"tag{rng.integers(3)}"
        if rng.random() < junk_rate / 2:
            label = f"junk{rng.integers(15)}"
        rows.append(row)
        labels.append(label)
    return rows, labels


@pytest.mark.parametrize(("name", "seed"), [("forest", 0), ("forest", 1), ("mixture", 2)])
def test_evictions_are_independent_of_batch_size_and_of_saving(monkeypatch, name, seed):
    set_small_limits(monkeypatch)
    rows, labels = generate_churning_stream(900, seed)
    row_model, expected, class_lists = streamens.make(name, seed=1), [], set()
    for row, label in zip(rows, labels, strict=True):
        expected.append(row_model.predict_one(row))
        row_model.learn_one(row, label)
        class_lists.add(tuple(row_model.classes))
    assert row_model.schema.sizes == (12, 8, 32)
    assert len(class_lists) > 30
    assert len(row_model.classes) < 8

    random_indices = np.random.default_rng(seed).choice(len(rows), 20, replace=False).tolist()
    for split_indices in ([], sorted(random_indices)):
        model, actual = streamens.make(name, seed=1), []
        for start, stop in itertools.pairwise([0, *split_indices, len(rows)]):
            actual += model.predict_learn_many(rows[start:stop], labels[start:stop]).tolist()
            model = pickle.loads(pickle.dumps(model))
        assert actual == expected
        assert serialize_model(model) == serialize_model(row_model)
        assert model.predict_proba_many(rows[-50:]).tolist() == [
            list(row_model.predict_proba_one(row).values()) for row in rows[-50:]
        ]
