"""Keepaway's physics and its players' fixed skills, after Stone, Sutton and Kuhlmann (2005).

The field is centred on 0. Units are metres, cycles and radians, and a point or a velocity is a complex number.
`world` is complex [6, 3]: the place, velocity and heading of three keepers, two takers and the ball.
"""

import cmath
import math

import numba
import numpy as np

HALF_FIELD = 10.0
KEEPERS, BALL = 3, 5
PLACE, VELOCITY, HEADING = 0, 1, 2
HOLD = 0
NOBODY = -1

_REACH = 1.085
_BALL_DECAY, _BALL_NOISE, _BALL_TOP_SPEED = 0.94, 0.05, 2.7
_PLAYER_DECAY, _PLAYER_NOISE, _PLAYER_TOP_SPEED = 0.4, 0.1, 1.2
_DASH, _INERTIA = 0.6, 5.0
_RUNNING_SPEED = _DASH / (1 - _PLAYER_DECAY)
_HOLD_DISTANCE, _ARRIVAL_SPEED = 0.7, 1.7
_AIM_ERROR = 0.11  # a kick's standard deviation, chosen to give about the published hold times
_TAKEN_CYCLES = 4
_GRID = 0.7 * HALF_FIELD * np.array([complex(x, y) for x in np.linspace(-1, 1, 5) for y in np.linspace(-1, 1, 5)])
_OPEN_ANGLE = math.radians(17)  # between a pass and a taker
_STRAIGHT_ENOUGH = math.radians(12)
_LOOK_AHEAD_CYCLES = 40

_compiled = numba.njit(cache=True)


@_compiled
def _capped(vector: complex, length: float) -> complex:
    return vector * (length / abs(vector)) if abs(vector) > length else vector


@_compiled
def _direction(vector: complex) -> complex:
    return vector / abs(vector) if vector else 1 + 0j


@_compiled
def _angle(one: complex, other: complex) -> float:
    """From `other` to `one`."""
    return cmath.phase(one * other.conjugate())


@_compiled
def _nearest(world: np.ndarray, first: int, end: int, point: complex) -> int:
    best = first
    for player in range(first + 1, end):
        if abs(world[player, PLACE] - point) < abs(world[best, PLACE] - point):
            best = player
    return best


@_compiled
def _with_ball(world: np.ndarray, first: int, end: int) -> int:
    player = _nearest(world, first, end, world[BALL, PLACE])
    return player if abs(world[player, PLACE] - world[BALL, PLACE]) <= _REACH else NOBODY


@_compiled
def _interception(world: np.ndarray, player: int) -> tuple[int, complex]:
    """The cycles until `player` can reach the ball, and where it will be."""
    ball, velocity = world[BALL, PLACE], world[BALL, VELOCITY]
    for cycles in range(1, _LOOK_AHEAD_CYCLES):
        ball, velocity = ball + velocity, velocity * _BALL_DECAY
        way = ball - world[player, PLACE] - world[player, VELOCITY]
        turning = abs(way) > _REACH and abs(_angle(way, world[player, HEADING])) > _STRAIGHT_ENOUGH
        if abs(way) <= 0.8 * _REACH + _RUNNING_SPEED * max(0.0, cycles - turning - _PLAYER_DECAY):
            break
    return cycles, ball


@_compiled
def _go_to(world: np.ndarray, player: int, goal: complex, near_enough: float) -> None:
    """One turn or one dash."""
    way = goal - world[player, PLACE] - world[player, VELOCITY]
    if abs(way) <= near_enough:
        return
    error = _angle(way, world[player, HEADING])
    if abs(error) > _STRAIGHT_ENOUGH:
        most = math.pi / (1 + _INERTIA * abs(world[player, VELOCITY]))
        world[player, HEADING] *= cmath.rect(1.0, min(most, max(-most, error)))
    else:
        world[player, VELOCITY] += world[player, HEADING] * min(_DASH, abs(way))


@_compiled
def _open_point(world: np.ndarray, keeper: int, ball: complex) -> complex:
    """The least crowded point with an open line from the ball, or else the least crowded."""
    best, least = 0j, np.inf
    for point in _GRID:
        crowding = 1 / (abs(point - ball) + 0.1)
        for player in range(BALL):
            if player != keeper:
                crowding += 1 / (abs(world[player, PLACE] - point) + 0.1)
        for taker in range(KEEPERS, BALL):
            to_taker = world[taker, PLACE] - ball
            if crowding < least and abs(to_taker) < abs(point - ball):
                crowding += 100 * (abs(_angle(to_taker, point - ball)) < _OPEN_ANGLE)
        if crowding < least:
            best, least = point, crowding
    return best


@_compiled
def _holding(world: np.ndarray, player: int, opponent: int) -> complex:
    """The ball's velocity that puts it on the far side of `player`."""
    place = world[player, PLACE] + world[player, VELOCITY]
    return place + _HOLD_DISTANCE * _direction(place - world[opponent, PLACE]) - world[BALL, PLACE]


