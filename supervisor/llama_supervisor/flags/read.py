"""The user's engine settings, merged from variables and arguments."""

import difflib
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from llama_supervisor.booleans import parse_boolean
from llama_supervisor.errors import StartupError
from llama_supervisor.flags import foreign, renames, templates, values
from llama_supervisor.flags.argv import is_flag, split_item
from llama_supervisor.flags.options import Option, Options
from llama_supervisor.flags.values import Setting

log = logging.getLogger(__name__)

ENGINE_PREFIX = "LLAMA_ARG_"
SAGEMAKER_PREFIXES = ("SM_LLAMACPP_", "SM_LLAMA_CPP_")  # the second overrides the first

_OWN_OPTIONS = (
    Option(("--model-dir",), hint="DIR", help="the folder that holds the model"),
    Option(("--draft-model-dir",), hint="DIR", help="the folder that holds the draft model"),
)
# What `true` and `false` mean for options that are on by default but take a value.
_SWITCHED_BY = {"--mmproj": "--mmproj-auto"}
_OFF_VALUES = {"--cache-ram": "0"}


@dataclass(frozen=True)
class EngineFlags:
    """The flags that the user set for one engine. Any of an option's names looks it up."""

    options: Options
    given: Mapping[Option, Setting]

    def get(self, flag: str) -> Setting | None:
        return self.given.get(self.options[flag]) if flag in self.options else None

    def on(self, flag: str) -> bool:
        setting = self.get(flag)
        return setting is not None and setting.on

    def origin(self, flag: str) -> str:
        return self.given[self.options[flag]].origin

    def values(self, flag: str) -> tuple[str, ...]:
        setting = self.get(flag)
        return setting.values if setting else ()

    def text(self, flag: str) -> str | None:
        return next(reversed(self.values(flag)), None)

    def number(self, flag: str) -> int | None:
        text = self.text(flag)
        return None if text is None else int(text)


def read_flags(
    engine_options: Options, arguments: Sequence[str], environ: Mapping[str, str]
) -> EngineFlags:
    options = Options([*engine_options, *_OWN_OPTIONS, *renames.retired_options(engine_options)])
    layers = (  # each layer overrides the ones before it
        _engine_variables(options, environ),
        *(_sagemaker_variables(options, environ, prefix) for prefix in SAGEMAKER_PREFIXES),
        _arguments(options, arguments),
    )
    foreign.warn_of_variables(options, environ, SAGEMAKER_PREFIXES[-1])
    given: dict[Option, Setting] = {}
    for layer in layers:
        own: dict[Option, Setting] = {}
        for setting in layer:
            _merge(own, renames.successor(setting, options), adding=values.REPEATABLE)
        for setting in own.values():
            _merge(given, setting, adding=("--api-key", "--api-key-file"))  # keys add up
    renames.fold_load_mode(given, options)
    templates.mend_template(given, options)
    return EngineFlags(options, {o: s for o, s in given.items() if s.on or o.negations})


def _merge(given: dict[Option, Setting], setting: Setting, adding: Iterable[str]) -> None:
    earlier = given.pop(setting.option, None)
    if earlier and earlier.on and setting.option.among(adding):
        origin = ", ".join(dict.fromkeys((earlier.origin, setting.origin)))
        setting = replace(earlier, values=earlier.values + setting.values, origin=origin)
    given[setting.option] = setting


def _engine_variables(options: Options, environ: Mapping[str, str]) -> Iterator[Setting]:
    declared = {option.variable: option.flag for option in options if option.variable}
    for variable, text in sorted(environ.items()):
        name = declared.get(variable)
        if name is None and variable.startswith(ENGINE_PREFIX):
            name = _named_by(options, variable.removeprefix(ENGINE_PREFIX))
            if name is None:  # the engine ignores unknown variables too, so this is no error
                log.warning("%s It is ignored.", _unknown(variable, declared, ENGINE_PREFIX))
        if name and text.strip():
            yield from _variable(options, name, text, variable)


