"""The learning algorithms, each behind the interface of a `Learner`."""
