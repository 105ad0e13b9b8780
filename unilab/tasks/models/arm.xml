<!-- A four-joint arm that reaches about 0.6 m. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <default>
    <joint armature="0.02" damping="0.2" axis="0 1 0"/>
    <geom type="capsule" size="0.025" rgba="0.85 0.55 0.2 1"/>
    <motor ctrlrange="-30 30"/>
  </default>
  <worldbody>
    <body name="base">
      <geom type="cylinder" size="0.06 0.03" pos="0 0 0.03" rgba="0.3 0.3 0.35 1"/>
      <body name="turret" pos="0 0 0.1">
        <joint name="pan" axis="0 0 1" range="-3 3"/>
        <geom type="sphere" size="0.035"/>
        <body name="upper_arm" pos="0 0 0.02">
          <joint name="shoulder" range="-1.5 1.5"/>
          <geom fromto="0 0 0 0 0 0.25"/>
          <body name="forearm" pos="0 0 0.25">
            <joint name="elbow" range="-2.4 2.4"/>
            <geom fromto="0 0 0 0 0 0.22" size="0.02"/>
            <body name="hand" pos="0 0 0.22">
              <joint name="wrist" range="-1.8 1.8"/>
              <geom fromto="0 0 0 0 0 0.1" size="0.015"/>
              <site name="tip" pos="0 0 0.115" size="0.008"/>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="pan" joint="pan"/>
    <motor name="shoulder" joint="shoulder"/>
    <motor name="elbow" joint="elbow"/>
    <motor name="wrist" joint="wrist"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0.2 1.2 0.6"/>
  </keyframe>
</mujoco>
