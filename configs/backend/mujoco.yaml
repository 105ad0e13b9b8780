# @package env
# Threaded MuJoCo, with actions and outputs on any torch device: ROCm and Apple GPUs.
backend: mujoco
