"""The classifiers. Each is a `Model`: its parameters, and a learner that runs blocks of rows."""
