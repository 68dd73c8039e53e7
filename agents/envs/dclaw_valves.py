"""The ten valves of Yang et al. (2021), as convex collision shapes.

Lengths are in millimetres, with heights above the floor. The published valves are not all centred on
their axis, and neither are these. Geometry below a valve is unreachable by the fingers, and is omitted.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Point = tuple[float, float, float]


@dataclass(frozen=True)
class Rod:
    """A capsule between the centres of its two round ends."""

    start: Point
    end: Point
    radius: float


@dataclass(frozen=True)
class Valve:
    """A valve's shape and moment of inertia.

    Attributes:
        parts: Capsules, and sets of points that define a convex hull.
        inertia: About the axis, in kg·m².
    """

    parts: tuple[Rod | NDArray[np.float64], ...]
    inertia: float

    @property
    def top(self) -> float:
        """The height of its upper face."""
        part = self.parts[0]
        return part.start[2] + part.radius if isinstance(part, Rod) else float(part[:, 2].max())


def _extrude_outline(outline: NDArray[np.complex128], *heights: float) -> NDArray[np.float64]:
    return np.array([(point.real, point.imag, height) for height in heights for point in outline])


def _build_circle(point_count: int, start_degrees: float = 0) -> NDArray[np.complex128]:
    return np.exp(1j * (math.radians(start_degrees) + math.tau * np.arange(point_count) / point_count))


def _build_prism(
    sides: int,
    radius: float,
    centre: complex,
    *,
    corner_degrees: float = 90,
    rounding: float = 3,
    heights: tuple[float, float] = (96, 135.1),
) -> NDArray[np.float64]:
    """A regular prism with rounded edges, whose corners are `radius` from its centre."""
    corners = _build_circle(sides, corner_degrees)[:, None]
    arcs = corners * np.exp(1j * math.pi / sides * np.array([-1, 0, 1]))
    core = centre + (radius - rounding) * corners
    bottom, top = heights
    walls = _extrude_outline((core + rounding * arcs).ravel(), bottom, top - rounding / 2)
    return np.vstack([walls, _extrude_outline((core + rounding / 2 * arcs).ravel(), top)])


def _build_disc_with_handle() -> NDArray[np.float64]:
    disc = _extrude_outline(-1.65 + 44.65j + 45.33 * _build_circle(48), 86, 125.1)
    latitudes = np.radians(np.linspace(-75, 75, 11))
    knob = [
        _extrude_outline(
            -1.65 - 72j + 19.4 * math.cos(latitude) * _build_circle(24), 106 + 19.4 * math.sin(latitude)
        )
        for latitude in latitudes
    ]
    return np.vstack([disc, *knob])


def _build_prongs(spokes: NDArray[np.complex128], start: float, end: float) -> tuple[Rod, ...]:
    """Horizontal rods that run from `start` to `end` along each direction in `spokes`."""
    return tuple(
        Rod((start * s.real, start * s.imag, 102.1), (end * s.real, end * s.imag, 102.1), 21) for s in spokes
    )


VALVES = (
    Valve(
        (_build_prism(4, 63.4, -0.32 - 0.16j, corner_degrees=45, rounding=1.3, heights=(105, 125.1)),), 391e-6
    ),
    Valve((_build_disc_with_handle(),), 1729e-6),
    Valve((Rod((-3.44, -69.8, 106), (-3.44, 72.4, 106), 19.5),), 859e-6),
    Valve(_build_prongs(_build_circle(3), 3.6, 73.6), 1000e-6),
    Valve(_build_prongs(np.array([1, 1j]), -74, 74), 1337e-6),
    Valve((_build_prism(6, 53.2, 3.65 + 3.18j),), 138e-6),  # A six-point star, which collides as its hull.
    Valve((_build_prism(3, 67.25, 1.45 + 1.9j),), 306e-6),
    Valve((_build_prism(5, 62.95, 0.03 + 2.96j, corner_degrees=-90),), 592e-6),
    Valve((_build_prism(6, 60.05, -0.32 + 0.06j),), 570e-6),
    Valve((_build_prism(5, 57.9, 0.87 + 2.31j),), 172e-6),  # A five-point star, likewise.
)
