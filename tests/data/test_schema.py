"""The schema's type rule and its choice of entries to evict."""

import numpy as np
import pytest

import streamens
from streamens.data import categories, classes
from streamens.data import schema as schemas
from streamens.data.schema import Schema
from streamens.storage import container
from streamens.storage.migrations.format_1.schema import migrate_schema
from tests.streams import serialize_model


def learn_row(schema, row, label):
    class_index = schema.extend_from_row(row, label)
    schema.record_row(row, class_index, np.empty(len(schema.names)))


def create_schema():
    schema = Schema(["code"])
    learn_row(schema, {"size": 1.0, "colour": "red"}, "yes")
    return schema


def encode_row(schema, row):
    values = np.empty(len(schema.names))
    schema.encode_row(row, values)
    return values.tolist()


def test_copy_is_equal_and_independent():
    schema = create_schema()
    clone = schema.copy()
    assert container.encode(clone.get_state()) == container.encode(schema.get_state())
    learn_row(clone, {"weight": 2.0, "shape": "flat", "colour": "blue"}, "no")
    assert container.encode(schema.get_state()) == container.encode(create_schema().get_state())


def test_one_number_does_not_prevent_learning_text_feature():
    model = streamens.make("forest", seed=1)
    model.learn_one({"country": 0}, "a")
    model.learn_many([{"country": "DE"}, {"country": "FR"}] * 100, ["a", "b"] * 100)
    assert ("country", "categorical") in model.features
    assert model.predict_many([{"country": "DE"}, {"country": "FR"}]).tolist() == ["a", "b"]


def test_text_in_established_numeric_feature_is_rejected_and_changes_nothing():
    rows = [{"amount": index} for index in range(schemas.ESTABLISHED_ROW_COUNT)]
    model = streamens.make("forest", seed=1)
    with pytest.raises(streamens.BadRecordError, match="row 10: feature 'amount' is numeric"):
        model.learn_many([*rows, {"amount": "many"}], ["a"] * (len(rows) + 1))
    assert model.features == []
    model.learn_many(rows, ["a"] * len(rows))
    expected = serialize_model(model)
    for _ in range(200):
        with pytest.raises(streamens.BadRecordError, match="is numeric"):
            model.learn_one({"amount": "many"}, "b")
    assert serialize_model(model) == expected


def test_full_feature_dictionary_evicts_stalest_feature_of_same_type(monkeypatch):
    monkeypatch.setattr(schemas, "MAX_FEATURES", 20)
    schema = Schema()
    for _ in range(5):
        learn_row(schema, {"frequent": 1.0}, "a")
    for index in range(100):
        learn_row(schema, {f"map.{index}": 1.0}, "a")
    learn_row(schema, {"colour": "red", "shape": "flat"}, "a")
    learn_row(schema, {"colour": "blue", "size": "large"}, "a")
    assert set(schema.numeric_columns) == {"frequent", *(f"map.{i}" for i in range(81, 100))}
    assert schema.text_columns == {"colour": 20, "size": 21}
    assert sorted(schema.categories) == ["blue", "large", "red"]


def test_feature_holds_100_000_ids_and_keeps_the_most_recent():
    schema = Schema()
    id_count = categories.MAX_CATEGORIES_PER_FEATURE + 1
    for index in range(id_count):
        learn_row(schema, {"card": f"card{index}"}, "a")
    assert len(schema.categories) == categories.MAX_CATEGORIES_PER_FEATURE
    assert schema.codes[0].keys() >= {f"card{i}" for i in range(id_count - 100_000, id_count)}
    assert "card0" not in schema.codes[0]


@pytest.mark.parametrize("member", ["tree", "bayes", "linear"])
def test_new_category_does_not_inherit_label_of_evicted_one(monkeypatch, member):
    monkeypatch.setattr(categories, "MAX_CATEGORIES_PER_FEATURE", 4)
    model = streamens.make("forest", seed=1, member=member)
    rows = [{"card": f"card{index}"} for index in range(4)]
    model.learn_many(rows * 200, ["fraud", "fraud", "honest", "honest"] * 200)
    model.learn_one({"card": "new"}, "honest")
    assert model.schema.codes[0]["new"] == 0
    assert model.predict_proba_one({"card": "new"})["fraud"] < 0.6


def test_junk_labels_neither_evict_nor_block_real_classes_and_expire():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(classes.EXPIRY_ROWS + 2000, 2))
    y = np.where(X[:, 0] > 0.5, "up", np.where(X[:, 0] > -0.5, "flat", "down"))
    model = streamens.make("forest", seed=1, n_models=2)
    model.learn_many(X[y != "flat"][:100], y[y != "flat"][:100])
    real_classes = model.classes
    model.learn_many(X[:1100], [f"junk{index}" for index in range(1100)])
    assert (len(model.classes), model.classes[:2]) == (classes.MAX_CLASSES, real_classes)
    assert np.mean(model.predict_learn_many(X, y)[-1000:] == y[-1000:]) > 0.95
    assert model.classes == [*real_classes, "flat"]
    assert model.predict_proba_many(X[:5]).sum(axis=1) == pytest.approx(1.0)
    assert list(model.predict_proba_one({0: 1.0})) == model.classes
    model.learn_one({0: 1.0}, "junk1099")
    assert "junk1099" in model.classes


def test_rare_class_does_not_expire_in_small_dictionary():
    schema = Schema()
    learn_row(schema, {}, "rare")
    for _ in range(2 * classes.EXPIRY_ROWS):
        learn_row(schema, {}, "common")
    assert schema.class_dictionary.active_labels == ["rare", "common"]


def test_format_1_overflow_buckets_are_used_until_category_is_learned():
    names = [*map(str, range(20_000)), *(f"(other {bucket})" for bucket in range(256))]
    stored = {
        "features": ["card"],
        "categories": [[0, list(range(len(names)))]],
        "category_names": names,
        "classes": ["a"],
    }
    schema = Schema()
    schema.restore_state(migrate_schema(stored, 30_000))
    # The CRC-32 of "123456789" is 0xCBF43926.
    assert encode_row(schema.copy(), {"card": "123456789"}) == [20_000 + 0x26]
    learn_row(schema, {"card": "123456789"}, "a")
    assert encode_row(schema, {"card": "123456789"}) == [len(names)]
