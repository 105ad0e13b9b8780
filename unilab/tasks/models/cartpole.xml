<mujoco model="cartpole">
  <option timestep="0.01" integrator="implicitfast"/>

  <default>
    <geom contype="0" conaffinity="0"/>
  </default>

  <worldbody>
    <light pos="0 -2 3" dir="0 0.6 -0.8"/>
    <camera name="side" pos="0 -4.5 0.2" xyaxes="1 0 0 0 0 1"/>
    <geom name="rail" type="capsule" fromto="-2.15 0 0 2.15 0 0" size="0.015" rgba="0.6 0.6 0.6 1"/>
    <body name="cart">
      <joint name="slider" type="slide" axis="1 0 0" range="-2 2" damping="0.1"/>
      <geom name="cart" type="box" size="0.15 0.08 0.05" mass="1" rgba="0.2 0.45 0.8 1"/>
      <body name="pole" pos="0 -0.11 0">
        <joint name="hinge" axis="0 1 0" damping="0.002"/>
        <geom name="pole" type="capsule" fromto="0 0 0 0 0 0.8" size="0.02" mass="0.15" rgba="0.95 0.6 0.2 1"/>
      </body>
    </body>
  </worldbody>

  <actuator>
    <motor name="push" joint="slider" gear="15" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