def _sagemaker_variables(
    options: Options, environ: Mapping[str, str], prefix: str
) -> Iterator[Setting]:
    for variable, text in sorted(environ.items()):
        if not variable.startswith(prefix):
            continue
        name = _named_by(options, variable.removeprefix(prefix))
        if name:
            yield from _variable(options, name, text, variable)
            continue
        known = [prefix + n.lstrip("-").replace("-", "_").upper() for n in options.by_name]
        if text.strip().lower() != "false":
            raise StartupError(_unknown(variable, known, prefix))
        # AWS's image drops variables that are false, so deployments may have unknown ones.
        log.warning("%s It is false, and so ignored.", _unknown(variable, known, prefix))


def _named_by(options: Options, suffix: str) -> str | None:
    """Find the flag for a suffix: `CTX_SIZE` by its spelling, `N_PARALLEL` by its variable."""
    if name := options.spelling(suffix):
        return name
    for option in options:
        if option.variable == ENGINE_PREFIX + suffix:
            return option.flag
        if option.negations and option.variable == ENGINE_PREFIX + suffix.removeprefix("NO_"):
            return option.negation
    return None


def _variable(options: Options, name: str, text: str, variable: str) -> Iterator[Setting]:
    option, word = options[name], text.strip().lower()
    if name in option.negations and parse_boolean(word) is False:
        return  # NO_X=false asks for the default, which need not be X
    if not option.arity or values.on_and_off(option) or word not in ("", "true", "false"):
        yield values.interpret(option, name, text, variable)
    elif not word:
        log.warning("%s is empty, and so ignored.", variable)
    elif (switch := _SWITCHED_BY.get(option.flag, "")) in options:
        yield values.interpret(options[switch], switch, text, variable)
    elif word == "true":
        raise values.needs_value(option, variable)
    elif option.flag in _OFF_VALUES:
        yield Setting(option, variable, (_OFF_VALUES[option.flag],))
    else:
        yield Setting(option, variable, on=False)


def _arguments(options: Options, arguments: Sequence[str]) -> Iterator[Setting]:
    words = deque(arguments)
    has_model = False
    previous = "the model"
    while words:
        word, *attached = split_item(words.popleft())
        words.extendleft(reversed(attached))
        if word.strip() in ("", "--"):
            continue
        if not is_flag(word):
            if has_model:  # the message omits the word, which may be part of an API key
                raise StartupError(
                    f"The argument after {previous} is neither a flag nor a flag's value. "
                    "Quote a value that has spaces, and separate several values with commas."
                )
            setting = Setting(options["--model"], "the MODEL argument", (word,))
        elif name := options.spelling(word):
            setting = values.interpret(options[name], name, _take_value(options, name, words), word)
            previous = f"{word} and its value" if setting.values else word
        else:
            raise StartupError(_unknown(word, options.by_name, "--"))
        has_model = has_model or setting.option.flag == "--model"
        if setting.values == ("",):  # a template's variable that expanded to nothing
            log.warning("%s is empty, and so ignored.", word)
        else:
            yield setting


def _take_value(options: Options, name: str, words: deque[str]) -> str | None:
    option = options[name]
    if not words:
        return None
    following = words[0].strip().lower()
    if not option.arity:
        return None if parse_boolean(following) is None else words.popleft()
    if values.on_and_off(option):
        return words.popleft() if following.isalnum() else None
    if following.startswith("-") and following.replace("=", " ").split()[0] in options:
        return None
    text = words.popleft()
    if option.arity == 2 and len(text.split()) == 1 and words:
        return f"{text} {words.popleft()}"
    if option.hint.startswith("FNAME:SCALE") and words and values.is_number(words[0]):
        return f"{text}:{words.popleft()}"  # earlier engines took the scale as a second value
    return text


def _unknown(name: str, known: Iterable[str], prefix: str) -> str:
    """Suggest the nearest known name. The shared prefix would make all names look alike."""
    names = {each.removeprefix(prefix): each for each in known}
    nearest = difflib.get_close_matches(name.removeprefix(prefix), names, n=1, cutoff=0.6)
    advice = foreign.advice(name.removeprefix(prefix), prefix) or (
        f"Did you mean {names[nearest[0]]}?" if nearest else "`llama-server --help` lists them."
    )
    return f"{name} is not one of this engine's settings. {advice}"
