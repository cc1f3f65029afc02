"""A learner whose first stage adds features for its second."""
