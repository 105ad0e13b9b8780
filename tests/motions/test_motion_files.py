"""Every way to save one motion gives the same frames, which are known in closed form."""

import re
import zipfile
from pathlib import Path

import mujoco
import numpy as np
import pytest

import unilab
from motion_support import (
    BREADTH_FIRST,
    CLIP,
    JOINTS,
    MODEL,
    csv_text,
    npz_arrays,
    qpos_at,
    real_clip,
    rows_of,
    stored_frames,
    tracking,
)
from unilab.motions.files import read_recording
from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton

ROBOT = Skeleton(MODEL, 1, MODEL.key_qpos[0])
ROWS = rows_of(CLIP)
REVERSED = np.c_[ROWS[:, :7], ROWS[:, :6:-1]]
TEXT = csv_text(ROWS)
BASE = "x,y,z,qx,qy,qz,qw"
NAMES = ",".join(JOINTS)
SHORT = ",".join(f"{x}_joint" for x in JOINTS[::-1]).replace("_left_", "_l_").replace("_right_", "_r_")
OTHER_UNITS = csv_text(ROWS * np.r_[[1000] * 3, [1] * 4, [180 / np.pi] * 12])


def read(path, fps=60, order=None):
    return Motion.read(Path(path), fps, order, ROBOT, 0.02)


def assert_is_the_clip(motion, heading=0.3):
    # Linear interpolation at 60 Hz is off by up to acceleration / 8 / 60^2.
    np.testing.assert_allclose(motion.frames, qpos_at(np.arange(101) * 0.02, heading), atol=7e-5)


def refusal(content, name="clip.csv", **options):
    if isinstance(content, dict):
        np.savez(name, **content)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(unilab.ConfigError) as error:
        read(name, **options)
    return str(error.value)


def changed(row, column, value):
    rows = ROWS.copy()
    rows[row, column] = value
    return csv_text(rows)


