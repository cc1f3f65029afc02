"""Write the fixture of the current format. Run it once for each new version, and keep the old ones.

python -m tests.stored.make
"""

import json
import subprocess
import tempfile
import zipfile
from pathlib import Path

import streamens
from streamens.replay.scenario import find_bundled_scenarios
from streamens.storage.migrations import FORMAT_VERSION
from tests.events import as_json_lines, build_file_service_config, delay_labels, generate_events
from tests.processes import STREAMENS, write_toml
from tests.streams import generate_evolving_stream

SMALL_PARAMETERS = {"n_models": 3, "max_models": 3, "chunk_size": 40, "members_per_chunk": 2}


def write_models(directory):
    rows, labels, _ = generate_evolving_stream(130)
    expected = {}
    for name, model_class in streamens.MODELS.items():
        parameters = {
            key: value
            for key, value in SMALL_PARAMETERS.items()
            if key in model_class.get_parameter_names()
        }
        model = streamens.make(name, seed=1, **parameters)
        model.learn_many(rows, labels)
        streamens.save(model, directory / f"{name}.streamens")
        expected[name] = [[row, model.predict_proba_one(row)] for row in rows[::30]]
    (directory / "models.json").write_text(json.dumps(expected))


def write_service(directory):
    """A state that stopped halfway through its input, with rows waiting."""
    records = delay_labels(generate_events(200), 20)
    write_toml(
        directory / "config.toml", build_file_service_config("rows.jsonl", model={"n_models": 2})
    )
    (directory / "rows.jsonl").write_text(as_json_lines(records[:200]))
    subprocess.run([STREAMENS, "run", "config.toml"], cwd=directory, check=True)
    (directory / "rows.jsonl").write_text(as_json_lines(records))
    subprocess.run(
        [STREAMENS, "record", "config.toml", "recording.jsonl"], cwd=directory, check=True
    )


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}.zip")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        zipfile.ZipFile(target, "x", zipfile.ZIP_LZMA) as archive,
    ):
        directory = Path(temporary_directory)
        write_models(directory)
        write_service(directory)
        archive.write(find_bundled_scenarios()["new-classes"], "scenario.toml")
        for path in sorted(directory.rglob("*.*")):
            archive.write(path, path.relative_to(directory))
