"""The river, MOA and Vowpal Wabbit peers of each model, with default settings and ten members."""

import math
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pandas.api.types import is_numeric_dtype

from benchmarks.timed_runs import ROWS_PER_STEP, time_row_interface, time_steps

MOA_WARM_UP_SECONDS = 3


class RiverPeer(NamedTuple):
    name: str

    def __str__(self):
        return f"river {self.name}"

    def warm_up(self, dataset):
        self.run(dataset, 0)

    def run(self, dataset, time_limit):
        X, y = dataset.read_first_frame()
        model = self._create_model(list(X.select_dtypes(exclude="number")) or None)
        return time_row_interface(model, [(X, y)], time_limit)

    def _create_model(self, categorical_columns):
        from river import compose, ensemble, forest, linear_model, multiclass, preprocessing, tree

        member = tree.HoeffdingTreeClassifier(nominal_attributes=categorical_columns)

        def create_logistic_regression():
            return multiclass.OneVsRestClassifier(linear_model.LogisticRegression())

        match self.name:
            case "ARF":
                return forest.ARFClassifier(nominal_attributes=categorical_columns, seed=1)
            case "SRP":
                base_model = member.clone({"grace_period": 50, "delta": 0.01})
                return ensemble.SRPClassifier(base_model, seed=1)
            case "Voting" | "Stacking":
                numeric_scaler = (
                    compose.Discard(*categorical_columns or ()) | preprocessing.StandardScaler()
                )
                members = [member, numeric_scaler | create_logistic_regression()]
                if self.name == "Voting":
                    return ensemble.VotingClassifier(members)
                return ensemble.StackingClassifier(
                    members, create_logistic_regression(), include_features=False
                )
        return getattr(ensemble, f"{self.name}Classifier")(member, seed=1)


class MoaPeer(NamedTuple):
    """A MOA classifier. The timed loop runs in Java, over rows that are already parsed."""

    name: str
    options: str = ""

    def __str__(self):
        return f"MOA {self.name}"

    def warm_up(self, dataset):
        stream, start_time = _create_moa_stream(*dataset.read_first_frame()), time.monotonic()
        while time.monotonic() - start_time < MOA_WARM_UP_SECONDS:
            self._time_stream(*stream, MOA_WARM_UP_SECONDS / 5)

    def run(self, dataset, time_limit):
        stream = _create_moa_stream(*dataset.read_first_frame())
        self._time_stream(*stream, time_limit / 5)  # The JVM recompiles for each new data shape.
        return self._time_stream(*stream, time_limit)

    def measure_accuracy(self, dataset):
        """Return the test-then-train accuracy on all rows, in percent."""
        run = self._time_stream(*_create_moa_stream(*dataset.read_first_frame()), math.inf)
        return 100 * float(run.is_correct.mean())

    def _time_stream(self, stream, labels, time_limit):
        from java.lang import System
        from moa.classifiers import Classifier
        from moa.evaluation import BasicClassificationPerformanceEvaluator, EfficientEvaluationLoops
        from moa.options import ClassOption

        learner = ClassOption.cliStringToObject(
            f"meta.{self.name} {self.options}", Classifier, None
        )
        learner.setModelContext(stream.getHeader())
        learner.prepareForUse()
        stream.restart()
        System.gc()
        evaluator, step_rows = BasicClassificationPerformanceEvaluator(), 5 * ROWS_PER_STEP
        evaluator.prepareForUse()

        def evaluate_step():
            return EfficientEvaluationLoops.PrequentialEvaluation(
                stream, learner, evaluator, None, step_rows, step_rows, False, True
            ).predictions

        starts = range(0, len(labels), step_rows)
        return time_steps(
            ((evaluate_step, labels[start : start + step_rows]) for start in starts), time_limit
        )


