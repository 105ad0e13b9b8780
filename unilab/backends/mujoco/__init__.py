"""The `mujoco` and `cpu` backends, on MuJoCo's C engine."""
