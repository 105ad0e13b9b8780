"""One camera's images for all envs, from MuJoCo Warp's ray tracer. It needs no OpenGL."""

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp


class WarpCamera:
    """Build it on the data's device. `rgb` and `depth` are as `Backend.camera` describes them."""

    def __init__(self, model: mujoco.MjModel, num_envs: int, camera: int, width: int, height: int) -> None:
        self._context = mjw.create_render_context(
            model,
            nworld=num_envs,
            cam_res=(width, height),
            cam_active=[index == camera for index in range(model.ncam)],
            render_rgb=True,
            render_depth=True,
            render_skybox=bool((model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX).any()),
            use_precomputed_rays=False,  # they would ignore a randomised field of view
        )
        self._colours = wp.zeros((num_envs, height, width), dtype=wp.vec3)
        self.rgb: torch.Tensor = wp.to_torch(self._colours).permute(0, 3, 1, 2)
        self.depth: torch.Tensor = wp.to_torch(self._context.depth_data).view(num_envs, 1, height, width)

    def render(self, m: mjw.Model, d: mjw.Data) -> None:
        mjw.refit_bvh(m, d, self._context)
        mjw.render(m, d, self._context)
        mjw.get_rgb(self._context, 0, self._colours)
