"""The service's peer: a Quix Streams application with exactly-once delivery and river's forest.

python -m benchmarks.peers.quix_forest BOOTSTRAP GROUP INPUT_TOPIC OUTPUT_TOPIC

Unlike the service, it does not checkpoint its model, join labels or run monitors.
"""

import gc
import sys

from quixstreams import Application
from river.forest import ARFClassifier


def main(bootstrap, group, input_topic, output_topic):
    gc.set_threshold(100_000, 20, 100)  # the same thresholds as the service
    forest = ARFClassifier(n_models=10, seed=1)

    def predict_and_learn(event):
        event_id, label = event.pop("id"), event.pop("label")
        probabilities = forest.predict_proba_one(event)
        forest.learn_one(event, label)
        return {
            "id": event_id,
            "prediction": max(probabilities, key=probabilities.get, default=None),
            "probabilities": {str(key): value for key, value in probabilities.items()},
        }

    application = Application(
        bootstrap,
        consumer_group=group,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=1.0,
        # With the default of 1 s, the consumer idles each time its fetch queue has been full.
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        producer_extra_config={"linger.ms": 100},
        loglevel="WARNING",
    )
    events = application.dataframe(application.topic(input_topic))
    events.apply(predict_and_learn).to_topic(
        application.topic(output_topic), key=lambda prediction: str(prediction["id"])
    )
    application.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
