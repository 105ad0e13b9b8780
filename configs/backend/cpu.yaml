# @package env
# Threaded MuJoCo, with the policy on the CPU too.
backend: cpu
