"""Flags that llama.cpp has renamed, translated for the installed engine."""

import logging
import re
from dataclasses import replace

from llama_supervisor.errors import StartupError
from llama_supervisor.flags.options import Option, Options
from llama_supervisor.flags.values import Setting

log = logging.getLogger(__name__)

_MMAP = Option(("--mmap",), ("--no-mmap",))
_MLOCK = Option(("--mlock",))
_DIRECT_IO = Option(("-dio", "--direct-io"), ("-ndio", "--no-direct-io"))


def retired_options(options: Options) -> list[Option]:
    """Return the switches that `--load-mode` replaced, which newer engines no longer list."""
    if "--load-mode" not in options:
        return []
    return [each for each in (_MMAP, _MLOCK, _DIRECT_IO) if each.flag not in options]


def successor(setting: Setting, options: Options) -> Setting:
    """If the help says that an option was removed, move the setting to its replacement."""
    if "has been removed" not in setting.option.help or not setting.on:
        return setting
    named = re.search(r"use (--[\w-]+)(?: |$)", setting.option.help)
    if not named or named[1] not in options:
        raise StartupError(f"{setting.origin} cannot be used: {setting.option.help}.")
    log.warning("%s has been renamed in this engine. Using %s instead.", setting.origin, named[1])
    return replace(setting, option=options[named[1]])


def fold_load_mode(given: dict[Option, Setting], options: Options) -> None:
    """Replace the retired switches with the one `--load-mode` that means the same."""
    old = {each: given.pop(each) for each in (_MMAP, _MLOCK, _DIRECT_IO) if each in given}
    on = {option: setting.on for option, setting in old.items()}
    if on.get(_DIRECT_IO):
        mode = "dio"
    elif on.get(_MLOCK):
        mode = "mmap+mlock" if on.get(_MMAP, True) else "mlock"
    elif _MMAP in on:
        mode = "mmap" if on[_MMAP] else "none"
    else:
        return
    origin = " and ".join(setting.origin for setting in old.values())
    option = options["--load-mode"]
    used = given.setdefault(option, Setting(option, origin, (mode,)))
    log.warning("This engine has replaced %s. Using --load-mode %s.", origin, *used.values)
