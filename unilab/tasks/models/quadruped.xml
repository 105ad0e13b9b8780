<mujoco model="quadruped">
  <compiler angle="radian"/>

  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.01"/>
    <geom type="capsule" rgba="0.25 0.27 0.3 1"/>
    <motor ctrlrange="-25 25"/>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="pitch"><joint range="-0.8 2.4"/></default>
    <default class="knee"><joint range="-2.6 -0.5"/></default>
    <default class="hip"><geom size="0.035" mass="0.5"/></default>
    <default class="thigh"><geom fromto="0 0 0 0 0 -0.2" size="0.02" mass="0.7" rgba="0.2 0.45 0.8 1"/></default>
    <default class="shank"><geom fromto="0 0 0 0 0 -0.18" size="0.012" mass="0.15"/></default>
    <default class="foot"><geom type="sphere" pos="0 0 -0.2" size="0.022" mass="0.05" rgba="0.95 0.6 0.2 1"/></default>
  </default>

  <worldbody>
    <light pos="0 0 3" dir="0.3 0.3 -1" directional="true"/>
    <body name="trunk" pos="0 0 0.45">
      <freejoint name="root"/>
      <geom type="box" size="0.17 0.07 0.045" mass="5" rgba="0.2 0.45 0.8 1"/>
      <geom type="box" pos="0.22 0 0.02" size="0.05 0.04 0.03" mass="0.3" rgba="0.95 0.6 0.2 1"/>
      <body name="front_left_hip" pos="0.19 0.06 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 0.06 0"/>
        <body name="front_left_thigh" pos="0 0.07 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shank" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.19 -0.06 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 -0.06 0"/>
        <body name="front_right_thigh" pos="0 -0.07 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shank" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.19 0.06 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 0.06 0"/>
        <body name="rear_left_thigh" pos="0 0.07 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shank" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.19 -0.06 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip" fromto="0 0 0 0 -0.06 0"/>
        <body name="rear_right_thigh" pos="0 -0.07 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shank" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <motor name="front_left_roll" joint="front_left_roll"/>
    <motor name="front_left_pitch" joint="front_left_pitch"/>
    <motor name="front_left_knee" joint="front_left_knee"/>
    <motor name="front_right_roll" joint="front_right_roll"/>
    <motor name="front_right_pitch" joint="front_right_pitch"/>
    <motor name="front_right_knee" joint="front_right_knee"/>
    <motor name="rear_left_roll" joint="rear_left_roll"/>
    <motor name="rear_left_pitch" joint="rear_left_pitch"/>
    <motor name="rear_left_knee" joint="rear_left_knee"/>
    <motor name="rear_right_roll" joint="rear_right_roll"/>
    <motor name="rear_right_pitch" joint="rear_right_pitch"/>
    <motor name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>

  <keyframe>
    <key name="home" qpos="0 0 0.3 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
