"""The language model in a config.json, wherever it is nested, and its checked values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.workload.document import Section
from tilefwk.workload.model.families import FAMILIES, PLAIN, ModelFamily
from tilefwk.workload.model.known_keys import unknown_key

_NESTED_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_DIFFUSION_KEYS = ("_class_name", "_diffusers_version")
_MODEL_KEYS = ("model_type", "architectures", "hidden_size", *_NESTED_KEYS, *_DIFFUSION_KEYS)
_LARGEST_FIGURE = 2**24
MAX_LAYERS_OR_EXPERTS = 2**14
_USE_A_PROFILE = "give tilefwk a profile of it, which it can read"
_OTHER_PARTS = re.compile(r"(vision|visual|audio|speech|talker)(_config)?")


@dataclass(frozen=True)
class Config:
    sections: tuple[Section, ...]  # the first that has a key gives its value
    wrappers: tuple[Section, ...]  # the multimodal configs around it, the innermost first
    family: ModelFamily
    note: str = ""  # a warning, where the family is not known

    def get(self, key: str) -> Any:
        """A null that the file states overrides the family's default."""
        if found := self._find(key):
            return found[0][found[1]]
        nested = self.family.nested_defaults if self.wrappers else {}
        return self.family.defaults.get(key, nested.get(key))

    def anywhere(self, *keys: str) -> Any:
        """Look up what a multimodal config may state outside its language model."""
        values = (each.get(key) for each in (*self.sections, *self.wrappers) for key in keys)
        return next((value for value in values if value is not None), None)

    def figure(self, *keys: str, default: int | None = None, largest: int = _LARGEST_FIGURE) -> int:
        """The first of `keys` that is set. It may be 0 only where that is its default."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if key is None:
            if default is None:
                fix = "add it: some configs leave out what equals their family's default"
                place = f"line {self.sections[-1].line}"
                raise InputError(f"the key `{keys[0]}` is missing", fix, place)
            return default
        value, smallest = self.get(key), 0 if default == 0 else 1
        if type(value) is not int or not smallest <= value <= largest:
            quotes = ", without quotes" * isinstance(value, str)
            raise self.invalid(key, f"give a whole number from {smallest} to {largest}{quotes}")
        return value

    def flag(self, *keys: str) -> bool:
        key = next((key for key in keys if self._find(key)), keys[0])
        if self.get(key) not in (True, False, None):
            raise self.invalid(key, "write true or false, without quotes")
        return bool(self.get(key))

    def listed(self, key: str) -> list[Any] | None:
        if not isinstance(value := self.get(key), list | None):
            raise self.invalid(key, "give a list, in square brackets")
        return value

    def inside(self, key: str) -> "Config":
        """Return the config with the fields of this key's mapping ahead of its own."""
        if not isinstance(section := self.get(key), Section | None):
            raise self.invalid(key, "give a mapping, in curly brackets")
        return replace(self, sections=(section, *self.sections)) if section else self

    @property
    def layers(self) -> int:
        """Return their number, which a list of single blocks may give alone."""
        blocks = self.get("layers_block_type") or self.get("hybrid_override_pattern")
        listed = len(blocks) if isinstance(blocks, str | list) else None
        return self.figure("num_hidden_layers", default=listed, largest=MAX_LAYERS_OR_EXPERTS)

    def of_layer(self, key: str, layer: int) -> Any:
        """An entry of a list with one for each layer; None if there is no such list."""
        if not (entries := self.listed(key)):
            return None
        if len(entries) < (layers := self.layers):
            problem = f"there are {len(entries)} entries for {layers} layers"
            raise InputError(problem, "give one for each layer", self.place(key))
        if not isinstance(entries[layer], str | int):
            raise self.invalid(key, "give a word or a number for each layer")
        return entries[layer]

    def invalid(self, key: str, fix: str) -> InputError:
        return InputError(f"{str(self.get(key))[:40]!r} is not valid", fix, self.place(key))

    def place(self, key: str) -> str:
        found = self._find(key)
        return f"line {found[0].lines[found[1]]}, {found[1]}" if found else key

    @property
    def other_parts(self) -> tuple[str, ...]:
        """Such as `vision`: what a multimodal model has beside its language model."""
        return tuple(
            found[1]
            for section in (*self.sections, *self.wrappers)
            for key, value in section.items()
            if value and (found := _OTHER_PARTS.fullmatch(key))
        )

    def _find(self, key: str) -> tuple[Section, str] | None:
        names = (self.family.aliases.get(key, key), key)
        return next(((s, name) for s in self.sections for name in names if name in s), None)


def is_model_config(document: Section) -> bool:
    return "ops" not in document and any(key in document for key in _MODEL_KEYS)


def language_model(document: Section) -> Config:
    section, *wrappers = nesting = list(_nesting(document))[::-1]
    named = next((each for each in nesting if each.get("model_type")), None)
    if named is None:
        if any(key in document for key in _DIFFUSION_KEYS):
            problem = "this is a diffusion model's config, whose layers tilefwk does not know"
            raise InputError(problem, _USE_A_PROFILE)
        raise InputError("the key `model_type` is missing", "use the model's own config.json")
    name = str(named["model_type"]).strip().lower()
    family, stranger = FAMILIES.get(name.removesuffix("_text")), f"the family {name[:60]!r}"
    note = f"tilefwk does not know {stranger}, so its layers follow from its fields alone"
    config = Config((section,), tuple(wrappers), family or PLAIN, "" if family else note)
    if key := unknown_key(section, is_known_family=family is not None):
        problem = "this key gives the model layers that tilefwk does not know"
        if not family:
            problem = f"tilefwk knows neither {stranger} nor what this key does to its layers"
        raise InputError(problem, _USE_A_PROFILE, config.place(key))
    if not family and "hidden_size" not in section:
        place = f"line {named.lines['model_type']}, model_type"
        raise InputError(f"tilefwk does not know the layers of {stranger}", _USE_A_PROFILE, place)
    return config


def plain_config(document: Section) -> Config:
    """Return the language model's fields, whatever its family and its layers."""
    section, *wrappers = list(_nesting(document))[::-1]
    return Config((section,), tuple(wrappers), PLAIN)


def _nesting(section: Section) -> Iterator[Section]:
    yield section
    nested = (section.get(key) for key in _NESTED_KEYS)
    if inner := next((each for each in nested if isinstance(each, Section) and each), None):
        yield from _nesting(inner)
