"""D'Claw (ROBEL, Ahn et al. 2019) over a valve, built from its dimensions.

Lengths are in millimetres and masses in grams until they are passed to MuJoCo.
"""

from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from omegabuffer.agents.envs.dclaw_valves import VALVES, Point, Rod

MILLI = 1e-3
MOUNT_HEIGHT = 335
# The published model's half turn. Using π would move the fingertips by 0.4 mm.
HALF_TURN = 3.14
# Where each finger's base is bolted under the mount: x, y and heading.
FINGER_MOUNTS = ((30, -52, 0.52), (30, 52, 2.6), (-60, 0, -1.57))
PLASTIC_FRICTION = 0.2
DARK, GREY, WHITE = (0.22, 0.22, 0.24, 1), (0.5, 0.55, 0.6, 1), (0.95, 0.95, 0.95, 1)
BLUE, GREEN = (0, 0.45, 0.7, 1), (0, 0.62, 0.45, 1)
# The published name, so that one task serves built and loaded models.
VALVE_JOINT = "valve_OBJRx"
GEOM = mujoco.mjtGeom


class Block(NamedTuple):
    """A box-shaped part of a finger."""

    centre: Point
    half_size: Point
    mass: float


def _build_bracket(*, transposed: bool = False) -> list[Block]:
    """The U-shaped bracket by which a link hangs from the servo before it."""
    blocks = [Block((0, 0, 26), (21.4, 12.5, 3), 3)]
    blocks += [Block((side, 0, 13), (1.2, 11, 16), 2) for side in (20, -20)]
    if transposed:
        return [Block((y, x, z), (b, a, c), mass) for (x, y, z), (a, b, c), mass in blocks]
    return blocks


BASE_SERVO = Block((12, 0, 14), (24, 17.5, 15), 93)
SERVO = Block((0, 0, 56), (17.5, 15, 24), 93)
SERVO_SEAT = Block((0, 0, 33), (19, 14, 6), 5)
TIP_SEAT = Block((0, 0, 30), (24.5, 14, 3), 7)
TIP = Rod((0, 0, 33), (0, 0, 73), 11)
TIP_MASS = 18


class Link(NamedTuple):
    """A moving part of a finger, with the joint and servo that drive it."""

    offset: float
    heading: float
    axis: Point
    joint_range: tuple[float, float]
    servo_range: float
    blocks: list[Block]


LINKS = (
    Link(
        14.25,
        HALF_TURN,
        (0, 1, 0),
        (-0.45, 1.35),
        0.48,
        [*_build_bracket(transposed=True), SERVO_SEAT, SERVO],
    ),
    Link(67.5, 0, (1, 0, 0), (-2, 2), 1.57, [*_build_bracket(), SERVO_SEAT, SERVO]),
    Link(68, 0, (1, 0, 0), (-2, 2), 1.57, _build_bracket()),
)


def build_model(valve: int, *, scenery: bool = False) -> mujoco.MjModel:
    """Compiles the hand with one of the ten valves.

    Args:
        valve: Its index, 0 to 9.
        scenery: Whether to add the floor, lights and marks, which only rendering needs.
    """
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.compiler.fusestatic = True
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    # A lower tolerance is slower, and does not reduce the deviation from the published model.
    spec.option.tolerance, spec.option.ls_tolerance = 0.01, 0.3
    spec.option.disableflags = mujoco.mjtDisableBit.mjDSBL_ISLAND
    spec.default.joint.damping[0] = 0.1
    spec.default.joint.armature = 0.001
    spec.default.geom.condim = 4
    spec.default.geom.margin = 0.25 * MILLI
    mount = spec.worldbody.add_body(pos=(0, 0, MOUNT_HEIGHT * MILLI), euler=(HALF_TURN, 0, 0))
    for finger, (x, y, heading) in enumerate(FINGER_MOUNTS):
        _add_finger(
            spec, mount.add_body(pos=_convert_to_metres((x, y, 3)), euler=(0, 0, heading)), f"finger{finger}"
        )
    _add_valve(spec, valve)
    if scenery:
        _add_scenery(spec, valve)
    return spec.compile()


def load_model(model_directory: Path, valve: int) -> mujoco.MjModel:
    """Compiles a user's MJCF file of the hand with this valve: `valve0.xml` for valve 0, and so on."""
    path = model_directory / f"valve{valve}.xml"
    if not path.is_file():
        raise FileNotFoundError(f"model_dir must contain valve0.xml to valve9.xml, but there is no {path}")
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        hinge = spec.joint(VALVE_JOINT)
        if hinge is None or len(spec.actuators) != 9:
            raise ValueError(f"it requires nine actuators and a joint named {VALVE_JOINT}")
        # MuJoCo 4 adds two geoms' margins, which jams the published valves 5 to 9 against their motor.
        pair = {"bodyname1": hinge.parent.parent.name, "bodyname2": hinge.parent.name}
        if not any(
            {exclusion.bodyname1, exclusion.bodyname2} == set(pair.values()) for exclusion in spec.excludes
        ):
            spec.add_exclude(**pair)
        return spec.compile()
    except ValueError as error:
        raise ValueError(f"{path} is not a usable D'Claw model: {error}") from error


