"""Modifies the physical parameters of a MuJoCo task."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np

from omegabuffer.agents.envs.faults import Fault

_PHYSICAL_PARAMETERS = ("payload", "friction", "gravity", "wind", "joint_ranges")


def has_contacts(model: Any) -> bool:
    return bool(model.npair or (model.geom_contype.any() and model.geom_conaffinity.any()))


def update_mass_constants(model: Any) -> None:
    """Recomputes the subtree masses and the constraint softness, which are derived from the masses."""
    import mujoco  # A lazy import: the point-mass tasks do not need it.

    mujoco.mj_setConst(model, mujoco.MjData(model))


def validate_physics(fault: Fault, env: gym.Env) -> None:
    """Raises ValueError if a physical parameter of `fault` does not apply to `env`."""
    names = [name for name in fault.to_dict() if name in _PHYSICAL_PARAMETERS]
    if not names:
        return
    task: Any = env.unwrapped
    if not (hasattr(getattr(task, "model", None), "body_mass") and hasattr(task, "data")):
        raise ValueError(f"a {names[0]} fault requires a MuJoCo task with a model and data, got {task}")
    if "friction" in names and not has_contacts(task.model):
        raise ValueError(f"{task} has no friction to scale")
    if "gravity" in names and not task.model.opt.gravity.any():
        raise ValueError(f"{task} has no gravity to scale")
    list(_compute_arrays(fault, task))  # Validates the bodies and joints.


class PhysicsPatch:
    """Applies the physical parameters of `fault` to the MuJoCo environment `task`, until `revert`.

    Args:
        fault: The fault.
        task: The unwrapped environment.
        updates_constants: Whether to recompute the constants that are derived from the masses.
    """

    def __init__(self, fault: Fault, task: Any, *, updates_constants: bool) -> None:
        # Arrays are stored by owner and path, because a view would not survive a deep copy.
        self._changes = []
        for owner, path, values in _compute_arrays(fault, task):
            array = _get_array(owner, path)
            self._changes.append((owner, path, array.copy(), values))
            array[:] = values
        if updates_constants:
            update_mass_constants(task.model)

    def revert(self) -> None:
        """Restores each array, unless other code, such as `DriftWrapper`, has since overwritten it."""
        for owner, path, original, values in self._changes:
            if np.array_equal(array := _get_array(owner, path), values):
                array[:] = original


def _get_array(owner: Any, path: str) -> np.ndarray:
    return reduce(getattr, path.split("."), owner)


def _compute_arrays(fault: Fault, task: Any) -> Iterator[tuple[Any, str, np.ndarray]]:
    """Yields the owner, the attribute path and the new values of each array that `fault` changes."""
    if fault.payload:
        masses = task.model.body_mass.copy()
        for body, mass in fault.payload.items():
            masses[_find_index("payload", body, task.model.body, range(1, task.model.nbody))] += mass
        yield task.model, "body_mass", masses
    if fault.friction != 1:
        yield task.model, "geom_friction", fault.friction * task.model.geom_friction
        yield task.model, "pair_friction", fault.friction * task.model.pair_friction
    if fault.gravity != 1:
        yield task.model, "opt.gravity", fault.gravity * task.model.opt.gravity
    if fault.wind:
        forces = task.data.xfrc_applied.copy()
        forces[1:, 0] += fault.wind
        yield task.data, "xfrc_applied", forces
    if fault.joint_ranges:
        ranges, limited_joints = task.model.jnt_range.copy(), np.flatnonzero(task.model.jnt_limited).tolist()
        for joint, factor in fault.joint_ranges.items():
            ranges[_find_index("joint_ranges", joint, task.model.joint, limited_joints)] *= factor
        yield task.model, "jnt_range", ranges


def _find_index(parameter: str, key: int | str, get_element: Any, indices: Any) -> int:
    """Returns the one of `indices` that equals `key`, or whose element has the name `key`."""
    names = {index: get_element(index).name for index in indices}
    for index, name in names.items():
        if key in (index, name):
            return index
    raise ValueError(f"{parameter} has the key {key!r}; the valid indices and names are {names}")