SAVED = {
    "clean": TEXT,
    "header": f"{BASE},{','.join(JOINTS)}\n{TEXT}",
    "numbered header": f"{','.join(map(str, range(19)))}\n{TEXT}",
    "comment": f"# recorded; retargeted\n{TEXT}",
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "blank rows": "\n" + TEXT.replace("\n", "\n\n", 5) + ",,,,\n \n",
    "semicolons": csv_text(ROWS, ";"),
    "decimal commas": "sep=;\n" + csv_text(ROWS, ";").replace(".", ","),
    "tabs": csv_text(ROWS, "\t"),
    "spaces": csv_text(ROWS, "  "),
    "trailing commas": csv_text(ROWS, ", ").replace("\n", ",\n"),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', TEXT),
    "w first, by the header": f"x,y,z,qw,qx,qy,qz,{','.join(JOINTS)}\n{csv_text(CLIP)}",
    "names with a suffix, and units": f"{BASE},{'_dof,'.join(JOINTS[::-1])}\n{'m,' * 18}m\n{csv_text(REVERSED)}",
    "as savetxt writes": f"# {BASE},{','.join(JOINTS[::-1])}\n# take 3\n{csv_text(REVERSED)}".replace(",", " "),
    "CamelCase names": f"{BASE},{','.join(x.title().replace('_', '') for x in JOINTS[::-1])}\n{csv_text(REVERSED)}",
    "sides by one letter": f"{BASE},{SHORT}\n{csv_text(REVERSED)}",
    "names in a comment": f"# joints: {' '.join(JOINTS[::-1])}\n{csv_text(REVERSED)}",
    "only the joints' names": f"{','.join(JOINTS[::-1])}\n{csv_text(REVERSED)}",
    "numbered joints": f"{BASE},{','.join(f'joint_{i}' for i in range(12))}\n{TEXT}",
    "quaternion first, and z before y": (
        f"rot_W,rot_X,rot_Y,rot_Z,pos_X,pos_Z,pos_Y,{NAMES}\n{csv_text(CLIP[:, [3, 4, 5, 6, 0, 2, 1, *range(7, 19)]])}"
    ),
    "base last": f"{NAMES},{BASE}\n{csv_text(np.roll(ROWS, -7, axis=1))}",
    "units in the header": f"x (mm),y (mm),z (mm),qx,qy,qz,qw,{' [deg],'.join(JOINTS)} [deg]\n{OTHER_UNITS}",
    "units in a row": f"{BASE},{NAMES}\nmm,mm,mm,,,,{',deg' * 12}\n{OTHER_UNITS}",
    "units in a comment": f"# units: millimetres, degrees\n{OTHER_UNITS}",
    "w first, by a comment": f"# quat_order=wxyz\n{csv_text(CLIP)}",
    "with pandas' index": f",{BASE},{NAMES}\n{csv_text(np.c_[:121, ROWS])}",
    "joints by the header": f"{BASE},{','.join(JOINTS[::-1])}\n{csv_text(REVERSED)}",
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_csv_as_people_save_it(kind):
    Path("Tänze é.CSV").write_bytes(SAVED[kind].encode())
    assert_is_the_clip(read("Tänze é.CSV"))


def test_signs_are_mended_and_a_floating_clip_is_set_down():
    qpos = CLIP.copy()
    qpos[10:50, 3:7] *= -1
    qpos[:, 2] += 0.04
    np.save("clip.npy", qpos)
    assert_is_the_clip(motion := read("clip.npy"))
    said = "; ".join(motion.changes)
    assert all(x in said for x in ("flipped 2 times", "121 frames at 60 Hz", "101 at 50 Hz", "lowered by 4.0 cm"))


def test_a_jump_stays_in_the_air():
    qpos = CLIP.copy()
    qpos[40:110, 2] += 0.1
    np.save("clip.npy", qpos)
    assert read("clip.npy").frames[[0, 50], 2] == pytest.approx(qpos[[0, 60], 2], abs=1e-6)


def test_an_npz_has_its_own_frame_rate():
    np.savez("qpos.npz", qpos=qpos_at(np.arange(201) / 100), fps=100)
    np.savez("bodies.npz", **npz_arrays(CLIP))
    assert_is_the_clip(read("qpos.npz", None))
    assert_is_the_clip(motion := read("bodies.npz", None))
    assert "Isaac" not in str(motion.changes)
    assert "states 60 frames a second, but task.motion_fps=30" in refusal(npz_arrays(CLIP), "clip.npz", fps=30)


def test_isaacs_order_is_put_right_and_another_is_refused():
    arrays = npz_arrays(CLIP)
    bodies = {key: arrays[key][:, [0, *np.add(BREADTH_FIRST, 1)]] for key in ("body_pos_w", "body_quat_w")}
    np.savez("isaac.npz", **arrays | bodies | {"joint_pos": CLIP[:, 7:][:, BREADTH_FIRST]})
    assert_is_the_clip(motion := read("isaac.npz"))
    assert "Isaac Lab's breadth-first order" in motion.changes[0]
    assert "m from body_pos_w" in refusal(arrays | {"joint_pos": CLIP[:, :6:-1]}, "clip.npz")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (csv_text(ROWS[:, :-1]), "row 1 has 18 columns, and this robot needs 19"),
        (f"{BASE}\n\n{TEXT[:-40]}", "row 123 has 16 columns, and row 3 has 19"),
        (changed(6, 8, np.nan), "row 7: column 9, for front_left_pitch, has NaN"),
        (changed(6, 0, 1e300), "row 7: column 1, .* and the limit is 10,000"),
        (changed(0, 0, np.inf), "row 1: column 1, for the base's position, has inf"),
        (changed(3, 0, 777).replace("777.00000000", "#DIV/0!"), "row 4: column 1 has '#DIV/0!'"),
        (changed(0, 0, 777).replace("777.00000000", "#N/A"), "row 1: column 1 has '#N/A'"),
        (changed(3, 2, 777).replace("777.00000000", "n/a"), "row 4: column 3 has 'n/a', which is not a number"),
        (csv_text(np.c_[ROWS[:, :7], np.degrees(ROWS[:, 7:])]), "row 1: front_left_pitch is at 45.84.*degrees"),
        (csv_text(CLIP), r"row \d+: .* x, y, z, w, the robot is upside down.*motion_quat_order=wxyz"),
        (csv_text(qpos_at(np.arange(9) / 60, np.pi / 2)), r"row \d+: .* tilted by \d+ degrees"),
        (changed(20, 6, 0), "row 21: the quaternion .* has a length of"),
        (csv_text(ROWS * np.r_[[100] * 3, [1] * 16]), "Use metres"),
        (f"{BASE},{','.join(JOINTS[:0:-1])},knie\n{TEXT}", "'knie' for column 19.*names no front_left_roll"),
        (csv_text(ROWS[:1]), "too few frames of numbers: 1"),
        ("", "too few frames of numbers: 0"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda x: x[:30] if len(x) < 200 else "",
)
def test_a_faulty_csv_is_refused_with_the_row_and_the_cause(content, expected):
    assert re.search(expected, refusal(content))


def test_the_quaternions_order_can_be_given():
    Path("clip.csv").write_text(csv_text(CLIP))
    assert_is_the_clip(read("clip.csv", order="wxyz"))


def test_joint_names_beside_qpos_give_its_order():
    np.savez("clip.npz", qpos=np.c_[CLIP[:, :7], CLIP[:, :6:-1]], joint_names=JOINTS[::-1])
    assert_is_the_clip(read("clip.npz"))


@pytest.mark.parametrize(
    "text",
    [
        f"# fps: 60\n{TEXT}",
        f"# units: m fps: 60\n{csv_text(ROWS, ' ')}",
        f"# fps 60\n{TEXT}",
        f"Frame rate,60\n{TEXT}",
        f"# take 3, dt = 0.01666667 s\n{TEXT}",
        f"Walking at 60 fps\n{TEXT}",
        f"time,{BASE},{NAMES}\n{csv_text(np.c_[(5 + np.arange(121) / 60).round(3), ROWS])}",
        f"{BASE},{NAMES},t (ms)\n{csv_text(np.c_[ROWS, np.arange(121) / 0.06])}",
    ],
    ids=lambda x: x[:12],
)
def test_a_csv_may_state_its_frame_rate(text):
    assert "states 60 frames a second, but task.motion_fps=30" in refusal(text, fps=30)
    assert_is_the_clip(read("clip.csv", None))


@pytest.mark.parametrize("comment", ["# source fps: 120", "# cutoff frequency = 6 Hz", "# downsampled from 120 fps"])
def test_another_rate_in_a_comment_is_not_the_files(comment):
    assert "does not state its frame rate" in refusal(f"{comment}\n{TEXT}", fps=None)


def test_a_ball_joint_is_moved_whole_by_its_name():
    leg = (
        '<body><joint name="hip" type="ball"/><geom size="1"/><body><joint name="knee"/><geom size="1"/></body></body>'
    )
    xml = f'<mujoco><worldbody><body><freejoint/><geom size="1"/>{leg}</body></worldbody></mujoco>'
    model = mujoco.MjModel.from_xml_string(xml)
    base, hip, knee = [0, 0, 1, 1, 0, 0, 0], [0.8, 0, 0.6, 0], [0.3]
    np.savez("clip.npz", qpos=[base + knee + hip] * 2, joint_names=["knee", "hip"])
    header = "x,y,z,qw,qx,qy,qz,knee,hip_x,hip_y,hip_z,hip_w"
    Path("clip.csv").write_text(f"{header}\n{csv_text([base + knee + hip[1:] + hip[:1]] * 2)}")
    for name in ("clip.npz", "clip.csv"):
        recording = read_recording(Path(name), 60, None, Skeleton(model, 1, model.qpos0))
        assert recording.frames[0].tolist() == base + hip + knee


def test_a_dropped_frame_is_refused():
    rows = np.delete(np.c_[np.arange(121) / 60, ROWS], 61, axis=0)
    assert "after frame 60, it goes from 1 to 1.03" in refusal(f"time,{BASE},{NAMES}\n{csv_text(rows)}")


ARRAYS = npz_arrays(CLIP)
BODIES = [MODEL.body(index).name for index in range(MODEL.nbody)]
XYZW = ARRAYS | {"body_quat_w": np.roll(ARRAYS["body_quat_w"], -1, axis=2)}
WITH_WORLD = ARRAYS | {
    "body_pos_w": np.insert(ARRAYS["body_pos_w"], 0, 0, axis=1),
    "body_quat_w": np.insert(ARRAYS["body_quat_w"], 0, [1, 0, 0, 0], axis=1),
}
ARCHIVES = {
    "Isaac Lab 3": XYZW,
    "holosoma": WITH_WORLD | {"joint_pos": CLIP, "joint_names": JOINTS, "body_names": BODIES},
    "an unnamed world": WITH_WORLD,
    "joints by name": ARRAYS | {"joint_pos": CLIP[:, :6:-1], "joint_names": np.array(JOINTS[::-1], bytes)},
    "the base last": ARRAYS
    | {key: ARRAYS[key][:, ::-1] for key in ("body_pos_w", "body_quat_w")}
    | {"body_names": BODIES[:0:-1]},
    "pickled names": ARRAYS | {"joint_names": np.array(JOINTS, object)},
    "bodies in cm": ARRAYS | {"body_pos_w": 100 * ARRAYS["body_pos_w"], "length_unit": "cm"},
    "the free joint's name too": {"qpos": CLIP, "frequency": 60.0, "joint_names": ["root", *JOINTS]},
    "names under another key": {"qpos": np.c_[CLIP[:, :7], CLIP[:, :6:-1]], "joint_order": JOINTS[::-1], "fps": 60},
    "a stated order, and dt": {"qpos": ROWS, "quat_order": "xyzw", "dt": np.float32(1 / 60)},
    "times": {"qpos": CLIP, "time": np.arange(121) / 60},
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_what_an_npz_states_is_followed(kind):
    np.savez("clip.npz", **ARCHIVES[kind])
    assert_is_the_clip(read("clip.npz", None))


@pytest.mark.parametrize(
    ("arrays", "order", "expected"),
    [
        (XYZW, "wxyz", "show that its quaternions are xyzw, but task.motion_quat_order=wxyz"),
        (ARRAYS | {"quat_order": "xyzw"}, None, "show that its quaternions are wxyz, but it states xyzw"),
        ({"qpos": ROWS, "quat_order": "xyzw"}, "wxyz", "states that its quaternion is xyzw, but"),
        (ARRAYS | {"joint_names": JOINTS[::-1]}, None, "m from body_pos_w, with the joints taken by their names"),
        (ARRAYS | {"body_names": [BODIES[1], *BODIES[:1:-1]]}, None, "m from body_pos_w"),
        (ARRAYS | {"body_names": BODIES[:5]}, None, "names 5 bodies, and body_pos_w has 13"),
        (ARRAYS | {"joint_pos": CLIP[:, 8:]}, None, "joint_pos in clip.npz has 11 columns, and this robot needs 12"),
        (ARRAYS | {"joint_pos": CLIP[:, 7:] * np.r_[1, np.nan, [1] * 10]}, None, "column 2 of joint_pos, for front"),
        ({"qpos": CLIP, "joint_names": list("abcdefghijkl")}, None, "'a' for column 8 of qpos, which is no joint"),
        ({"qpos": CLIP, "joint_names": [JOINTS[1], *JOINTS[1:]]}, None, "names a joint for the second time"),
        ({"qpos": CLIP, "joint_names": JOINTS[:9]}, None, "names 9 joints, and this robot has 12"),
        ({"qpos": CLIP, "joint_names": np.array(JOINTS, object)}, None, "Cannot read joint_names"),
        ({"qpos": CLIP, "fps": 60, "dt": 0.02}, None, "states both 60 and 50 frames a second"),
        ({"qpos": CLIP, "up_axis": "Y"}, None, "states that y is up"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_an_npz_that_contradicts_itself_the_robot_or_the_settings_is_refused(arrays, order, expected):
    assert expected in refusal(arrays, "clip.npz", order=order)


def test_a_given_order_that_the_bodies_confirm_is_accepted():
    np.savez("clip.npz", **XYZW)
    assert_is_the_clip(read("clip.npz", order="xyzw"))


def test_a_frame_rate_is_never_guessed():
    assert "does not state its frame rate" in refusal(TEXT, fps=None)
    assert "task.motion_fps" in refusal({"qpos": CLIP}, "clip.npz", fps=None)


def test_other_files_are_refused_and_no_pickle_is_loaded():
    assert "Cannot read" in refusal({"qpos": np.array([print], object)}, "clip.npz")
    assert "Cannot read" in refusal(TEXT, "clip.npz") and "Cannot read" in refusal(TEXT, "clip.npy")
    assert "has the arrays ['angles']" in refusal({"angles": CLIP}, "clip.npz")
    assert "They must be" in refusal(npz_arrays(CLIP) | {"body_pos_w": CLIP}, "clip.npz")
    assert "is not a .csv" in refusal(TEXT, "clip.pkl")


def test_a_motion_past_the_limits_is_refused_before_it_is_loaded():
    assert "limit of 600 s" in refusal(TEXT, fps=0.1)
    with zipfile.ZipFile("big.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("qpos.npy", bytes(257 * 10**6))  # which is no array, and so cannot have been read
    with pytest.raises(unilab.ConfigError, match="257 MB, over the limit of 256"):
        read("big.npz")


def test_a_real_clip_is_the_same_as_csv_as_npz_and_in_isaacs_order():
    env = tracking({"motion": real_clip("B_HandsUp.csv"), "motion_fps": 60}, 1, "g1_tracking")
    model = env.sim.model
    robot, arrays = Skeleton(model, 1, model.key_qpos[0]), dict(np.load(real_clip("B_HandsUp.npz")))
    isaac = [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10, 16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28]
    np.savez("isaac.npz", **arrays | {"joint_pos": arrays["joint_pos"][:, isaac]})
    for path in (real_clip("B_HandsUp.npz"), "isaac.npz"):
        frames = Motion.read(Path(path), None, None, robot, 0.02).frames
        np.testing.assert_allclose(frames, stored_frames(model)[: len(frames)], atol=1e-4)
    limbs = ("hip_roll", "knee", "ankle_roll", "shoulder_roll", "elbow", "wrist_yaw")
    expected = {"pelvis", "torso_link", *(f"{side}_{part}_link" for side in ("left", "right") for part in limbs)}
    assert set(env.task.bodies) == expected
