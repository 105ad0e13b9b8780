"""Gymnasium's MuJoCo v5 tasks, batched. docs/standard-tasks.md says where they differ from the originals."""
