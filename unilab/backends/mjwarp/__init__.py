"""The `mjwarp` backend, on MuJoCo Warp."""