@_compiled
def _by_distance(world: np.ndarray, holder: int) -> tuple[int, int, int, int]:
    """The nearer and farther team-mate, and the nearer and farther taker."""
    one, other, place = (holder + 1) % KEEPERS, (holder + 2) % KEEPERS, world[holder, PLACE]
    if abs(world[other, PLACE] - place) < abs(world[one, PLACE] - place):
        one, other = other, one
    taker = _nearest(world, KEEPERS, BALL, place)
    return one, other, taker, 2 * KEEPERS + 1 - taker


@_compiled
def _kick(world: np.ndarray, holder: int, action: int) -> complex:
    near, far, taker, _ = _by_distance(world, holder)
    if action == HOLD:
        return _holding(world, holder, taker)
    way = world[near if action == 1 else far, PLACE] - world[BALL, PLACE]
    return _direction(way) * (_ARRIVAL_SPEED + (1 - _BALL_DECAY) * abs(way))


@_compiled
def _cycle(world: np.ndarray, holder: int, action: int, rng: np.random.Generator) -> None:
    """Everyone acts on the world as it was, and then everything moves."""
    thief, kick = _with_ball(world, KEEPERS, BALL), world[BALL, VELOCITY]
    if thief != NOBODY and (holder == NOBODY or rng.random() < 0.5):  # of two kicks, one counts
        kick = _holding(world, thief, _nearest(world, 0, KEEPERS, world[thief, PLACE]))
    elif holder != NOBODY:
        kick = _kick(world, holder, action) * cmath.rect(1.0, rng.normal(0.0, _AIM_ERROR))
    receiver, soonest, meeting = holder, _LOOK_AHEAD_CYCLES, world[BALL, PLACE]
    for keeper in range(KEEPERS if holder == NOBODY else 0):
        cycles, point = _interception(world, keeper)
        if cycles < soonest:
            receiver, soonest, meeting = keeper, cycles, point
    for player in range(BALL):
        if player in (holder, thief):
            continue
        if player >= KEEPERS or player == receiver:
            _go_to(world, player, _interception(world, player)[1], 0.6 * _REACH)
        else:
            _go_to(world, player, _open_point(world, player, meeting), 1.5)
    world[BALL, VELOCITY] = kick
    for body in range(BALL + 1):
        is_ball = body == BALL
        velocity = _capped(world[body, VELOCITY], _BALL_TOP_SPEED if is_ball else _PLAYER_TOP_SPEED)
        noise = (_BALL_NOISE if is_ball else _PLAYER_NOISE) * abs(velocity)
        velocity += cmath.rect(noise * rng.random(), 2 * math.pi * rng.random())
        world[body, PLACE] += velocity
        world[body, VELOCITY] = velocity * (_BALL_DECAY if is_ball else _PLAYER_DECAY)


@_compiled
def play(world: np.ndarray, taken: int, action: int, rng: np.random.Generator) -> tuple[int, int, bool]:
    """From one decision to the next. `taken` is the cycles for which the takers have had the ball.

    Returns the cycles played, the new `taken`, and whether the episode has ended.
    """
    holder, cycles = _with_ball(world, 0, KEEPERS), 0
    while True:
        _cycle(world, holder, action, rng)
        cycles += 1
        taken = taken + 1 if _with_ball(world, KEEPERS, BALL) != NOBODY else 0
        holder, ball = _with_ball(world, 0, KEEPERS), world[BALL, PLACE]
        ended = taken >= _TAKEN_CYCLES or max(abs(ball.real), abs(ball.imag)) > HALF_FIELD
        if ended or holder != NOBODY:
            return cycles, taken, ended


@_compiled
def start(rng: np.random.Generator) -> np.ndarray:
    """Keepers near three corners and the takers near the fourth. The ball is with a keeper on the takers' side."""
    world = np.zeros((BALL + 1, 3), np.complex128)
    for player, corner in enumerate((-1 + 1j, 1 + 1j, 1 - 1j, -1 - 1j, -1 - 1j)):
        x, y = HALF_FIELD - 2 - 3 * rng.random(), HALF_FIELD - 2 - 3 * rng.random()
        world[player, PLACE] = complex(x * corner.real, y * corner.imag)
        world[player, HEADING] = _direction(-world[player, PLACE])
    world[BALL, PLACE] = world[0, PLACE] + _HOLD_DISTANCE * world[0, HEADING]
    return world


@_compiled
def features(world: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """The 13 distances and angles in degrees, as the keeper nearest the ball sees them."""
    holder = _nearest(world, 0, KEEPERS, world[BALL, PLACE])
    near, far, taker, other = _by_distance(world, holder)
    k1, k2, k3, t1, t2 = (
        world[holder, PLACE],
        world[near, PLACE],
        world[far, PLACE],
        world[taker, PLACE],
        world[other, PLACE],
    )
    out = np.empty(len(highest), np.float32)
    for k, way in enumerate((k1, k2 - k1, k3 - k1, t1 - k1, t2 - k1, k2, k3, t1, t2)):
        out[k] = min(abs(way), highest[k])
    for k, mate in enumerate((k2, k3)):
        out[9 + k] = min(abs(t1 - mate), abs(t2 - mate), highest[9 + k])
        out[11 + k] = math.degrees(min(abs(_angle(t1 - k1, mate - k1)), abs(_angle(t2 - k1, mate - k1))))
    return out
