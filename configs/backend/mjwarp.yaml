# @package env
# MuJoCo Warp on an NVIDIA GPU. env.device=cpu runs the same code, slowly.
backend: mjwarp
