# @package env
# mjwarp with a usable NVIDIA GPU, mujoco with another accelerator, else cpu.
backend: auto
