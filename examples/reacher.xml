<mujoco model="reacher">
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 0 1" damping="0.5" armature="0.05"/>
    <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
    <motor gear="2" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <body name="upper_arm">
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0.25 0 0"/>
      <body name="forearm" pos="0.25 0 0">
        <joint name="elbow"/>
        <geom fromto="0 0 0 0.25 0 0"/>
        <site name="hand" pos="0.25 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder"/>
    <motor joint="elbow"/>
  </actuator>
</mujoco>