def _create_moa_stream(X, y):
    import capymoa  # noqa: F401 (importing it starts the JVM)

    # isort: split
    from com.yahoo.labs.samoa.instances import Instances
    from java.io import StringReader
    from moa.streams import CachedInstancesStream

    labels = pd.factorize(y, sort=True)[0]
    frame = X.copy().assign(label=labels.astype(str))
    header = ["@relation rows"]
    for index, (_, column) in enumerate(frame.items()):
        is_categorical = not is_numeric_dtype(column)
        values = sorted(set(column), key=lambda text: (len(text), text)) if is_categorical else ()
        header.append(
            f"@attribute f{index} " + (f"{{{','.join(values)}}}" if values else "numeric")
        )
    reader = StringReader("\n".join([*header, "@data", frame.to_csv(header=False, index=False)]))
    instances = Instances(reader, 1, frame.shape[1])
    while instances.readInstance(reader):
        pass
    return CachedInstancesStream(instances), labels.tolist()


class VowpalWabbitPeer(NamedTuple):
    """The timed loop is VW's own: it reads a text file of examples and writes the predictions."""

    def __str__(self):
        return "Vowpal Wabbit"

    def warm_up(self, dataset):
        self.run(dataset, 0)

    def run(self, dataset, time_limit):
        import vowpalwabbit

        X, y = dataset.read_first_frame()
        labels = pd.factorize(y, sort=True)[0] + 1
        token_columns = [
            f"f{index}{':' if is_numeric_dtype(column) else '='}" + column.astype(str)
            for index, (_, column) in enumerate(X.items())
        ]
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "examples"), Path(directory, "predictions")
            examples = zip(labels, *token_columns, strict=True)
            input_path.write_text(
                "".join(f"{label} | {' '.join(tokens)}\n" for label, *tokens in examples)
            )

            def run_workspace():
                file_options = f"--data {input_path} --predictions {output_path}"
                vowpalwabbit.Workspace(f"--oaa {labels.max()} --quiet {file_options}").finish()
                return (int(line) for line in output_path.read_text().split())

            return time_steps([(run_workspace, labels)], time_limit)


RIVER_FOREST = RiverPeer("ARF")
_FORESTS = (RIVER_FOREST, MoaPeer("AdaptiveRandomForest", "-s 10"))
_BAGGING = (RiverPeer("Bagging"), MoaPeer("OzaBag"))
_BOOSTING = (RiverPeer("AdaBoost"), MoaPeer("OzaBoost"))
_PATCHES = (RiverPeer("SRP"), MoaPeer("StreamingRandomPatches", "-s 10"))
_LEARN_NSE = (MoaPeer("LearnNSE"),)

# The online ensembles whose algorithm river and MOA also implement.
SAME_ALGORITHM_PEERS = {
    "random-patches": _PATCHES,
    "online-bagging": _BAGGING,
    "adwin-bagging": (RiverPeer("ADWINBagging"), MoaPeer("OzaBagAdwin")),
    "leveraging-bagging": (RiverPeer("LeveragingBagging"), MoaPeer("LeveragingBag")),
    "online-boosting": _BOOSTING,
}
# On each input, a model is compared with the fastest of its peers.
PEERS_BY_MODEL = SAME_ALGORITHM_PEERS | {
    "mixture": _FORESTS,
    "forest": _FORESTS,
    **dict.fromkeys(("learnpp", "learnpp-nc", "learnpp-nse", "learnpp-cds"), _LEARN_NSE),
    **dict.fromkeys(("learnpp-nie", "learnpp-mf", "learnpp-fusion"), _LEARN_NSE),
    "weighted-majority": (MoaPeer("DynamicWeightedMajority"),),
    "accuracy-updated": (MoaPeer("AccuracyUpdatedEnsemble"),),
    **dict.fromkeys(("bagging", "pasting", "selective-bagging", "double-bagging"), _BAGGING),
    "random-subspace": _PATCHES,
    "random-forest": _FORESTS,
    "adaboost": _BOOSTING,
    "voting": (RiverPeer("Voting"),),
    "stacking": (RiverPeer("Stacking"),),
    "linear": (VowpalWabbitPeer(),),
}