def _convert_to_metres(millimetres: Any) -> Any:
    return np.multiply(millimetres, MILLI)


def _add_block(body: mujoco.MjsBody, block: Block) -> mujoco.MjsGeom:
    return body.add_geom(
        type=GEOM.mjGEOM_BOX,
        pos=_convert_to_metres(block.centre),
        size=_convert_to_metres(block.half_size),
        mass=block.mass * MILLI,
        rgba=DARK,
    )


def _add_rod(body: mujoco.MjsBody, rod: Rod) -> mujoco.MjsGeom:
    return body.add_geom(
        type=GEOM.mjGEOM_CAPSULE,
        fromto=_convert_to_metres([*rod.start, *rod.end]),
        size=_convert_to_metres((rod.radius, 0, 0)),
    )


def _make_plastic(geom: mujoco.MjsGeom) -> None:
    geom.friction[0] = PLASTIC_FRICTION
    geom.rgba = WHITE


def _add_finger(spec: mujoco.MjSpec, body: mujoco.MjsBody, name: str) -> None:
    _add_block(body, BASE_SERVO)
    for index, link in enumerate(LINKS):
        body = body.add_body(
            name=f"{name}_link{index}",
            pos=_convert_to_metres((0, 0, link.offset)),
            euler=(0, 0, link.heading),
        )
        joint = body.add_joint(name=f"{name}_joint{index}", axis=link.axis, range=link.joint_range)
        servo = spec.add_actuator(
            target=joint.name,
            trntype=mujoco.mjtTrn.mjTRN_JOINT,
            ctrlrange=(-link.servo_range, link.servo_range),
        )
        servo.set_to_position(kp=10)
        for block in link.blocks:
            _add_block(body, block)
    _make_plastic(_add_block(body, TIP_SEAT))
    tip = _add_rod(body, TIP)
    tip.name, tip.mass = f"{name}_tip", TIP_MASS * MILLI
    _make_plastic(tip)


def _add_valve(spec: mujoco.MjSpec, index: int) -> None:
    valve = VALVES[index]
    # It has one rotational degree of freedom, so its mass and other moments of inertia have no effect.
    body = spec.worldbody.add_body(
        name="valve", explicitinertial=True, mass=0.4, ipos=(0, 0, 0), inertia=[valve.inertia] * 3
    )
    body.add_joint(name=VALVE_JOINT, axis=(0, 0, 1), range=(-2 * HALF_TURN, 2 * HALF_TURN))
    for part in valve.parts:
        if isinstance(part, Rod):
            _make_plastic(_add_rod(body, part))
        else:
            mesh = spec.add_mesh(name="valve", uservert=_convert_to_metres(part).ravel())
            _make_plastic(body.add_geom(type=GEOM.mjGEOM_MESH, meshname=mesh.name))


def _add_scenery(spec: mujoco.MjSpec, valve: int) -> None:
    """Adds non-colliding geoms. The blue marker rotates with the valve, and the green one is its target."""

    def add_visual_geom(
        body: mujoco.MjsBody, shape: int, centre: Point, size: Point, rgba: tuple[float, ...]
    ) -> None:
        body.add_geom(
            type=shape,
            pos=_convert_to_metres(centre),
            size=_convert_to_metres(size),
            rgba=rgba,
            contype=0,
            conaffinity=0,
        )

    world, top = spec.worldbody, VALVES[valve].top
    spec.visual.headlight.ambient = (0.4, 0.4, 0.4)
    world.add_light(pos=(0, -0.6, 1), dir=(0, 0.6, -1), diffuse=(0.4, 0.4, 0.4), castshadow=False)
    add_visual_geom(world, GEOM.mjGEOM_PLANE, (0, 0, 0), (0, 0, 100), GREY)
    add_visual_geom(world, GEOM.mjGEOM_CYLINDER, (0, 0, MOUNT_HEIGHT), (90, 4, 0), WHITE)
    add_visual_geom(world, GEOM.mjGEOM_BOX, (12, 0, 25), (24, 15, 25), DARK)
    add_visual_geom(world, GEOM.mjGEOM_BOX, (-70, 0, 0), (50, 4, 1), GREEN)
    add_visual_geom(spec.body("valve"), GEOM.mjGEOM_CYLINDER, (0, 0, 80), (14, 30, 0), WHITE)
    add_visual_geom(spec.body("valve"), GEOM.mjGEOM_BOX, (15, 0, top), (15, 3, 1), BLUE)
