"""From what a user types to an environment's settings, with every default filled in."""

import re

import gymnasium as gym
from ale_py import roms

from qfleet.actors.envs import bundled
from qfleet.actors.envs.atari import GAME_CAP_STEPS, STACK
from qfleet.common import usercode
from qfleet.common.config import EnvConfig
from qfleet.common.errors import UsageError, unknown

_TWO_PLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
_GAMES = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in _TWO_PLAYER_ONLY}
_ALE_ID = re.compile(r"(?:ale_py:)?(?:ale/)?(?P<game>[^:/]+?)(?:noframeskip|deterministic)?(?:-v(?P<version>[045]))?")
_PROTOCOL_OF_VERSION = {"0": "sticky", "4": "noop", "5": "sticky"}
_ALIASES = {"montezumasrevenge": "montezumarevenge", "upanddown": "upndown"}


def is_atari(env_id: str) -> bool:
    """Whether a resolved id is an Atari game."""
    return env_id in _GAMES.values()


def _parse_atari(name: str) -> tuple[str, str | None] | None:
    """The game and, for a full ALE id, the protocol that it stands for."""
    match = _ALE_ID.fullmatch(name.lower())
    if match is None:
        return None
    letters = re.sub(r"[^a-z0-9]", "", match["game"])
    game = _GAMES.get(_ALIASES.get(letters, letters))
    registered = gym.registry.get(name)
    if game is None or (registered and not str(registered.entry_point).startswith("ale_py")):
        return None
    return game, _PROTOCOL_OF_VERSION.get(match["version"])


def is_factory(env_id: str) -> bool:
    """Whether "module:name" names a function or class, as opposed to an id that the module registers."""
    if not usercode.is_name(env_id):
        return False
    module, _, name = env_id.partition(":")
    if "#" in name:
        return True
    has_attribute = hasattr(usercode.import_module(module), name.partition(".")[0])
    return has_attribute or not (re.search(r"[-/]", name) or name in gym.registry)


def resolve(config: EnvConfig, default_protocol: str | None = None) -> EnvConfig:
    """Check the id, and fill in what depends on it. Resolving twice changes nothing."""
    if not config.id:
        raise UsageError("Name an environment, such as pong or CartPole-v1.")
    config = config.replace(id=bundled.spelt_as_registered(config.id))
    atari = _parse_atari(config.id)
    return _resolve_atari(config, *atari, default_protocol) if atari else _resolve_gymnasium(config)


def _resolve_atari(config: EnvConfig, game: str, id_protocol: str | None, default_protocol: str | None) -> EnvConfig:
    if id_protocol and config.protocol not in (None, id_protocol):
        raise UsageError(
            f"{config.id} stands for the {id_protocol} protocol, but env.protocol is {config.protocol!r}. "
            f"Write {game} to choose the protocol yourself."
        )
    protocol = id_protocol or config.protocol or default_protocol or "noop"
    if config.kwargs or config.wrappers or config.stack not in (None, STACK):
        raise UsageError(
            "Atari games have fixed preprocessing, so env.kwargs, env.wrappers and env.stack do not apply. See "
            "env.protocol, env.full_action_space and env.max_steps, or name a factory of your own."
        )
    if protocol == "sticky" and config.life_loss_ends_return:
        raise UsageError("env.life_loss_ends_return contradicts the sticky protocol, which gives no life-loss signal.")
    return config.replace(
        id=game,
        protocol=protocol,
        clip_rewards=config.clip_rewards is not False,
        life_loss_ends_return=protocol == "noop" and config.life_loss_ends_return is not False,
        stack=STACK,
        max_steps=config.max_steps or GAME_CAP_STEPS,
    )


def _resolve_gymnasium(config: EnvConfig) -> EnvConfig:
    max_steps = config.max_steps
    if is_factory(config.id):
        usercode.resolve(config.id)
    else:
        name = config.id.rpartition(":")[2]
        if name not in gym.registry:
            others = [key for key, spec in gym.registry.items() if not str(spec.entry_point).startswith("ale_py")]
            stem = _ALE_ID.fullmatch(name.lower())
            guess = stem["game"] if stem and name.lower().startswith("ale/") else name
            message = unknown("game or environment", guess, [*_GAMES.values(), *others])
            raise UsageError(message.replace(repr(guess), repr(config.id), 1))
        max_steps = max_steps or gym.registry[name].max_episode_steps
    if config.protocol or config.full_action_space:
        raise UsageError(f"env.protocol and env.full_action_space apply only to Atari games, not to {config.id}.")
    return config.replace(
        clip_rewards=bool(config.clip_rewards),
        life_loss_ends_return=bool(config.life_loss_ends_return),
        stack=config.stack or 1,
        max_steps=max_steps,
    )
