"""Assigns episode ids in order of the episodes' starts, however their rows are batched."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from omegabuffer.core.history import Flags, Ints
from omegabuffer.torchrl.episode_boundaries import Boundaries
from omegabuffer.weights import Floats

PADDING = -1
Lock = AbstractContextManager[Any]

_MIN_OPEN_SEGMENTS = 256
# Large odd numbers, which spread a value over the high bits of a hash.
_HASH_FACTORS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class _OpenSegments(NamedTuple):
    """The last rows of the segments that later segments may continue, oldest first.

    Attributes:
        source: The trajectory id, or else the environment's index in the write.
        checksum: The checksum of the next observation.
        done: Whether the row is marked as its episode's last.
        serial: The number of earlier unfinished segments.
        episode: The segment's episode id.
    """

    source: Ints = np.zeros(0, np.int64)
    checksum: Floats = np.zeros(0)
    done: Flags = np.zeros(0, bool)
    serial: Ints = np.zeros(0, np.int64)
    episode: Ints = np.zeros(0, np.int64)


class EpisodeCounter:
    """Gives each episode one id.

    A write is split into segments, each part of one episode. A segment continues an unfinished episode of its
    trajectory or environment, or starts a new one. If each observation equals the previous row's next
    observation, that *chain* also separates flattened environments, and collectors that share ids.

    Attributes:
        shared: The episode count, `num_envs` and `has_user_ids`, in a tensor that processes can share.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.shared = torch.tensor([0, 1, 0], device="cpu")
        self._segments = _OpenSegments()
        self._is_chained = False
        self._serial = 0

    @property
    def num_envs(self) -> int:
        return self.shared.tolist()[1]

    @property
    def has_user_ids(self) -> bool:
        return bool(self.shared.tolist()[2])

    @property
    def has_assigned_all_ids(self) -> bool:
        """Whether there are episode ids, and none came with the user's rows."""
        return bool(self.shared.tolist()[0]) and not self.has_user_ids

    def assign_ids(self, rows: Boundaries, lock: Lock, *, is_parallel: bool) -> tuple[Ints, int]:
        """Numbers the rows of one write.

        Args:
            rows: Their markers.
            lock: Guards `shared` against other processes.
            is_parallel: Whether the storage's shape already shows that the environments run in parallel.

        Returns:
            Each row's id or `PADDING`, and the steps of each environment if they are parallel, else 0.
        """
        row_count = len(rows.done)
        steps = row_count // rows.num_envs
        self._is_chained = self._is_chained or _detect_chain(rows, self._segments.checksum[-1:])
        if (ids := self._assign_next_step(rows, lock)) is not None:
            return ids, int(row_count > 1)
        starts = np.flatnonzero(_find_segment_starts(rows, steps, self._is_chained))
        lengths = np.append(starts[1:], row_count) - starts
        valid_mask = rows.valid_mask[starts]
        starts, ends = starts[valid_mask], (starts + lengths)[valid_mask]

        old_count = len(self._segments.source)
        segments = self._append_segments(rows, starts // steps, starts, ends)
        links, is_superseded = self._link_segments(rows, segments, starts)
        is_resumed = links >= 0
        # Between two writes of one environment, each of the others has left one segment unfinished.
        num_envs = int((segments.serial[old_count:] - segments.serial[links])[is_resumed].max(initial=0))
        if rows.num_envs > 1:
            are_complete = len(starts) == rows.num_envs and segments.done[old_count:].all()
            is_parallel = is_parallel or rows.ids is not None or not are_complete or bool(is_resumed.any())
            is_parallel = is_parallel and bool(rows.valid_mask.all())
        elif len(starts) > 1 and (links < old_count).all():
            steps, is_parallel = _infer_flattened_layout(rows, starts, ends, is_resumed)
        else:
            is_parallel = False
        num_envs = max(num_envs, row_count // steps if is_parallel else 0)

        new = np.flatnonzero(~is_resumed)
        # Split trajectories all start at step 0, but their ids were allocated in order.
        is_split = rows.ids is not None and not valid_mask.all()
        order = (segments.source[old_count + new] if is_split else starts[new] % steps).argsort(kind="stable")
        segments.episode[old_count + new[order]] = self._allocate_ids(len(new), num_envs, lock)
        segments.episode[old_count:] = segments.episode[_find_roots(links, old_count)]

        # This write's segments all stay, so that `_assign_next_step` can align the next write with them.
        is_superseded[:old_count] |= segments.done[:old_count] & (rows.ids is None)
        kept = np.flatnonzero(~is_superseded)[-max(_MIN_OPEN_SEGMENTS, 2 * len(starts), 2 * self.num_envs) :]
        self._segments = _OpenSegments._make(values[kept] for values in segments)
        ids = np.full(len(valid_mask), PADDING)
        ids[valid_mask] = segments.episode[old_count:]
        return ids.repeat(lengths), steps if is_parallel else 0

    def record_user_ids(self, max_id: int) -> None:
        """Makes later ids start above `max_id`, the largest that the user's rows hold."""
        shared = self.shared.numpy()
        shared[0], shared[2] = max(shared[0], min(max_id, 2**62) + 1), True

    def reset(self) -> None:
        self.load_state_dict(EpisodeCounter().state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "shared": self.shared.tolist(),
            "tails": {name: values.tolist() for name, values in self._segments._asdict().items()},
            "chained": self._is_chained,
            "serial": self._serial,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shared.numpy()[:] = state["shared"]
        columns = _OpenSegments()._asdict().items()
        self._segments = _OpenSegments._make(
            np.array(state["tails"][name], old.dtype) for name, old in columns
        )
        self._is_chained, self._serial = state["chained"], state["serial"]

    def _assign_next_step(self, rows: Boundaries, lock: Lock) -> Ints | None:
        """The fast path for one more step of each environment, in the previous order. Otherwise None."""
        row_count = len(rows.done)
        has_distinct_envs = rows.num_envs == row_count or rows.ids is not None or self._is_chained
        if row_count != self.num_envs or row_count > len(self._segments.source) or not has_distinct_envs:
            return None
        last = _OpenSegments._make(values[-row_count:] for values in self._segments)
        sources = np.arange(row_count) // (row_count // rows.num_envs) if rows.ids is None else rows.ids
        continues = (sources == last.source) & ~rows.is_first
        if self._is_chained:
            continues &= rows.checksum == last.checksum
        if rows.ids is None:
            continues &= ~last.done
        is_mostly_new = 2 * np.count_nonzero(continues) <= row_count
        if is_mostly_new or np.count_nonzero((continues == last.done) | ~rows.valid_mask):
            return None
        if new_count := np.count_nonzero(last.done):
            last.episode[last.done] = self._allocate_ids(int(new_count), row_count, lock)
        last.source[:], last.checksum[:], last.done[:] = sources, rows.next_checksum, rows.done
        return last.episode.copy()

    def _allocate_ids(self, episode_count: int, num_envs: int, lock: Lock) -> Ints:
        """Returns `episode_count` new ids, and records `num_envs` unless it is 0."""
        with lock:
            shared = self.shared.numpy()
            first_id = int(shared[0])
            shared[:2] = first_id + episode_count, num_envs or shared[1]
        return first_id + np.arange(episode_count)

    def _append_segments(self, rows: Boundaries, envs: Ints, starts: Ints, ends: Ints) -> _OpenSegments:
        """Returns the open segments followed by those of a write, whose episode ids are not yet set."""
        done = rows.done[ends - 1]
        serials = self._serial + np.cumsum(~done) - ~done
        self._serial += len(done) - int(done.sum())
        sources = envs if rows.ids is None else rows.ids[starts]
        new = (sources, rows.next_checksum[ends - 1], done, serials, np.zeros_like(starts))
        return _OpenSegments._make(map(np.concatenate, zip(self._segments, new, strict=True)))

    def _link_segments(self, rows: Boundaries, segments: _OpenSegments, starts: Ints) -> tuple[Ints, Flags]:
        """Returns the segment that each new one continues or -1, and which can no longer be continued."""
        old_count, checksums = len(segments.source) - len(starts), rows.checksum[starts]
        heads = self._compute_hashes(segments.source[old_count:], checksums)
        links, is_superseded = _match_hashes(heads, self._compute_hashes(segments.source, segments.checksum))
        continues = ~segments.done[links]
        if rows.ids is not None:
            # A collector may mark the end of its batch as done, and then continue the same trajectory.
            continues |= (links < old_count) & (segments.checksum[links] == checksums)
        return np.where(continues & ~rows.is_first[starts], links, -1), is_superseded

    def _compute_hashes(self, sources: Ints, checksums: Floats) -> NDArray[np.uint64]:
        hashes = sources.view(np.uint64) * _HASH_FACTORS[0]
        return hashes + checksums.view(np.uint64) * _HASH_FACTORS[1] if self._is_chained else hashes


def _detect_chain(rows: Boundaries, previous_checksum: Floats) -> bool:
    """Integer checksums can match by chance, so only the others count as evidence."""
    is_informative = rows.checksum != rows.checksum.round()
    is_linked = is_informative[1:] & (rows.checksum[1:] == rows.next_checksum[:-1])
    resumes = (rows.checksum[is_informative, None] == previous_checksum).any()
    return bool(resumes or 2 * is_linked.sum() >= len(rows.checksum))


def _find_segment_starts(rows: Boundaries, steps: int, is_chained: bool) -> Flags:
    starts = rows.is_first.copy()
    starts[::steps] = True
    if steps > 1:
        starts[1:] |= rows.done[:-1] | (rows.valid_mask[1:] != rows.valid_mask[:-1])
        if rows.ids is not None:
            starts[1:] |= rows.ids[1:] != rows.ids[:-1]
        elif is_chained:
            starts[1:] |= np.abs(rows.checksum[1:] - rows.next_checksum[:-1]) > 0
    return starts


def _match_hashes(heads: NDArray[np.uint64], tails: NDArray[np.uint64]) -> tuple[Ints, Flags]:
    """Returns each head's latest earlier tail with the same hash or -1, and which tails have a successor.

    The last tails belong to the heads' own segments. Events are numbered in time: tail i is 2i + 1, and its
    segment's head is 2i. That number replaces the hash's low bits, so one sort groups and orders them all.
    """
    old_count = len(tails) - len(heads)
    events = np.concatenate([np.arange(2 * old_count, 2 * len(tails), 2), np.arange(1, 2 * len(tails), 2)])
    bits = np.uint64((2 * len(tails)).bit_length())
    packed = np.sort(np.concatenate([heads, tails]) >> bits << bits | events.view(np.uint64))
    hashes = packed >> bits
    events = (packed - (hashes << bits)).view(np.int64)
    follows_tail = (hashes[1:] == hashes[:-1]) & (events[:-1] & 1 == 1)
    tail, successor = events[:-1][follows_tail] >> 1, events[1:][follows_tail]
    links, is_superseded = np.full(2 * len(tails), -1), np.zeros(len(tails), bool)
    links[successor], is_superseded[tail] = tail, True
    return links[2 * old_count :: 2], is_superseded


def _find_roots(links: Ints, old_count: int) -> Ints:
    """Follows each new segment's links, by pointer jumping, to a segment whose episode id is set."""
    roots = np.arange(old_count + len(links))
    np.copyto(roots[old_count:], links, where=links >= 0)
    while ((parents := roots[roots]) != roots).any():
        roots = parents
    return roots[old_count:]


def _infer_flattened_layout(
    rows: Boundaries, starts: Ints, ends: Ints, is_resumed: Flags
) -> tuple[int, bool]:
    """Returns the length of the equal runs that make up a flat write, and whether they are parallel."""
    row_count = len(rows.done)
    is_boundary = np.zeros(row_count + 1, bool)
    is_boundary[starts[is_resumed]] = is_boundary[ends[~rows.done[ends - 1]]] = is_boundary[-1] = True
    if rows.ids is not None:
        # Within one environment, a collector's ids only increase.
        is_boundary[starts[1:][np.diff(rows.ids[starts]) < 0]] = True
    boundaries = np.flatnonzero(is_boundary[1:]) + 1
    steps = int(np.gcd.reduce(boundaries))
    # No boundary is visible where one environment has just ended its episode and the next has begun one.
    run_count = row_count // steps
    if (
        run_count == 1
        or 2 * len(boundaries) <= run_count
        or np.count_nonzero(starts % steps == 0) < run_count
    ):
        return row_count, False
    return steps, rows.ids is not None or int(is_resumed.sum()) > 1
